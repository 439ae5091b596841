import pytest

from e2e.cluster.host import wait_for
from tests.controller.harness import ON_CPU, condition, minutes_ago, revision_of

EDITED = ON_CPU | {"engine": {"maxModelLen": 512}}
LOG = "GET https://me:pass@hub.test/a?X-Signature=abc with hf_Abc123 as Bearer xyz\nthe weights are damaged\n"


def unready_since(minutes):
    return {"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": minutes_ago(minutes)}]}


def crashed(**ended):
    return {
        "restartCount": 3,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"exitCode": 1, "message": LOG} | ended},
    }


@pytest.mark.parametrize(
    ("minutes", "container", "words"),
    [
        (1, crashed(), "the weights are damaged"),
        (11, {"state": {"waiting": {"reason": "ImagePullBackOff", "message": "no such tag"}}}, "no such tag"),
        (31, {"state": {"waiting": {"reason": "ContainerCreating"}}}, "ReadWriteOnce"),
        (60, {"state": {"running": {}}}, "is not ready after"),
    ],
    ids=["crashes", "cannot pull", "cannot mount", "never ready"],
)
def test_a_bad_revision_is_undone_with_no_second_edit(namespace, minutes, container, words):
    old = revision_of(namespace.serve())
    namespace.apply(EDITED)

    namespace.set_container(namespace.new_pod(), unready_since(minutes), **container)

    status = namespace.state("RolledBack")
    message = condition(status, "Stalled")["message"]
    assert words in message
    assert not any(secret in message for secret in ("pass@", "Signature", "hf_Abc", "xyz"))
    assert (condition(status, "Ready")["status"], status["plan"]["maxModelLen"] != 512) == ("True", True)
    namespace.until_replicas({old: 1})


def test_a_bad_edit_made_at_zero_replicas_is_undone_when_the_service_starts(namespace):
    old = revision_of(namespace.serve())
    namespace.apply(EDITED | {"replicas": 0})
    wait_for("the old revision to retire", lambda: old not in namespace.replicas())
    namespace.apply(EDITED | {"replicas": 1})
    namespace.set_container(namespace.new_pod(), {}, **crashed())
    namespace.state("RolledBack")
    namespace.until_replicas({old: 1})

    namespace.apply(ON_CPU)
    namespace.state("Starting")


def test_the_log_of_an_engine_that_took_requests_stays_out_of_status(namespace):
    pod = namespace.serve()
    namespace.set_container(pod, unready_since(0), **crashed(startedAt=minutes_ago(5), message="a prompt"))
    message = condition(namespace.state("EngineCrashed"), "Stalled")["message"]
    assert "a prompt" not in message + namespace.kubectl("get", "events").stdout
    assert "kubectl logs" in message


def test_a_revision_that_crashes_on_probation_is_undone(namespace):
    old = revision_of(namespace.serve())
    namespace.apply(EDITED)
    pod = namespace.start_pod()
    wait_for("the old revision to retire", lambda: old not in namespace.replicas())

    namespace.set_container(pod, unready_since(0), **crashed())

    assert "restarted 3 times" in condition(namespace.state("RolledBack"), "Stalled")["message"]
    wait_for("the old revision to return", lambda: namespace.replicas() == {old: 1})
