import time
from contextlib import nullcontext

import pytest

from tests.controller.harness import COMMIT, ON_CPU, condition, report_of, revision_of
from tests.controller.kubelet import eager_kubelet
from tests.models import SMOLLM

EDITED = ON_CPU | {"engine": {"maxModelLen": 512}}


def test_an_edit_surges_then_retires_the_old_revision_without_reading_the_model_again(namespace):
    old = revision_of(namespace.serve())
    namespace.apply(EDITED)
    status = namespace.state("RollingOut")
    assert (condition(status, "Ready")["status"], status["modelRevision"]) == ("True", COMMIT)
    assert list(namespace.replicas().values()) == [1, 1]
    assert namespace.items("jobs") == []

    new = revision_of(namespace.start_pod())
    assert namespace.state("Ready")["plan"]["maxModelLen"] == 512
    namespace.until_replicas({new: 1})
    stored = {item["metadata"]["name"]: item["revision"] for item in namespace.items("controllerrevisions")}
    assert stored == {old: 1, new: 2}


def test_replicas_autoscaling_and_traffic_restart_nothing(namespace):
    name = revision_of(namespace.serve(ON_CPU | {"traffic": {"concurrency": 4}}))
    namespace.apply(ON_CPU | {"traffic": {"concurrency": 40}, "autoscaling": {"minReplicas": 2}})
    status = namespace.status_when(lambda status: status["plan"]["concurrency"] == 40)
    assert status["plan"]["replicas"] > 1
    assert namespace.replicas() == {name: 2}

    namespace.kubectl("scale", "mfs/chat", "--replicas=0")
    assert condition(namespace.state("ScaledToZero"), "Ready")["status"] == "True"
    assert namespace.replicas() == {name: 0}


def test_a_new_model_revision_is_read_and_rolled_out(namespace):
    namespace.serve()
    namespace.apply(ON_CPU | {"revision": "v2"})
    job = namespace.finish_inspection(report_of(SMOLLM, "b" * 40))
    assert "--revision=v2" in job["spec"]["containers"][0]["args"]
    assert namespace.state("RollingOut")["modelRevision"] == "b" * 40


def test_reverting_an_edit_returns_to_the_pods_that_still_serve(namespace):
    old = revision_of(namespace.serve())
    namespace.apply(EDITED)
    namespace.state("RollingOut")
    namespace.apply(ON_CPU)
    namespace.state("Ready")
    namespace.until_replicas({old: 1})


def test_a_spec_that_cannot_be_planned_leaves_the_old_revision_serving_and_scaling(namespace):
    old = revision_of(namespace.serve())
    namespace.apply(ON_CPU | {"replicas": 2, "engine": {"extraArgs": ["--max_model_len=9"]}})
    status = namespace.state("InvalidSpec")
    assert "engine.maxModelLen" in condition(status, "Stalled")["message"]
    assert condition(status, "Ready")["status"] == "True"
    assert namespace.replicas() == {old: 2}


def test_after_a_typo_in_the_model_status_names_the_one_that_answers(namespace):
    name = revision_of(namespace.serve())
    namespace.apply(ON_CPU | {"model": "test/smolllm"})
    status = namespace.state("Inspecting")
    assert [(r["name"], r["model"], r["readyReplicas"]) for r in status["revisions"]] == [
        (name, "test/smollm", 1)
    ]
    assert "still test/smollm." in condition(status, "Ready")["message"]
    assert " test/smollm " in namespace.kubectl("get", "mfs").stdout


@pytest.mark.parametrize("new_pods_start", [False, True])
def test_quick_edits_never_surge_past_a_quarter(namespace, new_pods_start):
    spec = ON_CPU | {"replicas": 4}
    with eager_kubelet(namespace):
        namespace.apply(spec)
        namespace.status_when(lambda status: status["readyReplicas"] == 4)
    counts = []
    with eager_kubelet(namespace) if new_pods_start else nullcontext():
        for tokens in range(500, 515):
            namespace.apply(spec | {"engine": {"maxModelLen": tokens}})
            counts.append(len(namespace.items("pods", "-l", "modelfleet.dev/revision")))
            time.sleep(0.1)
        namespace.status_when(lambda status: status["replicas"] == 5 or status["state"] == "Ready")
    assert max(counts) <= 5
