"""Sweeps a live service, from reading it to removing its copy."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from modelfleet.api.plan import Plan
from modelfleet.kube.client import Kube
from modelfleet.measure.bench.record import BenchRecord, Objective
from modelfleet.measure.bench.run import check_fit, run_bench
from modelfleet.measure.bench.workload import Lengths, Workload
from modelfleet.measure.cluster import LiveService
from modelfleet.measure.errors import MeasureError
from modelfleet.measure.tune.knee import EngineLimits, Level, Tuning, TuningTrial
from modelfleet.measure.tune.scratch import Scratch
from modelfleet.measure.tune.sweep import loads_around, peak_of_one_replica, sweep, values_around
from modelfleet.sizing.demand import read_demand

Progress = Callable[[str, int | None], AbstractContextManager[Callable[[], None]]]


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    """What the user gave. The service supplies what is None."""

    workload: Workload
    prompt_tokens: Lengths | None
    output_tokens: Lengths | None
    slo: Objective
    sequences: Sequence[int] | None
    tokens: Sequence[int] | None
    overload: float
    start_seconds: float


def new_tuning(live: LiveService, options: TuneOptions) -> tuple[Tuning, Plan]:
    if (plan := live.status.plan) is None:
        raise MeasureError(f"{live.key} has no plan yet. See: kubectl describe mfs {live.key.name}")
    slo = options.slo.over(live.slo)
    if not slo.is_set:
        raise MeasureError(f"{live.key} has no spec.slo to tune for. Give --slo-ttft, --slo-tpot or both.")
    current = EngineLimits(max_num_seqs=plan.max_num_seqs, max_num_batched_tokens=plan.max_num_batched_tokens)
    return Tuning(service=str(live.key), slo=slo, current=current), plan


def target_load(live: LiveService, plan: Plan, options: TuneOptions) -> Workload:
    workload, demand = options.workload, read_demand(live.spec).within(plan.max_model_len * 4 // 5)
    if not (workload.concurrency or workload.rate):
        concurrency, rate = peak_of_one_replica(demand, plan)
        workload = replace(workload, concurrency=concurrency, rate=rate)
    prompt, output = Lengths.around(demand.prompt_tokens), Lengths.around(demand.output_tokens)
    return replace(
        workload, prompt_tokens=options.prompt_tokens or prompt, output_tokens=options.output_tokens or output
    )


async def run_tuning(
    kube: Kube,
    live: LiveService,
    plan: Plan,
    tuning: Tuning,
    options: TuneOptions,
    tell: Callable[[str], None],
    progress: Progress,
) -> None:
    loads = loads_around(target_load(live, plan, options), options.overload)
    check_fit(loads["target"], plan.max_model_len)
    sequences, tokens = values_around(tuning.current)
    scratch = Scratch(kube, live, plan, tell)

    async def measure(limits: EngineLimits) -> TuningTrial:
        runs: dict[Level, BenchRecord] = {}
        tell(f"Starting it with {limits}.")
        try:
            async with scratch.serving(limits, options.start_seconds) as target:
                for level, workload in loads.items():
                    with progress(f"{level} load", workload.total) as advance:
                        runs[level] = await run_bench(target, workload, tuning.slo, advance)
        except MeasureError as error:
            return TuningTrial(limits=limits, runs=runs, error=str(error))
        return TuningTrial(limits=limits, runs=runs)

    async with scratch.existing(tuning.current):
        await sweep(tuning, options.sequences or sequences, options.tokens or tokens, measure)
