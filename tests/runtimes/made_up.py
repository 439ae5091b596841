"""A runtime that exists only in tests. This module is all that it takes to add one."""

from modelfleet.api.units import GIB
from modelfleet.runtimes.base import PORT, Launch, MetricNames, Probes, Runtime, flags
from modelfleet.sizing.profiles import EngineProfile, ModelSetup


class _AcmeProfile(EngineProfile):
    def overhead_bytes(self, setup: ModelSetup, seqs: int, step_tokens: int) -> int:
        return 7 * GIB


def _arguments(launch: Launch) -> list[str]:
    return flags({"--weights": launch.model_path, "--port": PORT, "--slots": launch.shape.max_num_seqs})


RUNTIME = Runtime(
    profile=_AcmeProfile(
        name="acme",
        architectures=None,
        file_formats=("safetensors",),
        checkpoint_quantizations=("acme4",),
        quantizations={},
        kv_cache_dtypes=("auto",),
        speculative_methods=(),
        host_bytes_per_gpu=2 * GIB,
    ),
    default_image="example.com/acme:1",
    arguments=_arguments,
    planned_flags={"--slots": "use engine.maxNumSeqs"},
    probes=lambda _: Probes(ready="/up"),
    metrics_path="/stats",
    metrics=MetricNames(waiting=("acme_queued",), running=("acme_busy",), kv_utilization=("acme_kv",)),
)
