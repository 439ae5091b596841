"""vLLM's OpenAI server."""

import math

from modelfleet.api.units import MIB
from modelfleet.runtimes.base import FIXED_PORT, NO_ENGINE_KEY, Launch, Runtime, each_of, flags
from modelfleet.runtimes.vllm_dialect import METRICS, PLANNED_FLAGS, shared_arguments
from modelfleet.sizing.profiles import VLLM

TOOL_PARSERS = {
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
REASONING_PARSERS = {
    "qwen3": "qwen3",
    "harmony": "openai_gptoss",
    "deepseek-r1": "deepseek_r1",
    "deepseek-v3.1": "deepseek_v3",
    "glm4.5": "glm45",
}


def _arguments(launch: Launch) -> list[str]:
    shape, tool_parser = launch.shape, TOOL_PARSERS.get(launch.chat.tools or "")
    own: dict[str, object] = {
        "--runner": None if launch.generates else "pooling",
        "--enable-auto-tool-choice": tool_parser is not None,
        "--tool-call-parser": tool_parser,
        "--reasoning-parser": REASONING_PARSERS.get(launch.chat.reasoning or ""),
    }
    if not (launch.generates or shape.gpu):
        # Left alone, it would take most of the node's memory for a cache.
        scratch_bytes = VLLM.scratch_bytes(
            launch.deployment, shape.max_num_seqs, shape.max_num_batched_tokens
        )
        own["--kv-cache-memory-bytes"] = max(MIB, scratch_bytes)
    return shared_arguments(launch) + flags(own)


def _environment(launch: Launch) -> dict[str, str]:
    found = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    if not launch.shape.gpu:
        # Left alone, it pins a thread to each core of the node.
        found |= {
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(math.ceil(launch.shape.cpu_cores)),
        }
    return found


RUNTIME = Runtime(
    name="vllm",
    profile=VLLM,
    default_image=lambda _: "vllm/vllm-openai:v0.32.0",
    default_cpu_image=lambda _: "vllm/vllm-openai-cpu:v0.32.0",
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
