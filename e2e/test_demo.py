"""The demo, on a cluster of its own. The rest of the suite covers the parts that it is made of."""

import json
import os
import signal
import socket
from pathlib import Path

import pytest

from e2e.cluster import launcher
from e2e.cluster.__main__ import down
from e2e.cluster.availability import fail_or_skip_if_unavailable
from e2e.cluster.binaries import BinaryCluster
from e2e.cluster.demo import demo
from e2e.cluster.host import run, wait_for
from e2e.cluster.loopback import answers, post_json

pytestmark = pytest.mark.slow


@pytest.fixture
def demo_cluster(tmp_path, monkeypatch):
    # Too long for a Unix socket's path, and with a space.
    monkeypatch.setattr(launcher, "STATE", tmp_path / ("a deep checkout" * 8) / ".cluster")
    with fail_or_skip_if_unavailable():
        cluster = launcher.choose(launcher.STATE / "demo")
    yield cluster
    down()


def in_demo_shell(command):
    return run(["sh", "-c", f'. "$0" && {command}', launcher.STATE / "env"]).stdout.strip()


def test_the_demo_answers_and_reruns_on_the_same_cluster_until_it_is_stopped(demo_cluster, capsys):
    demo([])
    assert "Paris" in capsys.readouterr().out
    models_url = in_demo_shell("echo $OPENAI_BASE_URL/models")
    pods = "kubectl get pods --selector=app.kubernetes.io/component=engine --output=name"
    first_pod = in_demo_shell(pods)

    demo([])
    assert in_demo_shell(pods) == first_pod
    assert json.loads(in_demo_shell("helm list --all-namespaces -o json"))[0]["name"] == "modelfleet"

    in_demo_shell(f"kubectl delete {first_pod}")
    assert post_json(models_url.replace("/models", "/completions"), {"model": "smollm", "prompt": "Hi"})

    down()
    assert not answers(models_url)
    assert not launcher.STATE.exists()


def host_settings():
    names = (
        "vm/overcommit_memory",
        "kernel/panic",
        "kernel/panic_on_oops",
        "kernel/hostname",
        "net/ipv4/ip_forward",
    )
    files = [*(Path("/proc/sys", name) for name in names), Path("/proc/self/mounts")]
    return [file.read_text() for file in files], socket.if_nameindex()


def test_a_killed_cluster_starts_again_and_leaves_the_host_as_it_was(demo_cluster):
    if not isinstance(demo_cluster, BinaryCluster):
        pytest.skip("With kind, Docker owns the node's processes and settings")
    before = host_settings()
    launcher.bring_up(demo_cluster, outlives_caller=True)
    groups = [Path(line) for line in (demo_cluster.directory / "cgroups").read_text().splitlines()]
    assert host_settings() == before

    os.kill(int((demo_cluster.directory / "pid").read_text()), signal.SIGKILL)
    wait_for("the cluster to die", lambda: not demo_cluster.is_running())
    launcher.bring_up(demo_cluster, outlives_caller=True)
    assert demo_cluster.is_running()
    assert all(group.exists() for group in groups)

    down()
    # A control group can't be removed while it holds a process.
    assert not any(group.exists() for group in groups)
    assert host_settings() == before
