"""modelfleet's own engine."""

import math

from modelfleet.runtimes.base import Launch, Runtime
from modelfleet.runtimes.vllm_dialect import METRICS, PLANNED_FLAGS, shared_arguments
from modelfleet.sizing.profiles import BUNDLED


def _arguments(launch: Launch) -> list[str]:
    if launch.shape.gpu:
        return [*shared_arguments(launch), "--backend=torch", "--device=cuda"]
    # The pod has no CPU limit to count threads from, and must not take every core of its node.
    return [*shared_arguments(launch), "--device=cpu", f"--threads={math.ceil(launch.shape.cpu_cores)}"]


RUNTIME = Runtime(
    name="bundled",
    profile=BUNDLED,
    default_image=lambda settings: settings.own_image("engine-cuda"),
    default_cpu_image=lambda settings: settings.own_image("engine"),
    arguments=_arguments,
    planned_flags=PLANNED_FLAGS | dict.fromkeys(["--backend", "--device"], "use hardware"),
    metrics=METRICS,
)
