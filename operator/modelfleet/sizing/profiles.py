"""How each runtime uses memory, and what it can run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from modelfleet.api.spec import Spec
from modelfleet.api.units import GIB
from modelfleet.hardware.cards import Speed
from modelfleet.model.bundled_layout import dimensions
from modelfleet.model.facts import ModelFacts, Task
from modelfleet.model.tasks import TASK_NOUNS
from modelfleet.sizing.memory import KvLayout, gpu_cache, gpu_weights_bytes
from modelfleet_engine.spec import footprint, gpu_footprint

_ENCODER_BYTES = 1.5 * GIB
_VOCABULARY_PADDING = 1024


@dataclass(frozen=True)
class ModelSetup:
    """What the memory of one replica depends on, its batch limits aside."""

    spec: Spec
    model: ModelFacts
    gpus: int
    """0 on the CPU."""


@dataclass(frozen=True, kw_only=True)
class EngineProfile:
    """An engine built on PyTorch. A runtime that differs overrides the methods."""

    name: str
    architectures: tuple[str, ...] | None
    """None when the list is the engine's own affair."""
    file_formats: tuple[str, ...]
    checkpoint_quantizations: tuple[str, ...]
    quantizations: Mapping[str, float]
    """What it can do at load, and the bytes that a weight then takes."""
    kv_cache_dtypes: tuple[str, ...]
    speculative_methods: tuple[str, ...]
    host_bytes_per_gpu: int
    tasks: tuple[Task, ...] = ("generate",)
    paged: bool = True
    """Whether KV is taken as tokens come. If not, each request reserves the whole context."""
    page_tokens: int = 16
    runs_on_amd: bool = True
    splits_by_layer: bool = False
    """Whether each GPU holds some of the layers, and not a share of every one."""
    cuts_groups: bool = False
    """Whether a GPU's share of a layer may end inside a group of weights that share a scale."""

    def as_run(self, model: ModelFacts) -> ModelFacts:
        """The model with this engine's own limits."""
        return model

    def refusal(self, spec: Spec, model: ModelFacts) -> str | None:
        """What this engine can't do of what is asked, as the end of a sentence."""
        engine, packed = spec.engine, model.quantization
        if model.task not in self.tasks:
            return f"serve {TASK_NOUNS[model.task]}"
        if model.file_format and model.file_format not in self.file_formats:
            return f"load {model.file_format} files"
        if self.architectures is not None and model.architecture not in self.architectures:
            return f"run {model.architecture}"
        if packed and packed.method not in self.checkpoint_quantizations:
            return f"load a checkpoint quantised with {packed.method or 'an unnamed method'}"
        if engine.quantization and engine.quantization not in self.quantizations:
            return f"apply engine.quantization {engine.quantization} at load"
        if (engine.kv_cache_dtype or "auto") not in self.kv_cache_dtypes:
            return f"use engine.kvCacheDtype {engine.kv_cache_dtype}"
        if engine.speculative and engine.speculative.method not in self.speculative_methods:
            return f"use engine.speculative with method {engine.speculative.method}"
        return self.refusal(spec, model.draft) if model.draft else None

    def card_refusal(self, model: ModelFacts, compute_capability: float | None) -> str | None:
        return None

    def can_split(self, model: ModelFacts, gpus: int) -> bool:
        shares_kv = model.latent_size or model.kv_heads % gpus == 0 or gpus % model.kv_heads == 0
        draft_splits = model.draft is None or self.can_split(model.draft, gpus)
        return bool(model.heads % gpus == 0 and shares_kv and draft_splits)

    def most_seqs(self, model: ModelFacts) -> int | None:
        return None

    def speed(self, card: Speed, gpus: int) -> Speed:
        return card.shared_by(gpus) if self.splits_by_layer and gpus else card

    def weights_bytes(self, on: ModelSetup) -> int:
        bytes_at_load = self.quantizations.get(on.spec.engine.quantization or "")
        weights = gpu_weights_bytes(on.model, on.gpus or 1, bytes_at_load)
        return weights + (gpu_weights_bytes(on.model.draft, on.gpus or 1) if on.model.draft else 0)

    def cache(self, on: ModelSetup) -> KvLayout:
        """What a request keeps from step to step."""
        return self.kv_cache(on) if on.model.task == "generate" else KvLayout(self.page_tokens, 0)

    def kv_cache(self, on: ModelSetup) -> KvLayout:
        return gpu_cache(on.model, on.gpus or 1, kv_element_bytes(on.spec, on.model), self.page_tokens)

    def scratch_bytes(self, on: ModelSetup, seqs: int, step_tokens: int) -> int:
        """The keys and values that a decoder needs within a step, even when it only embeds."""
        return self.kv_cache(on).sequence_bytes(2 * step_tokens)

    def overhead_bytes(self, on: ModelSetup, seqs: int, step_tokens: int) -> int:
        fixed_gib = 0.6 + (0.5 if on.gpus > 1 else 0.2)
        return _activation_bytes(on, seqs, step_tokens, bytes_per_logit=15) + int(fixed_gib * GIB)

    def index_bytes(self, on: ModelSetup, pool_bytes: int) -> int:
        """The overhead that grows with the KV cache."""
        return 0

    def tokens_in_flight(self, step_tokens: int) -> int:
        """Tokens that are scheduled and not yet settled, whose pages no window may free."""
        return step_tokens

    def capacity_tokens(self, on: ModelSetup, pool_bytes: int, context: int, step_tokens: int) -> int:
        """The figure that the engine itself reports for a pool of this size."""
        cache = self.cache(on)
        if cache.window_bytes or cache.state_bytes:
            return pool_bytes * context // cache.sequence_bytes(context, self.tokens_in_flight(step_tokens))
        return _whole_pages(pool_bytes, cache)


