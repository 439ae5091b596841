"""What status says of a pod that is downloading, or that waits for its claim."""

from datetime import UTC, datetime, timedelta

import pytest

from modelfleet.decide.pod_problems import pod_problem
from modelfleet.decide.snapshot import Workloads
from tests.runtimes.rendering import Rendered

NOW = datetime(2030, 1, 1, tzinfo=UTC)
RUNNING, PENDING = {"state": {"running": {}}}, {"state": {"waiting": {"reason": "PodInitializing"}}}
DONE = {"state": {"terminated": {"exitCode": 0}}, "ready": True}
CACHED = {"modelCache": {"claimName": "models"}}


def ago(minutes):
    return (NOW - timedelta(minutes=minutes)).strftime("%Y-%m-%dT%H:%M:%SZ")


def pod(minutes, download, engine=PENDING, *, node="a", mounted=True, loading_minutes=None, **fields):
    conditions = [
        {"type": "Ready", "status": "False", "lastTransitionTime": ago(minutes)},
        {"type": "PodReadyToStartContainers", "status": str(mounted)},
    ]
    if loading_minutes is not None:
        conditions.append(
            {"type": "Initialized", "status": "True", "lastTransitionTime": ago(loading_minutes)}
        )
    return {
        "metadata": {"name": f"on-{node}", "creationTimestamp": ago(minutes)},
        "spec": Rendered("vllm", **fields).pod | {"nodeName": node},
        "status": {
            "conditions": conditions,
            "initContainerStatuses": [{"name": "download", **download}],
            "containerStatuses": [{"name": "engine", **engine}],
        },
    }


def trouble(pod, *others):
    return pod_problem(Workloads({}, [pod, *others], NOW), pod)


@pytest.mark.parametrize(("minutes", "is_stalled"), [(1, False), (30, False), (600, True)])
def test_a_download_shows_and_is_never_given_up_for_being_slow(minutes, is_stalled):
    found = trouble(pod(minutes, RUNNING))
    assert (found.reason, found.is_stalled, found.is_fatal) == ("Downloading", is_stalled, False)
    assert "kubectl logs on-a -c download" in found.message


@pytest.mark.parametrize("engine", [PENDING, RUNNING])
def test_a_long_download_takes_none_of_the_engines_time(engine):
    assert trouble(pod(600, DONE, engine, loading_minutes=5)) is None
    assert trouble(pod(600, DONE, engine, loading_minutes=300)).is_fatal


@pytest.mark.parametrize(("minutes", "is_fatal"), [(2, False), (11, True)])
def test_a_failed_download_says_why(minutes, is_fatal):
    ended = {"exitCode": 1, "message": "team/model is gated. hf_secret", "startedAt": ago(1)}
    found = trouble(pod(minutes, {"state": {"terminated": ended}, "restartCount": 4}))
    assert (found.reason, found.is_fatal) == ("DownloadFailed", is_fatal)
    assert found.message.endswith("is gated. <hidden>")


def test_a_read_write_once_cache_on_a_second_node_is_named_as_the_cause():
    first = pod(20, DONE, RUNNING, **CACHED)
    found = trouble(pod(2, PENDING, node="b", mounted=False, **CACHED), first)
    assert (found.reason, found.is_fatal) == ("ClaimInUse", False)
    assert all(words in found.message for words in ("claim models", "ReadWriteOnce", "pod.nodeSelector"))
    assert trouble(pod(1, PENDING, node="b", mounted=False, **CACHED), first) is None
    assert trouble(pod(2, PENDING, node="a", mounted=False, **CACHED), first) is None
    assert trouble(pod(2, PENDING, node="b", mounted=True, **CACHED), first) is None
