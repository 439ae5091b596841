"""Checks that a model has what its method of speculative decoding needs."""

from modelfleet.api.plan import Unplannable
from modelfleet.api.spec import Spec
from modelfleet.model.facts import ModelFacts

_MOST_EAGLE_LAYERS = 4


def check_speculation(spec: Spec, model: ModelFacts) -> None:
    """Raise Unplannable if the model or its draft model does not suit `engine.speculative.method`."""
    if fault := _fault(spec, model):
        raise Unplannable("InvalidSpec", fault)


def _fault(spec: Spec, model: ModelFacts) -> str | None:
    method, draft = spec.engine.speculative and spec.engine.speculative.method, model.draft
    if model.eagle:
        return (
            "model is an EAGLE head. Name the model that it was trained for, and this in engine.speculative."
        )
    if method == "mtp" and not model.mtp_layers:
        return (
            "engine.speculative.method is mtp, but the model has no multi-token prediction layers. "
            "Use ngram, draft or eagle."
        )
    if method == "draft" and draft and draft.eagle:
        return "engine.speculative.model is an EAGLE head. Set engine.speculative.method to eagle."
    if method != "eagle" or not draft:
        return None
    if not draft.eagle and draft.layers > _MOST_EAGLE_LAYERS:
        return "engine.speculative.model is a whole model, not an EAGLE head. Use the method draft with it."
    width = draft.eagle.target_hidden_size if draft.eagle else draft.hidden_size
    if width != model.hidden_size:
        return (
            f"engine.speculative.model reads hidden states of size {width}, and the model's are of size "
            f"{model.hidden_size}. Name an EAGLE head that was trained for this model."
        )
    return None
