"""Whether a model generates text, embeds it or scores it against a query."""

from modelfleet.api.base import Json
from modelfleet.api.plan import Unplannable
from modelfleet.api.spec import Spec
from modelfleet.model.facts import ModelFacts, Task
from modelfleet.model.families import ENCODERS, FAMILIES

TASK_NOUNS = {"embed": "an embedding model", "rerank": "a reranking model"}
# Their position ids begin after the padding token's.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "mpnet")


def task_of(config: Json, architecture: str) -> Task | None:
    """Return `embed` or `rerank` if the config shows a model with no head for text, and otherwise None.

    A decoder that embeds can't be told from its config alone.
    """
    if architecture.endswith("ForSequenceClassification"):
        labels = config.get("num_labels") or len(config.get("id2label") or "ab")
        return "rerank" if labels == 1 else None
    is_bare = architecture.endswith("Model") and not architecture.endswith(("LMHeadModel", "ChatModel"))
    return "embed" if is_bare and config.get("model_type") in FAMILIES else None


def with_task(model: ModelFacts, task: Task) -> ModelFacts:
    changes: Json = {"task": task, "chat": None}
    if model.model_type in ENCODERS:
        changes |= {"full_layers": 0, "window_layers": 0, "window_tokens": 0}
    if model.model_type in _OFFSET_POSITIONS and model.context_tokens:
        changes["context_tokens"] = max(1, model.context_tokens - 2)
    return model.model_copy(update=changes)


def check_task(spec: Spec, model: ModelFacts) -> None:
    """Raise Unplannable if the spec has a setting that makes no sense for the model's task."""
    if model.draft and model.draft.task != "generate":
        message = f"engine.speculative.model is {TASK_NOUNS[model.draft.task]}. Name one that generates text."
        raise Unplannable("InvalidSpec", message)
    if model.task == "generate":
        return
    engine, noun = spec.engine, TASK_NOUNS[model.task]
    for name, given in {
        "traffic.outputTokens": spec.traffic.output_tokens,
        "slo.tpot": spec.slo.tpot,
        "engine.kvCacheDtype": engine.kv_cache_dtype not in (None, "auto"),
        "engine.prefixCaching": engine.prefix_caching,
        "engine.speculative": engine.speculative,
        "qualityGate": spec.quality_gate,
    }.items():
        if given:
            message = f"{name} has no meaning for {noun}, which generates nothing. Remove it."
            raise Unplannable("InvalidSpec", message)
    step = engine.max_num_batched_tokens
    if step and step < (least := engine.max_model_len or spec.traffic.prompt_tokens or 0):
        message = f"engine.maxNumBatchedTokens must be at least {least}: {noun} reads an input in one step."
        raise Unplannable("InvalidSpec", message)
