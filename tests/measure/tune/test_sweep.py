"""On made-up trials."""

import re
from xml.etree import ElementTree

import pytest

from modelfleet.api.spec import Spec
from modelfleet.measure.bench.record import Objective
from modelfleet.measure.bench.workload import Workload
from modelfleet.measure.errors import MeasureError
from modelfleet.measure.tune.knee import EngineLimits, Tuning, TuningTrial, find_knee
from modelfleet.measure.tune.report import html_report
from modelfleet.measure.tune.sweep import conclude, loads_around, peak_of_one_replica, sweep, values_around
from modelfleet.sizing.demand import read_demand
from tests.measure.records import planned, record

SLO = Objective(ttft_seconds=1, tpot_seconds=0.05)


def limits(sequences, tokens=256):
    return EngineLimits(max_num_seqs=sequences, max_num_batched_tokens=tokens)


def run(rate, within=1, tpot=0.02):
    def spread(seconds):
        return dict.fromkeys(["mean", "p50", "p95", "p99"], seconds)

    times = {"ttftSeconds": spread(0.5 if within == 1 else 9), "tpotSeconds": spread(tpot)}
    return record(outputTokensPerSecond=rate, withinSlo=within, slo=SLO, **times)


def trial(setting, target, saturating, low=None):
    return TuningTrial(
        limits=setting, runs={"low": low or run(25), "target": target, "saturating": saturating}
    )


@pytest.mark.parametrize(
    ("trials", "knee"),
    [
        pytest.param(
            [(8, run(100), run(120, 0)), (16, run(150), run(170, 0)), (32, run(200, 0.9), run(300, 0))],
            16,
            id="more throughput outside the SLO does not count",
        ),
        pytest.param(
            [(8, run(100), run(120, 0)), (16, run(99), run(200, 0)), (32, run(101), run(260, 0, tpot=0.09))],
            16,
            id="at a fixed rate, the most capacity that keeps the streams' pace",
        ),
        pytest.param(
            [(4, run(99), run(120, 0)), (8, run(100), run(120, 0)), (16, run(103), run(123, 0))],
            8,
            id="noise is no reason to change",
        ),
        pytest.param(
            [(8, run(60, 0.5), run(60, 0)), (16, run(100), run(120, 0)), (32, run(102), run(121, 0))],
            16,
            id="the smallest on a plateau",
        ),
        pytest.param([(8, run(60, 0.5), run(60, 0))], None, id="the low load alone is not enough"),
    ],
)
def test_the_knee(trials, knee):
    found = find_knee([trial(limits(count), *runs) for count, *runs in trials], limits(8))
    assert (found and found.limits.max_num_seqs) == knee


async def swept(outcome):
    async def measure(setting):
        return outcome(setting)

    tuning = Tuning(service="team/chat", slo=SLO, current=limits(8))
    await sweep(tuning, *values_around(tuning.current), measure)
    conclude(tuning)
    return tuning


async def test_one_limit_moves_at_a_time_and_a_setting_that_fails_does_not_end_the_sweep():
    def outcome(setting):
        if setting.max_num_seqs == 32:
            return TuningTrial(limits=setting, error="<script>no memory</script>")
        rate = 10 * setting.max_num_seqs + min(setting.max_num_batched_tokens, 512) / 8
        return trial(setting, run(rate), run(rate, 0))

    tuning = await swept(outcome)

    tried = [tuple(one.limits.to_json().values()) for one in tuning.trials]
    assert tried == [(8, 256), (4, 256), (16, 256), (32, 256), (16, 128), (16, 512), (16, 1024)]
    assert tuning.patch == {"spec": {"engine": {"maxNumSeqs": 16, "maxNumBatchedTokens": 512}}}
    page = html_report(tuning)
    plots = [ElementTree.fromstring(svg) for svg in re.findall(r"<svg viewBox.*?</svg>", page)]
    assert [len(plot.findall(".//title")) for plot in plots] == [9, 9, 12, 12]
    assert "&lt;script&gt;no memory" in page
    assert not re.search(r"<script|src=|href=|url\(", page)


@pytest.mark.parametrize(("low", "advice"), [(run(25), "more replicas"), (run(25, 0), "faster hardware")])
async def test_when_nothing_meets_the_slo_it_says_so_and_gives_no_patch(low, advice):
    tuning = await swept(lambda setting: trial(setting, run(100, 0.5), run(100, 0), low))
    assert (tuning.knee, tuning.patch) == (None, None)
    assert re.match(f"No setting meets the SLO.*{advice}", tuning.verdict)
    assert "No setting meets the SLO" in html_report(tuning)


async def test_a_copy_that_fails_at_the_current_settings_ends_the_sweep():
    with pytest.raises(MeasureError, match="own settings: no free GPU"):
        await swept(lambda setting: TuningTrial(limits=setting, error="no free GPU"))


def test_the_target_is_one_replicas_share_of_the_peak():
    def peak(**traffic):
        demand = read_demand(Spec.model_validate({"model": "a/b", "traffic": traffic}))
        return peak_of_one_replica(demand, planned(replicas=3, concurrency=31))

    assert (peak(qps=2, peakFactor=3), peak(concurrency=31)) == ((None, 2), (11, None))
    assert [load.rate for load in loads_around(Workload(rate=2), 4).values()] == [0.5, 2, 8]
    assert [load.concurrency for load in loads_around(Workload(concurrency=2), 3).values()] == [1, 2, 6]
