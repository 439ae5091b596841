"""The runtimes, by the name that `spec.runtime` gives."""

from modelfleet.api.spec import Spec
from modelfleet.runtimes import bundled, vllm
from modelfleet.runtimes.base import Runtime
from modelfleet.settings import Settings

RUNTIMES = {runtime.name: runtime for runtime in (bundled.RUNTIME, vllm.RUNTIME)}


def runtime_for(spec: Spec, settings: Settings) -> Runtime:
    return RUNTIMES[spec.runtime or settings.default_runtime]
