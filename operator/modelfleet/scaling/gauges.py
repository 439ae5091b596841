"""An engine's `/metrics` text, read as a load."""

import math
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from modelfleet.runtimes.base import MetricNames
from modelfleet.scaling.demand import Load

# Keeps the scaler's arithmetic finite whatever an engine prints.
_LARGEST_GAUGE = 1e9


def read_load(text: str, names: MetricNames) -> Load | None:
    """None where the text has no readable queue length: unknown, which is not idle."""
    wanted = (*names.waiting, *names.running, *names.kv_utilization, names.cache_info)
    # Histograms are most of the text, and parsing them would be most of the operator's work.
    lines = [line for line in text.splitlines() if line.startswith(wanted)]
    series: dict[str, list[Sample]] = defaultdict(list)
    try:
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                if math.isfinite(sample.value) and 0 <= sample.value <= _LARGEST_GAUGE:
                    series[sample.name].append(sample)
    except (ValueError, IndexError):
        return None

    def values(aliases: tuple[str, ...]) -> list[float]:
        return next(([s.value for s in series[name]] for name in aliases if series[name]), [])

    waiting, running, kv = values(names.waiting), values(names.running), values(names.kv_utilization)
    if not waiting:
        return None
    return Load(
        waiting=sum(waiting),
        running=sum(running) if running else None,
        kv_utilization=min(1, max(kv)) if kv else None,
        kv_cache_tokens=next((_capacity_tokens(s.labels) for s in series[names.cache_info]), None),
    )


def _capacity_tokens(labels: dict[str, str]) -> int | None:
    def number(name: str) -> int:
        value = labels.get(name, "")
        return int(value) if value.isdecimal() and len(value) < 10 else 0

    return number("kv_cache_size_tokens") or number("num_gpu_blocks") * number("block_size") or None
