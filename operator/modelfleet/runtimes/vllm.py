"""vLLM's OpenAI server."""

from modelfleet.runtimes.base import Runtime
from modelfleet.runtimes.vllm_dialect import METRICS, PLANNED_FLAGS, shared_arguments
from modelfleet.sizing.profiles import VLLM

RUNTIME = Runtime(
    name="vllm",
    profile=VLLM,
    default_image=lambda _: "vllm/vllm-openai:v0.32.0",
    command=("vllm", "serve"),
    arguments=shared_arguments,
    planned_flags=PLANNED_FLAGS,
    metrics=METRICS,
    environment={"VLLM_NO_USAGE_STATS": "1"},
)
