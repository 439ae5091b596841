"""The runtimes, by the name that `spec.runtime` gives."""

from modelfleet.api.settings import Settings
from modelfleet.api.spec import Spec
from modelfleet.runtimes import bundled, llamacpp, ollama, sglang, tensorrt_llm, vllm
from modelfleet.runtimes.base import Runtime

RUNTIMES: dict[str, Runtime] = {
    file.RUNTIME.name: file.RUNTIME for file in (bundled, vllm, sglang, llamacpp, ollama, tensorrt_llm)
}


def runtime_for(spec: Spec, settings: Settings) -> Runtime:
    return RUNTIMES[spec.runtime or settings.default_runtime]
