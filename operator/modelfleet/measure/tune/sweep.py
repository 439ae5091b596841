"""Chooses a sweep's loads and the order of its settings, and gives its verdict."""

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace

from modelfleet.api.plan import Plan
from modelfleet.measure.bench.workload import Workload
from modelfleet.measure.errors import MeasureError
from modelfleet.measure.tune.knee import EngineLimits, Level, Tuning, TuningTrial, find_knee, is_inside
from modelfleet.measure.wording import number_text, share_text
from modelfleet.sizing.demand import Demand

_LOW_LOAD = 0.25
_FEW_REQUESTS = 20
_MOST_SEQUENCES = 16384
_FEWEST_TOKENS = 16


def peak_of_one_replica(demand: Demand, plan: Plan) -> tuple[int | None, float | None]:
    """Return one replica's share of the peak as (concurrency, rate), with only the one the spec uses."""
    replicas = max(1, plan.replicas)
    if demand.qps:
        return None, demand.qps * demand.peak_factor / replicas
    return math.ceil(plan.concurrency / replicas), None


def loads_around(target: Workload, overload: float) -> dict[Level, Workload]:
    def times(factor: float) -> Workload:
        if target.concurrency:
            return replace(target, concurrency=math.ceil(target.concurrency * factor))
        return replace(target, rate=(target.rate or 0) * factor)

    return {"low": times(_LOW_LOAD), "target": target, "saturating": times(overload)}


def values_around(current: EngineLimits) -> tuple[list[int], list[int]]:
    sequences, tokens = (
        [math.ceil(value * factor) for factor in (0.5, 2, 4)]
        for value in (current.max_num_seqs, current.max_num_batched_tokens)
    )
    return (
        [count for count in sequences if count <= min(_MOST_SEQUENCES, current.max_num_batched_tokens)],
        [count for count in tokens if count >= max(_FEWEST_TOKENS, current.max_num_seqs)],
    )


async def sweep(
    tuning: Tuning,
    sequences: Sequence[int],
    tokens: Sequence[int],
    measure: Callable[[EngineLimits], Awaitable[TuningTrial]],
) -> None:
    """Try the current limits, then each sequence limit, then each token budget at the best of those.

    Each trial is added to `tuning` at once, so that an interruption loses none.
    """

    async def try_out(max_num_seqs: int, budget_tokens: int) -> None:
        limits = EngineLimits(max_num_seqs=max_num_seqs, max_num_batched_tokens=budget_tokens)
        if budget_tokens < max_num_seqs:
            tuning.warnings.append(f"Skipped {limits}: each sequence takes a token a step.")
        elif all(trial.limits != limits for trial in tuning.trials):
            tuning.trials.append(await measure(limits))

    current = tuning.current
    await try_out(current.max_num_seqs, current.max_num_batched_tokens)
    if fault := tuning.trials[0].error:
        raise MeasureError(f"the scratch copy failed at the service's own settings: {fault}")
    for count in sorted(set(sequences)):
        await try_out(count, current.max_num_batched_tokens)
    best = find_knee(tuning.trials, current) or _closest(tuning.trials)
    for count in sorted(set(tokens)):
        await try_out(best.limits.max_num_seqs, count)
    tuning.finished = True


def conclude(tuning: Tuning) -> None:
    knee = find_knee(tuning.trials, tuning.current)
    tuning.knee = knee.limits if knee else None
    if knee and knee.best_run:
        gain = (
            f"{number_text(knee.best_run.output_tokens_per_second)} output tokens/s a replica inside the SLO"
        )
        if knee.limits == tuning.current:
            tuning.verdict = f"Keep {knee.limits}: {gain}, and no other setting was clearly better."
        else:
            tuning.verdict = f"The knee is {knee.limits}: {gain}."
        tuning.patch = {"spec": {"engine": knee.limits.to_json()}}
    else:
        tuning.verdict = _why_none(tuning)
    tuning.warnings += dict.fromkeys(_doubts(tuning))


def _closest(trials: Sequence[TuningTrial]) -> TuningTrial:
    def nearness(trial: TuningTrial) -> tuple[float, float]:
        run = trial.runs.get("target")
        return (run.within_slo or 0, run.output_tokens_per_second) if run else (-1, 0)

    return max(trials, key=nearness)


def _why_none(tuning: Tuning) -> str:
    verdict = f"No setting meets the SLO ({tuning.slo}) at the target load."
    closest = _closest(tuning.trials)
    if (run := closest.runs.get("target")) and run.within_slo:
        verdict += (
            f" The closest is {closest.limits}, with {share_text(run.within_slo)} of requests inside it."
        )
    if any(is_inside(trial.runs["low"]) for trial in tuning.trials if "low" in trial.runs):
        return f"{verdict} It is met at low load, so spread the traffic over more replicas."
    return (
        f"{verdict} None meets it at low load either: take faster hardware, a smaller model or a looser SLO."
    )


def _doubts(tuning: Tuning) -> Iterator[str]:
    if not tuning.finished:
        yield "The sweep did not finish, so a better setting may not have been tried."
    counts = [trial.runs["target"].workload.requests for trial in tuning.trials if "target" in trial.runs]
    if counts and min(counts) < _FEW_REQUESTS:
        yield f"A run at the target load had only {min(counts)} requests. Lengthen --duration."
    for trial in tuning.trials:
        for run in trial.runs.values():
            yield from (f"{trial.limits}, {run.workload}: {warning}" for warning in run.warnings)
