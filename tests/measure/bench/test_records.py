import json
from array import array

import pytest

from modelfleet.measure.bench.comparison import compare_records
from modelfleet.measure.bench.figures import client_figures, is_saturated
from modelfleet.measure.bench.record import Objective, read_record
from modelfleet.measure.bench.stream import Timing
from modelfleet.measure.bench.workload import Workload
from modelfleet.measure.errors import MeasureError
from tests.measure.fake_endpoint import modelfleet
from tests.measure.records import record


def timing(due, *chunks, tokens=None):
    return Timing(due, due, 0, chunks[-1], "completed", array("d", chunks), 10, tokens)


def test_the_figures_of_a_run():
    # The second has two tokens in each later chunk, as speculation sends them.
    timings = [timing(0, 1, 1.1, 1.2), timing(1, 3, 3.5, 4, tokens=5), Timing(2, 2, 0, 5)]

    figures = client_figures(timings, Objective(ttft_seconds=2, tpot_seconds=0.2))

    assert figures["ttft_seconds"].to_json() == pytest.approx(
        {"mean": 1.5, "p50": 1.5, "p95": 1.95, "p99": 1.99}
    )
    assert figures["tpot_seconds"].mean == pytest.approx((0.1 + 0.25) / 2)
    assert figures["inter_token_seconds"].p99 == pytest.approx(0.5)
    assert (figures["output_tokens_per_second"], figures["total_tokens_per_second"]) == (8 / 5, 28 / 5)
    assert (figures["within_slo"], figures["cancelled"]) == (0.5, 1)


def test_an_open_loop_is_an_upper_bound_only_once_a_backlog_builds():
    steady, growing = ([timing(n, n + 0.1 + slope * n) for n in range(20)] for slope in (0, 0.5))
    assert [is_saturated(Workload(rate=1), run, None) for run in (steady, growing)] == [False, True]


@pytest.mark.parametrize(
    ("after", "warning"),
    [
        (record(), None),
        (record({"precision": "int8", "kvCacheTokens": 9000}), None),
        (record({"model": "org/other", "revision": "def"}), None),
        (record(workload={"concurrency": None, "rate": 2, "requests": 100}), None),
        (
            record({"precision": "int8", "maxNumSeqs": 16}),
            "More than one thing differs (precision, maxNumSeqs)",
        ),
        (record({"kvCacheTokens": 1}, {"concurrency": 4}), "(kvCacheTokens, load)"),
        (record({"hardware": None}), "may differ too: hardware"),
    ],
)
def test_a_comparison_warns_unless_one_thing_differs(after, warning):
    warnings = compare_records(record(), after).warnings
    assert [warning in text for text in warnings] == [True] * bool(warning)


async def test_the_command_compares_two_saved_records(tmp_path):
    after = record({"precision": "int8"}, {"promptTokens": "9"}, outputTokensPerSecond=150)
    (tmp_path / "a").write_text(json.dumps(record().to_json()), encoding="utf-16")  # As PowerShell's > does.
    (tmp_path / "b").write_text(json.dumps(after.to_json() | {"fromALaterRelease": 1}))

    code, out, err = await modelfleet("bench", "--compare", tmp_path / "a", tmp_path / "b")

    assert (code, "+50.0%" in out, "int8" in out) == (0, True, True)
    assert "More than one thing differs" in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not JSON"),
        ("[]", "not a record"),
        ('{"version": 2}', "Upgrade"),
        ('{"version": 1}', "startedAt"),
    ],
)
def test_another_file_is_refused(tmp_path, text, message):
    (tmp_path / "a").write_text(text)
    with pytest.raises(MeasureError, match=message):
        read_record(tmp_path / "a")
