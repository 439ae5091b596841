"""The real command against a real API server. e2e/test_tuning.py runs a whole sweep on real pods."""

import signal
import subprocess
from contextlib import contextmanager

import pytest

from e2e.cluster.host import wait_for
from tests.measure.fake_endpoint import MODELFLEET, modelfleet


@contextmanager
def tuning(live, tmp_path):
    """The process, once it has made its copy, and that copy."""
    before = live.get("mfs", "chat")
    command = [MODELFLEET, "tune", "chat", "-n", live.name]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Made the scratch copy" in process.stderr.readline()
            (copy,) = live.items("mfs", "--selector=modelfleet.dev/scratch-of=chat")
            yield process, copy
        finally:
            process.kill()
    assert live.items("mfs,jobs") == [before]


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, *(pytest.param(s, marks=pytest.mark.slow) for s in (signal.SIGTERM, signal.SIGHUP))],
)
def test_a_signal_removes_the_copy_even_if_it_is_sent_twice(live, tmp_path, number):
    before = signal.signal(number, signal.SIG_DFL)  # Under nohup the command would inherit SIG_IGN.
    try:
        with tuning(live, tmp_path) as (process, _):
            process.send_signal(number)
            process.send_signal(number)
            assert "Removed the scratch copy" in process.communicate(timeout=90)[1]
            assert process.returncode != 0
    finally:
        signal.signal(number, before)


def test_the_copy_is_what_runs_now_can_harm_nothing_and_goes_when_it_fails(live, tmp_path):
    live.kubectl("create", "service", "clusterip", "chat", "--tcp=80")  # It selects app=chat.
    with tuning(live, tmp_path) as (process, copy):
        stalled = {"type": "Stalled", "status": "True", "reason": "NoCapacity", "message": "No L4 is free."}
        stalled["lastTransitionTime"] = "2026-01-01T00:00:00Z"
        status = {"status": {"observedGeneration": 1, "conditions": [stalled]}}
        live.patch(f"mfs/{copy['metadata']['name']}", status, "--subresource=status")

        assert "No L4 is free." in process.communicate(timeout=90)[1]
        assert process.returncode == 1

    assert copy["spec"] == {
        "model": "org/m",
        "revision": "a" * 40,
        "runtime": "bundled",
        "replicas": 1,
        "slo": {"ttft": "1s"},
        "hardware": {"gpus": ["L4"], "gpusPerReplica": 1},
        "engine": {"image": "engine:1", "maxModelLen": 2048, "maxNumSeqs": 8, "maxNumBatchedTokens": 256},
        "pod": {"labels": {"team": "a"}},
    }
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow  # The garbage collector takes up to 30 s to learn of a new CRD.
def test_after_a_kill_kubernetes_removes_the_copy(live, tmp_path):
    with tuning(live, tmp_path) as (process, copy):
        process.kill()
        live.patch(f"job/{copy['metadata']['name']}", {"spec": {"ttlSecondsAfterFinished": 1}})
        wait_for("the copy to go", lambda: len(live.items("mfs,jobs,pods")) == 1, 120, 0.5)


async def test_a_service_with_no_slo_is_refused_before_any_copy_is_made(live, tmp_path):
    live.patch("mfs/chat", {"spec": {"slo": None}})
    code, _, err = await modelfleet("tune", f"{live.name}/chat", cwd=tmp_path)
    assert (code, "Give --slo-ttft" in err, len(live.items("mfs,jobs"))) == (1, True, 1)
