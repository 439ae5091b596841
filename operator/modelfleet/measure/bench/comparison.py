"""Compares two records, and warns if they differ in more than one thing."""

from pydantic.alias_generators import to_camel

from modelfleet.api.base import Record
from modelfleet.measure.arithmetic import ratio
from modelfleet.measure.bench.record import BenchRecord

_WORKLOAD = {"prompt_tokens", "output_tokens", "prompts", "prefix_tokens", "prefixes", "api", "extra_body"}
_RATES = ("output_tokens_per_second", "output_tokens_per_second_per_user", "requests_per_second")
_TIMES = ("ttft_seconds", "tpot_seconds", "inter_token_seconds", "end_to_end_seconds")
_PEAKS = ("peak_kv_utilization", "peak_memory_bytes", "peak_gpu_memory_bytes")
_OTHERS = ("within_slo", "errors", "timeouts", *_PEAKS)


class Difference(Record):
    name: str
    before: str
    after: str


class Figure(Record):
    name: str
    """Its key in a record, such as `ttftSeconds.p99`."""
    before: float | None
    after: float | None
    change: float | None
    """The change as a share of `before`."""


class RecordComparison(Record):
    differences: list[Difference]
    figures: list[Figure]
    warnings: list[str]


def compare_records(before: BenchRecord, after: BenchRecord) -> RecordComparison:
    old, new = _conditions(before), _conditions(after)
    unknown = [name for name in before.setup.model_dump(by_alias=True) if None in (old[name], new[name])]
    differing = [name for name in old if old[name] != new[name] and name not in unknown]
    causes = list(differing)
    # These follow from others: a new model has a new revision, and most settings move the cache's size.
    if "model" in causes and "revision" in causes:
        causes.remove("revision")
    if "kvCacheTokens" in causes and {
        "model",
        "precision",
        "engine",
        "hardware",
        "maxNumSeqs",
        "maxNumBatchedTokens",
    } & set(causes):
        causes.remove("kvCacheTokens")

    warnings = []
    if len(causes) > 1:
        warnings.append(
            f"More than one thing differs ({', '.join(causes)}), so no change can be put down to any one."
        )
    if unknown:
        warnings.append(f"Unknown in a record, and so may differ too: {', '.join(unknown)}.")
    if before.upper_bound != after.upper_bound:
        warnings.append("Only one run saturated its server, so only its throughput is an upper bound.")
    if before.interrupted or after.interrupted:
        warnings.append("A run was interrupted.")
    was, now = _figures(before), _figures(after)
    return RecordComparison(
        differences=[
            Difference(name=name, before=str(old[name]), after=str(new[name])) for name in differing
        ],
        figures=[_figure(name, was[name], now[name]) for name in was],
        warnings=warnings,
    )


def _conditions(record: BenchRecord) -> dict[str, object]:
    workload = record.workload.model_dump(by_alias=True, include=_WORKLOAD)
    slo = str(record.slo) if record.slo else None
    return {**record.setup.model_dump(by_alias=True), "load": str(record.workload), **workload, "slo": slo}


def _figures(record: BenchRecord) -> dict[str, float | None]:
    figures = {to_camel(name): getattr(record, name) for name in _RATES}
    for name in _TIMES:
        figures |= {
            f"{to_camel(name)}.{at}": getattr(getattr(record, name), at, None) for at in ("p50", "p99")
        }
    return figures | {to_camel(name): getattr(record, name) for name in _OTHERS}


def _figure(name: str, before: float | None, after: float | None) -> Figure:
    times = ratio(after, before)
    return Figure(name=name, before=before, after=after, change=None if times is None else times - 1)
