"""vLLM's OpenAI server."""

import math
import re
from dataclasses import replace

from modelfleet.api.spec import Spec
from modelfleet.api.units import GIB, MIB
from modelfleet.model.facts import ModelFacts
from modelfleet.runtimes.base import FIXED_PORT, NO_ENGINE_KEY, Launch, Runtime, each_of, flags
from modelfleet.runtimes.vllm_dialect import METRICS, PLANNED_FLAGS, shared_arguments
from modelfleet.sizing.memory import KvLayout, gpu_cache, round_up
from modelfleet.sizing.profiles import (
    EngineProfile,
    ModelSetup,
    activation_bytes,
    draft_refusal,
    kv_element_bytes,
    whole_page_tokens,
)

_TOOL_PARSERS = {
    "hermes": "hermes",
    "qwen3-coder": "qwen3_coder",
    "llama3": "llama3_json",
    "llama4": "llama4_pythonic",
    "mistral": "mistral",
    "harmony": "openai",
    "deepseek-v3": "deepseek_v3",
    "deepseek-v3.1": "deepseek_v31",
    "glm4.5": "glm45",
    "glm4.7": "glm47",
    "kimi-k2": "kimi_k2",
}
_REASONING_PARSERS = {
    "qwen3": "qwen3",
    "harmony": "openai_gptoss",
    "deepseek-r1": "deepseek_r1",
    "deepseek-v3.1": "deepseek_v3",
    "glm4.5": "glm45",
}


class _VllmProfile(EngineProfile):
    """Describes vLLM 0.32, or the release that the tag of `engine.image` names."""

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
        padded_vocabulary = round_up(model.vocab_size, 64)
        even = padded_vocabulary % gpus == 0 and model.intermediate_size % gpus == 0
        return even and super().can_split(model, gpus)

    def kv_cache(self, setup: ModelSetup) -> KvLayout:
        page_tokens = self.page_tokens if setup.gpus else 128
        cache = gpu_cache(
            setup.model, setup.gpus or 1, kv_element_bytes(setup.spec, setup.model), page_tokens
        )
        # A recurrent state is kept once more for the prefix cache, and once for each guessed token.
        engine = setup.spec.engine
        copies = (
            1
            + (engine.prefix_caching is not False)
            + (engine.speculative.tokens if engine.speculative else 0)
        )
        return replace(cache, state_bytes=cache.state_bytes * copies)

    def overhead_bytes(self, setup: ModelSetup, seqs: int, step_tokens: int) -> int:
        release = _release(setup.spec)
        activations = activation_bytes(setup, seqs, step_tokens, 15 if release >= (0, 17) else 39)
        if not setup.gpus:
            return activations + int(2.5 * GIB)
        # NCCL and the like took 0.5 GiB up to 0.18 and 2.1 on 0.19. Later releases are given the
        # mean of the two, so that the margin covers either.
        shared_gib = 0.5 if release < (0, 19) else 2.1 if release == (0, 19) else 1.3
        graphs_gib = 0.6 if release >= (0, 21) else 0
        return activations + int(((shared_gib if setup.gpus > 1 else 0.2) + graphs_gib) * GIB)

    def tokens_in_flight(self, step_tokens: int) -> int:
        return 2 * step_tokens  # It schedules a step while the last one runs.

    def capacity_tokens(self, setup: ModelSetup, pool_bytes: int, context: int, step_tokens: int) -> int:
        cache = self.cache(setup)
        if _release(setup.spec) <= (0, 19) and cache.token_bytes:
            return whole_page_tokens(pool_bytes, cache)  # These count no saving from windows.
        return super().capacity_tokens(setup, pool_bytes, context, step_tokens)


def _release(spec: Spec) -> tuple[int, int]:
    tag = re.search(r"vllm[^:]*:v?(0)\.(\d+)\.\d", spec.engine.image or "")
    return (0, int(tag[2])) if tag else (0, 32)


_PROFILE = _VllmProfile(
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


def _arguments(launch: Launch) -> list[str]:
    shape, tool_parser = launch.shape, _TOOL_PARSERS.get(launch.chat.tools or "")
    own: dict[str, object] = {
        "--runner": None if launch.generates else "pooling",
        "--enable-auto-tool-choice": tool_parser is not None,
        "--tool-call-parser": tool_parser,
        "--reasoning-parser": _REASONING_PARSERS.get(launch.chat.reasoning or ""),
    }
    if not (launch.generates or shape.gpu):
        # By default vLLM would take most of the node's memory for a cache.
        scratch_bytes = _PROFILE.scratch_bytes(launch.setup, shape.max_num_seqs, shape.max_num_batched_tokens)
        own["--kv-cache-memory-bytes"] = max(MIB, scratch_bytes)
    return shared_arguments(launch) + flags(own)


def _environment(launch: Launch) -> dict[str, str]:
    found = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    if not launch.shape.gpu:
        # By default vLLM pins a thread to each core of the node.
        found |= {
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(math.ceil(launch.shape.cpu_cores)),
        }
    return found


RUNTIME = Runtime(
    profile=_PROFILE,
    default_image="vllm/vllm-openai:v0.32.0",
    default_cpu_image="vllm/vllm-openai-cpu:v0.32.0",
    command=("vllm", "serve"),
    arguments=_arguments,
    planned_flags=PLANNED_FLAGS
    | each_of(
        {
            "--uds --ssl-keyfile --ssl-certfile --headless --grpc": f"{FIXED_PORT}, in plain HTTP",
            "--api-key": NO_ENGINE_KEY,
            "--spec-method --spec-model --spec-tokens": "use engine.speculative",
            "--prefill-context-parallel-size -pcp": "use hardware.gpusPerReplica",
            "--disable-log-stats": "replicas are scaled on the metrics that it turns off",
            "--num-gpu-blocks-override": "use engine.gpuMemoryUtilization or hardware.cpu.memory",
        }
    ),
    takes_abbreviations=True,
    environment=_environment,
    planned_variables={"VLLM_CPU_KVCACHE_SPACE": "use hardware.cpu.memory", "VLLM_API_KEY": NO_ENGINE_KEY},
    metrics=METRICS,
)
