import random

import pytest

from modelfleet.measure.eval.comparison import (
    GradedAnswer,
    compare,
    paired_interval,
    score_of,
    wilson_interval,
)


def scored(marks):
    answers = [GradedAnswer(id=str(n), expected=["x"], right=bool(mark)) for n, mark in enumerate(marks)]
    return score_of("url", "m", answers)


def test_a_score_has_wilsons_interval():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize(("broke", "fixed"), [(0.05, 0.02), (0.02, 0.02), (0.3, 0.1)])
def test_the_paired_interval_holds_the_true_difference_about_95_times_in_100(broke, fixed):
    draw, held = random.Random(1), 0
    for _ in range(1000):
        changes = draw.choices("bf=", [broke, fixed, 1 - broke - fixed], k=200)
        low, high = paired_interval(changes.count("f"), changes.count("b"), 200)
        held += low <= fixed - broke <= high
    assert 930 <= held <= 985


def test_a_comparison_lists_what_changed_and_claims_only_what_the_interval_shows():
    baseline = scored([1] * 150 + [0] * 50)

    slight = compare(baseline, scored([0] * 5 + [1] * 146 + [0] * 49))
    assert (slight.difference, slight.verdict, slight.warnings) == (-0.02, "unclear", [])
    assert [(c.id, c.change) for c in slight.changed][-2:] == [("4", "broke"), ("150", "fixed")]
    assert not slight.drops_more_than(0.02)
    assert slight.drops_more_than(0.019)

    assert compare(baseline, scored([0] * 20 + [1] * 130 + [0] * 50)).verdict == "worse"
    assert compare(baseline, scored([1] * 200)).verdict == "better"


def test_few_cases_and_a_baseline_of_zero_are_warned_of():
    few, blind = compare(scored([0] * 199), scored([0] * 199)).warnings
    assert "under 200" in few
    assert "can't show a drop" in blind
