"""How SGLang, TensorRT-LLM, llama.cpp and Ollama use memory, and what each can run."""

import re
from dataclasses import dataclass

from modelfleet.api.spec import Spec
from modelfleet.api.units import GIB, MIB
from modelfleet.model.facts import ModelFacts
from modelfleet.sizing.memory import KvLayout, ceil_div
from modelfleet.sizing.profiles import BUNDLED, VLLM, EngineProfile, ModelSetup, draft_refusal

_GRAPH_SEQS = 256
_LLAMACPP_SEQS = 256
_MICRO_BATCH_TOKENS = 512
_Q8_BYTES = 34 / 32
# A file's mean, by the digit in its name, as `Q4_K_M` keeps some matrices at 6 bits.
_GGUF_BITS = {1: 2.0, 2: 3.2, 3: 4.3, 4: 4.9, 5: 5.8, 6: 6.6, 8: 8.5}


class _GpuOnly(EngineProfile):
    def refusal(self, spec: Spec, model: ModelFacts) -> str | None:
        if spec.hardware.cpu:
            return "run on hardware.cpu"
        return draft_refusal(model) or super().refusal(spec, model)

    def card_refusal(self, model: ModelFacts, compute_capability: float | None) -> str | None:
        too_old = compute_capability is not None and compute_capability < 8
        return f"the {self.name} runtime needs compute capability 8.0 or later" if too_old else None

    def can_split(self, model: ModelFacts, gpus: int) -> bool:
        return model.intermediate_size % gpus == 0 and super().can_split(model, gpus)


class _Sglang(_GpuOnly):
    def overhead_bytes(self, on: ModelSetup, seqs: int, step_tokens: int) -> int:
        """No less than SGLang sets aside when it picks the static fraction itself."""
        own_mib = 512 + 1.5 * max(step_tokens, 2048) + 2 * min(seqs, _GRAPH_SEQS) + 128 * on.gpus
        return max(int(own_mib * MIB), super().overhead_bytes(on, seqs, step_tokens))


class _TensorRt(_GpuOnly):
    def overhead_bytes(self, on: ModelSetup, seqs: int, step_tokens: int) -> int:
        """A guess: a PyTorch engine's, and a GiB for its kernels' workspaces."""
        return super().overhead_bytes(on, seqs, step_tokens) + GIB


@dataclass(frozen=True, kw_only=True)
class _Ggml(EngineProfile):
    """llama.cpp's library: GGUF files, a slot of the whole context for each request, layers over GPUs."""

    process_bytes: int

    def refusal(self, spec: Spec, model: ModelFacts) -> str | None:
        if model.file_format not in (None, "gguf") or (model.quantization and not model.file_format):
            return "load this checkpoint: it needs a GGUF model, such as owner/name-GGUF:Q4_K_M"
        if spec.engine.quantization:
            return "apply engine.quantization: name a GGUF file of that size, such as owner/name-GGUF:Q8_0"
        return super().refusal(spec, model)

    def can_split(self, model: ModelFacts, gpus: int) -> bool:
        return gpus <= model.layers

    def most_seqs(self, model: ModelFacts) -> int | None:
        return _LLAMACPP_SEQS

    def weights_bytes(self, on: ModelSetup) -> int:
        def on_fullest(model: ModelFacts, name: str) -> float:
            bits = None if model.file_format else _bits_in_name(name)
            total = model.parameters.total * bits / 8 if bits else model.weights_bytes.total
            # The output head is whole on one GPU; an input table of its own stays on the host.
            tables = total * model.weights_bytes.embedding / model.weights_bytes.total
            head = tables / 2 if on.gpus and not model.tied_embeddings else tables
            return head + (total - tables) * _share_of_layers(model, on.gpus)

        speculative, draft = on.spec.engine.speculative, on.model.draft
        drafts = on_fullest(draft, speculative.model or "") if draft and speculative else 0
        return int(on_fullest(on.model, on.spec.model) + drafts)

    def kv_cache(self, on: ModelSetup) -> KvLayout:
        def token_bytes(model: ModelFacts, layers: int) -> int:
            values = model.latent_size or 2 * model.kv_heads * model.head_dim
            element_bytes = _Q8_BYTES if on.spec.engine.kv_cache_dtype == "int8" else 2
            return int(values * element_bytes * layers * _share_of_layers(model, on.gpus))

        model, draft = on.model, on.model.draft
        return KvLayout(
            self.page_tokens,
            token_bytes(model, model.full_layers) + (token_bytes(draft, draft.layers) if draft else 0),
            token_bytes(model, model.window_layers),
            model.window_tokens + _MICRO_BATCH_TOKENS,
            # States are kept in float32.
            int(2 * model.state_bytes * model.state_layers * _share_of_layers(model, on.gpus)),
        )

    def tokens_in_flight(self, step_tokens: int) -> int:
        return 0

    def scratch_bytes(self, on: ModelSetup, seqs: int, step_tokens: int) -> int:
        return seqs * self.kv_cache(on).sequence_bytes(step_tokens)

    def micro_batch_tokens(self, model: ModelFacts, step_tokens: int) -> int:
        return min(step_tokens, _MICRO_BATCH_TOKENS) if model.task == "generate" else step_tokens

    def overhead_bytes(self, on: ModelSetup, seqs: int, step_tokens: int) -> int:
        total = self.process_bytes if not on.gpus else GIB // 2
        for model in (each for each in (on.model, on.model.draft) if each):
            tokens = self.micro_batch_tokens(model, step_tokens)
            # Its buffer is made for a step in which every token needs logits.
            widths = model.vocab_size * bool(model.full_layers) + 3 * model.intermediate_size
            total += 4 * tokens * (widths + 8 * model.hidden_size)
            if model.task != "generate":
                total += 8 * tokens * tokens  # The attention mask.
            if not on.gpus:
                total += model.vocab_size * (600 + 24 * seqs)  # The tokenizer, and each slot's sampler.
        return total


