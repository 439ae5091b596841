import pytest

from modelfleet.api import kinds
from modelfleet.api.settings import Settings
from tests.decide.paper_cluster import READY, PaperCluster

EDIT = {"engine": {"maxModelLen": 2048}}
GATE = {"qualityGate": {"configMapRef": {"name": "evals"}}}
SURGE_ONLY = {"rollout": {"strategy": "SurgeOnly"}}
PATCHED = {"engineUpdates": "rolling", "runtimes": {"vllm": {"image": "vllm:patched"}}}


@pytest.mark.parametrize(("gpus", "old", "new"), [(4, 1, 2), (8, 1, 2), (8, 2, 1), (8, 4, 2), (4, 1, 4)])
def test_a_full_node_changes_its_replicas_size_giving_up_little_at_a_time(gpus, old, new):
    cluster = PaperCluster({"L40S": gpus}, replicas=gpus // old, hardware={"gpusPerReplica": old})
    fewest = cluster.run(40, replicas=gpus // new, hardware={"gpusPerReplica": new})
    assert cluster.ready() == {2: gpus // new}
    assert fewest >= gpus - max(old, new)


def test_a_rollout_ends_though_the_replicas_outgrow_the_node():
    cluster = PaperCluster({"L40S": 4}, replicas=4, hardware={"gpusPerReplica": 1})
    cluster.run(40, hardware={"gpusPerReplica": 2})
    assert cluster.ready() == {2: 2}


def test_a_surge_ends_though_another_tenant_takes_its_spare_gpu():
    cluster = PaperCluster({"L40S": 5}, replicas=4)
    cluster.run(2, **EDIT)
    cluster.taken["L40S"] = 1
    assert cluster.run(40) == 3
    assert cluster.ready() == {2: 4}


def test_a_revision_whose_pods_keep_being_evicted_is_undone():
    cluster = PaperCluster({"L40S": 1}, replicas=1)
    evicted = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on ephemeral-storage."}
    cluster.start = lambda pod: evicted if "--max-model-len=2048" in str(pod["spec"]) else READY
    cluster.run(20, **EDIT)
    assert (cluster.status["state"], cluster.ready()) == ("RolledBack", {1: 1})
    assert "low on ephemeral-storage" in str(cluster.status["conditions"])


def test_an_edit_that_is_refused_at_zero_replicas_leaves_the_old_revision_to_wake():
    cluster = PaperCluster({"L40S": 1}, replicas=1)
    cluster.run(2, replicas=0)
    cluster.refuses = lambda body: body["kind"] == "Deployment" and "bogus" in str(body)
    cluster.run(3, pod={"volumes": [{"name": "a", "bogus": {}}]})
    cluster.run(5, replicas=1)
    assert cluster.ready() == {1: 1}


def test_the_old_revision_keeps_scaling_beside_a_trial_that_took_a_replicas_place():
    cluster = PaperCluster({"L40S": 2}, replicas=2, **GATE)
    cluster.run(8, **EDIT)
    assert cluster.ready() == {1: 1, 2: 1}
    cluster.gpus["L40S"] = 16
    cluster.run(5, replicas=8)
    assert cluster.ready() == {1: 8, 2: 1}


def test_a_long_drain_does_not_undo_the_revision_that_waits_for_its_gpu():
    cluster = PaperCluster({"L40S": 1}, replicas=1)
    cluster.pods[0]["drain_minutes"] = 11
    cluster.run(20, **EDIT)
    assert cluster.ready() == {2: 1}


def test_a_pod_that_never_leaves_a_lost_node_holds_up_no_rollout():
    cluster = PaperCluster({"L40S": 1}, replicas=1)
    cluster.pods[0]["spec"]["nodeName"] = "lost"
    cluster.pods[0]["metadata"]["deletionTimestamp"] = cluster.stamp()
    cluster.run(5)
    cluster.run(20, **EDIT)
    assert cluster.ready() == {2: 1}


def test_a_rollout_that_waits_for_room_takes_it_on_any_allowed_card():
    cluster = PaperCluster(
        {"L40S": 1, "H100": 1}, replicas=1, hardware={"gpus": ["L40S", "H100"]}, **SURGE_ONLY
    )
    cluster.taken["H100"] = 1
    assert cluster.run(15, **EDIT) == 1
    assert cluster.status["plan"]["gpu"] == "H100"
    cluster.gpus["L40S"] = 2
    assert cluster.run(15) == 1
    assert (cluster.status["state"], cluster.status["plan"]["gpu"]) == ("Ready", "L40S")


def test_an_engine_update_keeps_the_runtime_when_the_charts_default_has_changed():
    cluster = PaperCluster({"L40S": 2}, replicas=1, runtime=None)
    values = {"engineUpdates": "rolling", "defaultRuntime": "vllm", "image": {"tag": "patched"}}
    cluster.settings = Settings.model_validate(values)
    cluster.run(10)
    assert cluster.status["image"].endswith("modelfleet-engine-cuda:patched")
    assert (len(cluster.objects[kinds.REVISIONS]), cluster.update) == (2, None)


@pytest.mark.parametrize("spec", [GATE, GATE | {"replicas": 0}, SURGE_ONLY])
def test_an_engine_update_that_cannot_start_gives_up_its_turn(spec):
    cluster = PaperCluster({"L40S": 1}, replicas=1)
    cluster.run(2, **spec)
    cluster.settings = Settings.model_validate(PATCHED)
    cluster.run(15)
    assert (len(cluster.objects[kinds.REVISIONS]), cluster.update) == (2, None)
