"""Computes scores, and the difference between two on the same cases, each with a 95% confidence interval."""

import math
from collections.abc import Sequence
from typing import Literal

from modelfleet.api.base import Record

ENOUGH_CASES = 200
_Z = 1.959964


class GradedAnswer(Record):
    id: str
    expected: list[str]
    output: str = ""
    right: bool = False
    cut_short: bool = False
    """Whether the token limit ended the output."""
    error: str | None = None
    """Why there is no output. The case counts as wrong."""


class Score(Record):
    version: Literal[1] = 1
    url: str
    model: str
    cases: int
    right: int
    unanswered: int
    score: float
    interval: tuple[float, float]
    warnings: list[str]
    answers: list[GradedAnswer]


class Change(Record):
    id: str
    expected: list[str]
    change: Literal["broke", "fixed"]
    baseline: str
    candidate: str


class Comparison(Record):
    version: Literal[1] = 1
    baseline: Score
    candidate: Score
    difference: float
    """The candidate's score less the baseline's."""
    interval: tuple[float, float]
    verdict: Literal["worse", "better", "unclear"]
    """The verdict is `unclear` while the interval includes zero."""
    changed: list[Change]
    warnings: list[str]

    def drops_more_than(self, allowed: float) -> bool:
        # Without rounding, 4 cases in 200 would be more than 0.02.
        return round(-self.difference, 9) > allowed


def score_of(url: str, model: str, answers: Sequence[GradedAnswer]) -> Score:
    count, right = len(answers), sum(answer.right for answer in answers)
    errors = [answer.error for answer in answers if answer.error]
    warnings = _too_few(count)
    if errors:
        warnings.append(
            f"{len(errors)} of {count} cases got no answer and count as wrong. First: {errors[0]}"
        )
    if cut := sum(answer.cut_short and not answer.right for answer in answers):
        warnings.append(f"{cut} wrong answers were cut short by the token limit. Raise max_tokens.")
    return Score(
        url=url,
        model=model,
        cases=count,
        right=right,
        unanswered=len(errors),
        score=right / count,
        interval=wilson_interval(right, count),
        warnings=warnings,
        answers=list(answers),
    )


def compare(baseline: Score, candidate: Score) -> Comparison:
    changed = [
        Change(
            id=old.id,
            expected=old.expected,
            change="fixed" if new.right else "broke",
            baseline=old.error or old.output,
            candidate=new.error or new.output,
        )
        for old, new in zip(baseline.answers, candidate.answers, strict=True)
        if old.right != new.right
    ]
    fixed = sum(change.change == "fixed" for change in changed)
    low, high = paired_interval(fixed, len(changed) - fixed, baseline.cases)
    warnings = shared = _too_few(baseline.cases)
    for side, score in (("Baseline", baseline), ("Candidate", candidate)):
        warnings = warnings + [f"{side}: {warning}" for warning in score.warnings if warning not in shared]
    if baseline.right == 0:
        warnings.append("The baseline gets no case right, so these cases can't show a drop.")
    return Comparison(
        baseline=baseline,
        candidate=candidate,
        difference=(candidate.right - baseline.right) / baseline.cases,
        interval=(low, high),
        verdict="worse" if high < 0 else "better" if low > 0 else "unclear",
        changed=sorted(changed, key=lambda change: change.change),
        warnings=warnings,
    )


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0, centre - margin), min(1, centre + margin)


def paired_interval(fixed: int, broke: int, count: int) -> tuple[float, float]:
    """Return Agresti and Min's interval. It adds half a case to each of four outcomes, so is never empty."""
    size = count + 2
    centre = (fixed - broke) / size
    margin = _Z * math.sqrt(fixed + broke + 1 - (fixed - broke) ** 2 / size) / size
    return max(-1, centre - margin), min(1, centre + margin)


def _too_few(count: int) -> list[str]:
    if count >= ENOUGH_CASES:
        return []
    return [f"Only {count} cases: under {ENOUGH_CASES}, a change of a few points can't be told from chance."]
