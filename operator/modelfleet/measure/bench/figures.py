"""Works out a run's figures from its requests' timings and the engines' metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import Any

from pydantic.alias_generators import to_camel

from modelfleet.measure.arithmetic import mean, ratio
from modelfleet.measure.bench.record import Objective, Setup, Spread
from modelfleet.measure.bench.stream import Timing
from modelfleet.measure.bench.workload import Workload
from modelfleet.measure.limit import BindingLimit, prefix_hit_rate
from modelfleet.measure.wording import seconds_text
from modelfleet.telemetry import metric_names as names
from modelfleet.telemetry.gauges import cache_tokens_of
from modelfleet.telemetry.readings import Reading, whole_number

_LATE_SECONDS = 0.05
_SHOWN_FAILURES = 5


def spread_of(values: Iterable[float]) -> Spread | None:
    ordered = sorted(values)
    if not ordered:
        return None

    def at(share: float) -> float:
        index, part = divmod(share * (len(ordered) - 1), 1)
        low, high = ordered[int(index)], ordered[min(int(index) + 1, len(ordered) - 1)]
        return low + (high - low) * part

    return Spread(mean=sum(ordered) / len(ordered), p50=at(0.5), p95=at(0.95), p99=at(0.99))


def span_seconds(timings: Sequence[Timing]) -> float:
    return max(one.ended_at for one in timings) - min(one.due_at for one in timings)


def client_figures(timings: Sequence[Timing], slo: Objective) -> dict[str, Any]:
    """Return the record's fields that come from timings. Throughput and latency count completed requests."""
    seconds, outcomes = span_seconds(timings), Counter(one.outcome for one in timings)
    done = [one for one in timings if one.outcome == "completed"]
    output = sum(one.output_tokens for one in done)
    prompts = [one.prompt_tokens for one in done if one.prompt_tokens is not None]
    paces = [pace for one in done if (pace := one.seconds_per_token) is not None]
    # A request that was cancelled neither met the SLO nor missed it.
    within = ratio(sum(_is_within(one, slo) for one in done), len(timings) - outcomes["cancelled"])
    return {
        "duration_seconds": seconds,
        "completed": len(done),
        "errors": outcomes["error"],
        "timeouts": outcomes["timeout"],
        "cancelled": outcomes["cancelled"],
        "failures": dict(Counter(one.error for one in timings if one.error).most_common(_SHOWN_FAILURES)),
        "requests_per_second": len(done) / seconds,
        "output_tokens_per_second": output / seconds,
        "total_tokens_per_second": (output + sum(prompts)) / seconds if prompts else None,
        "output_tokens_per_second_per_user": ratio(1, mean(paces)),
        "mean_prompt_tokens": mean(prompts),
        "mean_output_tokens": ratio(output, len(done)),
        "ttft_seconds": spread_of(one.first_token_seconds for one in done),
        "tpot_seconds": spread_of(paces),
        "inter_token_seconds": spread_of(b - a for one in done for a, b in pairwise(one.chunks_at)),
        "end_to_end_seconds": spread_of(one.ended_at - one.due_at for one in done),
        "slo": slo if slo.is_set else None,
        "within_slo": within if slo.is_set else None,
    }


def _is_within(timing: Timing, slo: Objective) -> bool:
    pairs = ((timing.first_token_seconds, slo.ttft_seconds), (timing.seconds_per_token, slo.tpot_seconds))
    return all(took is None or most is None or took <= most for took, most in pairs)


def engine_figures(
    engines: Sequence[Reading], gpus: Sequence[Reading], limit: BindingLimit | None
) -> dict[str, Any]:
    def peak(readings: Sequence[Reading], *gauge: str) -> float | None:
        return max((value for reading in readings for value in reading.highest(*gauge)), default=None)

    resident, gpu_mib = peak(engines, names.RESIDENT_BYTES), peak(gpus, names.GPU_USED_MIB)
    return {
        "peak_kv_utilization": peak(engines, *names.KV_USED),
        "peak_memory_bytes": resident and int(resident),
        "peak_gpu_memory_bytes": gpu_mib and int(gpu_mib * 2**20),
        "prefix_hit_rate": prefix_hit_rate(engines),
        "binding_limit": limit and limit.name,
        "binding_limit_evidence": limit and limit.evidence,
        "binding_limit_remedy": limit and limit.remedy,
    }


