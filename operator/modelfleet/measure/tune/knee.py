"""Holds what a sweep measured, and picks the best setting: the knee."""

from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import ConfigDict, Field

from modelfleet.api.base import Json, Record
from modelfleet.measure.bench.record import BenchRecord, Objective

Level = Literal["low", "target", "saturating"]

WITHIN_SLO = 0.99
"""A run is inside the SLO if at least this share of its requests are."""
NOISE = 0.05
"""Throughputs this close count as equal."""


class EngineLimits(Record):
    max_num_seqs: int
    max_num_batched_tokens: int

    def __str__(self) -> str:
        return f"maxNumSeqs {self.max_num_seqs}, maxNumBatchedTokens {self.max_num_batched_tokens}"


class TuningTrial(Record):
    limits: EngineLimits
    runs: dict[Level, BenchRecord] = Field({})
    error: str | None = None
    """Why some or all of its runs are missing."""

    @property
    def qualifies(self) -> bool:
        return not self.error and "target" in self.runs and is_inside(self.runs["target"])

    @property
    def best_run(self) -> BenchRecord | None:
        """The run with the most throughput inside the SLO."""
        inside = filter(is_inside, self.runs.values())
        return max(inside, key=lambda run: run.output_tokens_per_second, default=None)


class Tuning(Record):
    model_config = ConfigDict(frozen=False)

    version: Literal[1] = 1
    service: str
    slo: Objective
    current: EngineLimits
    trials: list[TuningTrial] = Field([])
    finished: bool = False
    knee: EngineLimits | None = None
    verdict: str = ""
    patch: Json | None = None
    warnings: list[str] = Field([])


def is_inside(run: BenchRecord) -> bool:
    return (run.within_slo or 0) >= WITHIN_SLO


def find_knee(trials: Sequence[TuningTrial], current: EngineLimits) -> TuningTrial | None:
    """Pick the setting with the most throughput inside the SLO, of those that meet it at the target load.

    At a fixed rate they all deliver the same, so the spare capacity decides; then the least change.
    """
    best = [trial for trial in trials if trial.qualifies]
    measures: tuple[Callable[[TuningTrial], float], ...] = (_inside_slo, _capacity)
    for measure in measures:
        most = max(map(measure, best), default=0)
        best = [trial for trial in best if measure(trial) >= (1 - NOISE) * most]

    def change(trial: TuningTrial) -> tuple[bool, int, int]:
        return trial.limits != current, trial.limits.max_num_seqs, trial.limits.max_num_batched_tokens

    return min(best, key=change, default=None)


def _inside_slo(trial: TuningTrial) -> float:
    return trial.best_run.output_tokens_per_second if trial.best_run else 0


def _capacity(trial: TuningTrial) -> float:
    """Return the saturated throughput, or 0 if streams slow down. Overload always delays first tokens."""
    run = trial.runs.get("saturating")
    if run is None:
        return 0
    most = run.slo and run.slo.tpot_seconds
    is_slow = most and run.tpot_seconds and run.tpot_seconds.p99 > most
    return 0 if is_slow else run.output_tokens_per_second