class _Ollama(_Ggml):
    def refusal(self, spec: Spec, model: ModelFacts) -> str | None:
        if spec.engine.prefix_caching is False:
            return "turn engine.prefixCaching off"
        if re.search(r"-\d{5}-of-\d{5}\.gguf$", model.gguf_file or ""):
            return "load a GGUF model that is split into several files"
        return super().refusal(spec, model)

    def most_seqs(self, model: ModelFacts) -> int | None:
        """It runs these one request at a time, whatever it is told."""
        is_serial = model.task == "embed" or model.state_layers or model.model_type.startswith(_SERIAL_TYPES)
        return 1 if is_serial else _LLAMACPP_SEQS

    def micro_batch_tokens(self, model: ModelFacts, step_tokens: int) -> int:
        return step_tokens


_SERIAL_TYPES = ("mllama", "qwen3vl", "qwen35", "qwen3next", "lfm2", "nemotron_h")


def _share_of_layers(model: ModelFacts, gpus: int) -> float:
    """On the fullest GPU. The head counts as one more layer when they are dealt out."""
    return min(1, ceil_div(model.layers + 1, gpus or 1) / model.layers)


def _bits_in_name(model: str) -> float | None:
    named = re.search(r"[:._-]I?Q(\d)_", model, re.IGNORECASE)
    return _GGUF_BITS.get(int(named[1])) if named else None


SGLANG: EngineProfile = _Sglang(
    name="sglang",
    architectures=None,
    tasks=("generate", "embed", "rerank"),
    file_formats=("safetensors", "pytorch"),
    checkpoint_quantizations=(
        "awq",
        "gptq",
        "auto-round",
        "compressed-tensors",
        "fp8",
        "modelopt",
        "mxfp4",
        "quark",
    ),
    quantizations={"fp8": 1},
    kv_cache_dtypes=("auto", "fp8"),
    speculative_methods=("ngram", "draft"),
    host_bytes_per_gpu=8 * GIB,
    page_tokens=1,
)
TENSORRT_LLM: EngineProfile = _TensorRt(
    name="tensorrt-llm",
    architectures=None,
    file_formats=("safetensors", "pytorch"),
    checkpoint_quantizations=("fp8", "modelopt", "mxfp4"),
    quantizations={},
    kv_cache_dtypes=("auto", "fp8"),
    speculative_methods=("ngram", "draft"),
    host_bytes_per_gpu=16 * GIB,
    page_tokens=32,
    runs_on_amd=False,
)
LLAMACPP = _Ggml(
    name="llamacpp",
    architectures=None,
    tasks=("generate", "embed", "rerank"),
    file_formats=("gguf",),
    checkpoint_quantizations=("gguf",),
    quantizations={},
    kv_cache_dtypes=("auto", "int8"),
    speculative_methods=("ngram", "draft"),
    host_bytes_per_gpu=4 * GIB,
    paged=False,
    page_tokens=256,
    splits_by_layer=True,
    cuts_groups=True,
    process_bytes=96 * MIB,
)
OLLAMA = _Ollama(
    name="ollama",
    architectures=None,
    tasks=("generate", "embed"),
    file_formats=("gguf",),
    checkpoint_quantizations=("gguf",),
    quantizations={},
    kv_cache_dtypes=("auto", "int8"),
    speculative_methods=(),
    host_bytes_per_gpu=4 * GIB,
    paged=False,
    page_tokens=256,
    splits_by_layer=True,
    cuts_groups=True,
    process_bytes=256 * MIB,
)
PROFILES = (BUNDLED, VLLM, LLAMACPP, SGLANG, OLLAMA, TENSORRT_LLM)
"""In the order in which they are suggested."""