def held_in_front(timings: Sequence[Timing], engines: Sequence[Reading]) -> float:
    """Return the mean number of requests that the client had in flight and that no engine had."""
    in_flight = sum(one.ended_at - one.sent_at for one in timings) / span_seconds(timings)
    inside = [mean(e.summed(*gauge)) or 0 for e in engines for gauge in (names.WAITING, names.RUNNING)]
    # Gauges are sampled, so a small gap is noise.
    return in_flight - sum(inside) if in_flight > 1.25 * sum(inside) else 0


def setup_from(engines: Sequence[Reading], model_card: dict[str, Any]) -> Setup:
    """Return the setup that the server reports in its metrics and its model card."""
    info = engines[0].info(names.ENGINE_INFO) if engines else {}
    cache = engines[0].info(names.CACHE_INFO) if engines else {}

    def text(*parts: object) -> str | None:
        return " ".join(str(part) for part in parts if part) or None

    kv_type = cache.get("cache_dtype", "auto")
    threads = info.get("device") == "cpu" and info.get("threads")
    return Setup(
        model=text(info.get("model") or model_card.get("root") or model_card.get("id")),
        revision=info.get("revision") or None,
        precision=text(info.get("precision"), kv_type != "auto" and f"(KV {kv_type})"),
        engine=text(model_card.get("owned_by"), info.get("version"), info.get("backend")),
        hardware=text(info.get("hardware") or info.get("device"), threads and f"({threads} threads)"),
        replicas=len(engines) or None,
        max_num_seqs=whole_number(info, "max_num_seqs"),
        max_num_batched_tokens=whole_number(info, "max_num_batched_tokens"),
        prefix_caching={"True": True, "False": False}.get(cache.get("enable_prefix_caching", "")),
        kv_cache_tokens=cache_tokens_of(cache),
    )


def contradictions(stated: Setup, reported: Setup) -> Iterator[str]:
    """Yield a warning for each limit that an engine contradicts: a rollout, or the wrong service."""
    for name in ("max_num_seqs", "max_num_batched_tokens"):
        ours, theirs = getattr(stated, name), getattr(reported, name)
        if ours and theirs and ours != theirs:
            yield f"The record says {to_camel(name)} {ours}, but an engine runs with {theirs}."


def is_saturated(workload: Workload, timings: Sequence[Timing], limit: BindingLimit | None) -> bool:
    """Return whether the run saturated the server.

    A closed loop never lets the server rest. An open one saturates it when a backlog builds.
    """
    if limit and limit.name == "arrivals":
        return False
    if workload.concurrency or limit or any(one.outcome == "timeout" or one.status == 429 for one in timings):
        return True
    waits = [one.first_token_seconds for one in timings if one.outcome == "completed"]
    quarter = len(waits) // 4
    return quarter > 0 and median(waits[-quarter:]) > 3 * median(waits[:quarter]) + _LATE_SECONDS


def doubts(workload: Workload, timings: Sequence[Timing]) -> Iterator[str]:
    """Yield a warning for each way in which the run was not what was asked for."""
    done = [one for one in timings if one.outcome == "completed"]
    late = spread_of(one.sent_at - one.due_at for one in timings)
    if late and late.p95 > _LATE_SECONDS:
        yield f"This client sent requests {seconds_text(late.p95)} late (p95), and the times include that."
    if done and all(one.counted_tokens is None for one in done):
        yield "The endpoint reports no usage: a chunk counts as a token, and a word as a prompt token."
    got, asked = sum(one.output_tokens for one in done), sum(one.asked_tokens for one in done)
    if not workload.prompts and got < 0.9 * asked:
        yield f"Answers had only {got / asked:.0%} of the tokens asked for: the endpoint stops them early."
    if 0 < len(workload.prompts) < len(timings):
        yield f"{len(workload.prompts)} prompts made {len(timings)} requests; caches favour repeats."
    shortest = min((one.prompt_tokens for one in done if one.prompt_tokens), default=0)
    if not (workload.prompts or workload.trace) and shortest > 1.1 * workload.prompt_tokens.high + 2:
        yield f"The chat template makes the shortest prompt {shortest} tokens. Use --api completions."
