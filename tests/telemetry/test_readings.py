import pytest

from modelfleet.telemetry.metric_names import GPU_BUSY, PREEMPTIONS, WAITING
from modelfleet.telemetry.readings import increase, reading_of


def window(*pages):
    return reading_of(list(enumerate(f"up 1\n{page}" for page in pages)))


@pytest.mark.parametrize(
    ("counts", "gain"),
    [([50, 60, 3, 5], 15), ([None, 4, 6], 6), (["NaN", 900], None), ([1, "9" * 400], None)],
)
def test_a_counter_may_restart_or_appear_and_is_unknown_if_impossible(counts, gain):
    reading = window(*("" if count is None else f"{PREEMPTIONS} {count}" for count in counts))
    assert increase([reading], PREEMPTIONS) == gain


@pytest.mark.parametrize(("name", "value"), [(WAITING[0], "1e10"), (WAITING[0], "-1"), (GPU_BUSY, "101")])
def test_a_gauge_with_an_impossible_sample_is_unknown(name, value):
    assert window(f"{name} 1", f"{name} 2").summed(name) == [1, 2]
    assert window(f"{name} 1", f"{name} {value}").summed(name) == []