def kv_element_bytes(spec: Spec, model: ModelFacts) -> int:
    asked = spec.engine.kv_cache_dtype in ("fp8", "int8")
    return 1 if asked or (model.quantization and model.quantization.kv_cache_dtype) else 2


def _whole_pages(pool_bytes: int, cache: KvLayout) -> int:
    return pool_bytes // (cache.token_bytes * cache.page_tokens) * cache.page_tokens


def draft_refusal(model: ModelFacts, padding_tokens: int = 0) -> str | None:
    if model.draft and abs(model.draft.vocab_size - model.vocab_size) > padding_tokens:
        return f"use a draft model of {model.draft.vocab_size} tokens for one of {model.vocab_size}"
    return None


def _activation_bytes(on: ModelSetup, seqs: int, step_tokens: int, bytes_per_logit: int) -> int:
    """The forward pass and the sampler run in turn, so the peak is the greater of the two."""
    model, gpus, speculative = on.model, on.gpus or 1, on.spec.engine.speculative
    guesses = speculative.tokens if speculative else 0
    sampler = seqs * model.vocab_size * (bytes_per_logit + 6 * guesses) if model.task == "generate" else 0
    forward = 2 * step_tokens * (3 * model.intermediate_size // gpus + 4 * model.hidden_size)
    peak = max(sampler, forward, int(_ENCODER_BYTES) if model.parameters.encoder else 0)
    if experts := model.experts:
        # The experts' workspace is kept between steps.
        widest = max(model.hidden_size, 2 * experts.width // gpus)
        peak += 2 * step_tokens * experts.active * (model.hidden_size + widest)
    return peak


class _Bundled(EngineProfile):
    """Every figure is the engine's own arithmetic."""

    def as_run(self, model: ModelFacts) -> ModelFacts:
        limits = [each.bundled.context_tokens or each.context_tokens for each in (model, model.draft) if each]
        return model.model_copy(update={"context_tokens": min(filter(None, limits), default=None)})

    def refusal(self, spec: Spec, model: ModelFacts) -> str | None:
        if refusal := draft_refusal(model, _VOCABULARY_PADDING):
            return refusal
        if model.draft and model.draft.quantization and spec.engine.quantization:
            return "apply engine.quantization beside a draft model that is already quantised"
        if model.architecture in footprint.ARCHITECTURES and model.bundled.refusal and not model.gguf_file:
            return model.bundled.refusal
        if model.bundled.packing and model.quantization:
            # The engine knows FP8 by one name, whichever tool wrote it.
            packed = model.quantization.model_copy(update={"method": model.bundled.packing.method})
            model = model.model_copy(update={"quantization": packed})
        if refusal := super().refusal(spec, model):
            return refusal
        if model.quantization and not model.bundled.packing:
            return f"load this {model.quantization.method} checkpoint"
        limit = None if spec.hardware.cpu else gpu_footprint.refusal(dimensions(model))
        return limit and f"run this model on a GPU: {limit}"

    def card_refusal(self, model: ModelFacts, compute_capability: float | None) -> str | None:
        least = gpu_footprint.MIN_COMPUTE_CAPABILITY
        too_old = compute_capability is not None and compute_capability < least
        return f"the bundled engine needs compute capability {least} or later" if too_old else None

    def can_split(self, model: ModelFacts, gpus: int) -> bool:
        return gpu_footprint.refusal(dimensions(model), gpus) is None

    def weights_bytes(self, on: ModelSetup) -> int:
        def weights(model: ModelFacts, gpus: int) -> int:
            sizes, quantization = dimensions(model), _at_load(on.spec, model)
            if on.gpus:
                return gpu_footprint.weights_bytes(sizes, gpus, quantization)
            return footprint.weights_bytes(sizes, quantization)

        # A draft model is whole on the first GPU, and the fullest GPU sets the cache of all.
        return weights(on.model, on.gpus) + (weights(on.model.draft, 1) if on.model.draft else 0)

    def kv_cache(self, on: ModelSetup) -> KvLayout:
        dtype = on.spec.engine.kv_cache_dtype or "auto"

        def token_bytes(model: ModelFacts, gpus: int) -> int:
            if on.gpus:
                return gpu_footprint.kv_bytes_per_token(dimensions(model), gpus, dtype)
            return footprint.kv_bytes_per_token(dimensions(model), dtype, _at_load(on.spec, model))

        draft_bytes = token_bytes(on.model.draft, 1) if on.model.draft else 0
        return KvLayout(self.page_tokens, token_bytes(on.model, on.gpus) + draft_bytes)

    def overhead_bytes(self, on: ModelSetup, seqs: int, step_tokens: int) -> int:
        spec, sizes, draft = on.spec, dimensions(on.model), on.model.draft
        guesses = spec.engine.speculative.tokens if spec.engine.speculative else 0
        if not on.gpus:
            return footprint.overhead_bytes(
                sizes,
                seqs,
                step_tokens,
                speculative_tokens=guesses,
                draft=dimensions(draft) if draft else None,
            )
        rows = footprint.logit_rows(seqs, step_tokens, guesses)
        overhead = gpu_footprint.overhead_bytes(sizes, on.gpus, rows, step_tokens, spec.engine.quantization)
        if draft:
            overhead += gpu_footprint.step_bytes(
                dimensions(draft), 1, seqs, step_tokens, _at_load(spec, draft)
            )
        return overhead

    def index_bytes(self, on: ModelSetup, pool_bytes: int) -> int:
        if on.gpus:
            return 0  # It is in the host's memory.
        sizes, tokens = dimensions(on.model), _whole_pages(pool_bytes, self.cache(on))
        return footprint.overhead_bytes(sizes, 1, 1, kv_tokens=tokens) - footprint.overhead_bytes(sizes, 1, 1)


def _at_load(spec: Spec, model: ModelFacts) -> str | None:
    return None if model.quantization else spec.engine.quantization


class _Vllm(EngineProfile):
    """vLLM 0.32, or the release that the tag of `engine.image` names."""

    def refusal(self, spec: Spec, model: ModelFacts) -> str | None:
        return draft_refusal(model) or super().refusal(spec, model)

    def card_refusal(self, model: ModelFacts, compute_capability: float | None) -> str | None:
        if compute_capability is None or compute_capability >= 8:
            return None
        if compute_capability < 7.5:
            return "vLLM needs compute capability 7.5 or later"
        mxfp4 = model.quantization and model.quantization.method == "mxfp4"
        if mxfp4 or model.model_type in ("gemma2", "gemma3_text", "glm4"):
            return "the model needs bfloat16, which this card lacks"
        return None

    def can_split(self, model: ModelFacts, gpus: int) -> bool:
        padded_vocabulary = -(-model.vocab_size // 64) * 64
        even = padded_vocabulary % gpus == 0 and model.intermediate_size % gpus == 0
        return even and super().can_split(model, gpus)

    def kv_cache(self, on: ModelSetup) -> KvLayout:
        page_tokens = self.page_tokens if on.gpus else 128
        cache = gpu_cache(on.model, on.gpus or 1, kv_element_bytes(on.spec, on.model), page_tokens)
        # A recurrent state is kept once more for the prefix cache, and once for each guessed token.
        engine = on.spec.engine
        copies = (
            1
            + (engine.prefix_caching is not False)
            + (engine.speculative.tokens if engine.speculative else 0)
        )
        return replace(cache, state_bytes=cache.state_bytes * copies)

    def overhead_bytes(self, on: ModelSetup, seqs: int, step_tokens: int) -> int:
        release = _vllm_release(on.spec)
        activations = _activation_bytes(on, seqs, step_tokens, 15 if release >= (0, 17) else 39)
        if not on.gpus:
            return activations + int(2.5 * GIB)
        # NCCL and the like took 0.5 GiB up to 0.18 and 2.1 on 0.19. Later releases are given the
        # mean of the two, so that the margin covers either.
        shared_gib = 0.5 if release < (0, 19) else 2.1 if release == (0, 19) else 1.3
        graphs_gib = 0.6 if release >= (0, 21) else 0
        return activations + int(((shared_gib if on.gpus > 1 else 0.2) + graphs_gib) * GIB)

    def tokens_in_flight(self, step_tokens: int) -> int:
        return 2 * step_tokens  # It schedules a step while the last one runs.

    def capacity_tokens(self, on: ModelSetup, pool_bytes: int, context: int, step_tokens: int) -> int:
        cache = self.cache(on)
        if _vllm_release(on.spec) <= (0, 19) and cache.token_bytes:
            return _whole_pages(pool_bytes, cache)  # These count no saving from windows.
        return super().capacity_tokens(on, pool_bytes, context, step_tokens)


def _vllm_release(spec: Spec) -> tuple[int, int]:
    tag = re.search(r"vllm[^:]*:v?(0)\.(\d+)\.\d", spec.engine.image or "")
    return (0, int(tag[2])) if tag else (0, 32)


BUNDLED: EngineProfile = _Bundled(
    name="bundled",
    architectures=footprint.ARCHITECTURES,
    file_formats=("safetensors",),
    checkpoint_quantizations=footprint.CHECKPOINT_QUANTIZATIONS,
    quantizations={
        name: footprint.matrix_bytes(1024, 1024, 2, name) / 1024**2 for name in footprint.QUANTIZATIONS
    },
    kv_cache_dtypes=footprint.KV_CACHE_DTYPES,
    speculative_methods=("ngram", "draft"),
    runs_on_amd=False,
    cuts_groups=True,
    host_bytes_per_gpu=3 * GIB,
    page_tokens=footprint.PAGE_TOKENS,
)
VLLM: EngineProfile = _Vllm(
    name="vllm",
    tasks=("generate", "embed", "rerank"),
    architectures=None,
    file_formats=("safetensors", "pytorch"),
    checkpoint_quantizations=(
        *("awq", "gptq", "auto-round", "compressed-tensors", "fp8", "fbgemm_fp8"),
        *("modelopt", "mxfp4", "quark", "torchao"),
    ),
    quantizations={"fp8": 1},
    kv_cache_dtypes=("auto", "fp8"),
    speculative_methods=("ngram", "draft"),
    host_bytes_per_gpu=8 * GIB,
)
