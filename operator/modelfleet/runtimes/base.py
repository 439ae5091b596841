"""The seam between the operator and an engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from modelfleet.api.spec import Engine, Spec
from modelfleet.settings import RuntimeSettings, Settings
from modelfleet.sizing.profiles import EngineProfile
from modelfleet.sizing.shape import PodShape, Unplannable

PORT = 8000
DRAIN_SECONDS = 600
"""How long a stopping engine may go on with the requests that it has."""


@dataclass(frozen=True)
class ModelLocation:
    path: str
    """A hub id, or a folder in the pod."""
    commit: str | None


@dataclass(frozen=True)
class Launch:
    """All that an engine's arguments are made from."""

    served_name: str
    model: ModelLocation
    draft: ModelLocation | None
    engine: Engine
    shape: PodShape


@dataclass(frozen=True)
class MetricNames:
    """Each metric's names, newest first. The first that an engine exports is the one used."""

    waiting: tuple[str, ...]
    running: tuple[str, ...]
    kv_utilization: tuple[str, ...]
    cache_info: str
    prompt_tokens: tuple[str, ...] = ()
    """This and the next two are counters. It includes the tokens that were found in the prefix cache."""
    cached_tokens: tuple[str, ...] = ()
    generated_tokens: tuple[str, ...] = ()


@dataclass(frozen=True)
class Runtime:
    name: str
    profile: EngineProfile
    default_image: Callable[[Settings], str]
    arguments: Callable[[Launch], list[str]]
    planned_flags: Mapping[str, str]
    """Flags that the operator sets, each with what to use in its place."""
    metrics: MetricNames
    command: tuple[str, ...] = ()
    """Empty for the image's own entry point."""
    environment: Mapping[str, str] = field(default_factory=dict)
    health_path: str = "/health"
    metrics_path: str = "/metrics"
    default_cpu_image: Callable[[Settings], str] | None = None
    """For a runtime that has a separate build for `hardware.cpu`."""

    def image(self, spec: Spec, settings: Settings) -> str:
        """A plan has GPUs exactly when its spec has no `hardware.cpu`."""
        chosen = settings.runtimes.get(self.name) or RuntimeSettings()
        if spec.hardware.cpu:
            default = self.default_cpu_image or self.default_image
            return spec.engine.image or chosen.cpu_image or chosen.image or default(settings)
        return spec.engine.image or chosen.image or self.default_image(settings)

    def check(self, spec: Spec) -> None:
        """Refuse settings that would make the pod differ from its plan."""
        for argument in spec.engine.extra_args:
            flag = argument.partition("=")[0].partition(".")[0].replace("_", "-")
            if instead := self.planned_flags.get(flag):
                raise Unplannable(
                    "InvalidSpec", f"engine.extraArgs: {flag} would contradict the plan; {instead}."
                )
        resources = spec.pod.resources
        for name in (*resources.requests, *resources.limits) if resources else ():
            if name.startswith(("nvidia.com/gpu", "nvidia.com/mig-", "amd.com/gpu")):
                raise Unplannable(
                    "InvalidSpec",
                    f"pod.resources: {name} would contradict the plan; use hardware.gpusPerReplica.",
                )
