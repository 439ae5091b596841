"""The one list of runtimes. The CRD's enum and the chart's lists are generated from it."""

from modelfleet.api.plan import Unplannable
from modelfleet.api.settings import Settings
from modelfleet.api.spec import Spec
from modelfleet.hardware.supply import Supply
from modelfleet.model.facts import ModelFacts
from modelfleet.runtimes import bundled, llamacpp, ollama, sglang, tensorrt_llm, vllm
from modelfleet.runtimes.base import Runtime
from modelfleet.sizing.planner import size_service
from modelfleet.sizing.shape import Sizing

RUNTIMES: dict[str, Runtime] = {
    module.RUNTIME.name: module.RUNTIME for module in (bundled, vllm, sglang, llamacpp, ollama, tensorrt_llm)
}
"""The runtimes by name. A refusal suggests the first one that can serve the model."""


def name_fault(name: str | None) -> str | None:
    """Return what is wrong with a runtime's name, or None if it is registered or left out."""
    return None if name is None or name in RUNTIMES else f"must be one of {', '.join(RUNTIMES)}"


def runtime_for(spec: Spec, settings: Settings) -> Runtime:
    """Return the spec's runtime, or else the chart's default. Raises Unplannable for an unknown name."""
    if fault := name_fault(spec.runtime):
        raise Unplannable("InvalidSpec", f"spec.runtime: {fault}.")
    return RUNTIMES[spec.runtime or settings.default_runtime]


def plan_service(spec: Spec, facts: ModelFacts, settings: Settings, supply: Supply) -> Sizing:
    """Size a service on its runtime. If that can't serve the model, the refusal names one that can."""
    try:
        return size_service(spec, facts, runtime_for(spec, settings).profile, supply)
    except Unplannable as refusal:
        if refusal.reason != "ModelUnsupported":
            raise
        raise Unplannable(refusal.reason, f"{refusal.message} {_suggestion(spec, facts)}") from None


def _suggestion(spec: Spec, model: ModelFacts) -> str:
    profiles = [runtime.profile for runtime in RUNTIMES.values()]
    file_format = model.file_format or "safetensors"  # A config alone describes a checkpoint, not GGUF.
    on_gpus = spec.model_copy(update={"hardware": spec.hardware.model_copy(update={"cpu": None})})
    for variant, where in ((spec, ""), (on_gpus, ", with GPUs in place of hardware.cpu")):
        for profile in profiles:
            if file_format in profile.file_formats and not profile.refusal(variant, model):
                return f"Use runtime: {profile.name}{where}."
    if (asked := spec.engine.quantization) and not any(asked in each.quantizations for each in profiles):
        return "Name a checkpoint that is already quantised, such as AWQ or GPTQ, with runtime: vllm."
    return "No other runtime can serve this spec as it is; change that setting or the model."
