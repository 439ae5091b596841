import pytest

from modelfleet.api import kinds
from modelfleet.decide.load_watch import Readings
from modelfleet.scaling.load import GatewayLoad, RequestCounts, Sample
from tests.decide.paper_cluster import READY, PaperCluster

NO_DRIVER = "nvidia-container-cli: initialization error: nvml error: driver not loaded: unknown"


def edit(tokens):
    return {"engine": {"maxModelLen": tokens}}


def runs(pod, tokens):
    return f"--max-model-len={tokens}" in str(pod["spec"])


def restarted(restarts, **ended):
    engine = {
        "name": "engine",
        "restartCount": restarts,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"exitCode": 1, "reason": "Error"} | ended},
    }
    return {"containerStatuses": [engine]}


def fail(cluster, tokens, status, count=None):
    """Give a revision's pods this status for good. Its later pods get it too, unless a count is given."""
    chosen, start = [pod for pod in cluster.pods if runs(pod, tokens)][:count], cluster.start

    def is_broken(pod):
        return any(pod is other for other in chosen) if count else runs(pod, tokens)

    cluster.start = lambda pod: status if is_broken(pod) else start(pod)
    for pod in chosen:
        pod["status"] = status


def rolled_out(replicas=2, gpus=8, **spec):
    cluster = PaperCluster({"L40S": gpus}, replicas=replicas, **spec)
    cluster.run(1, **edit(2048))
    while cluster.ready() != {2: replicas}:
        cluster.run(1)
    return cluster


def count_requests(cluster, attempts, failures):
    name = cluster.status["revisions"][0]["name"]
    gateway = GatewayLoad(revisions={name: RequestCounts(attempts, failures)})
    watch = cluster.watch
    sample = Sample(0, {endpoint.pod: None for endpoint in watch.endpoints}, gateway)
    cluster.readings = watch.take_in(Readings(), sample)
    return watch.needs_reconcile(Readings(), cluster.readings)


@pytest.mark.parametrize("gpus", [2, 8])
def test_a_revision_that_crashes_after_it_was_ready_is_undone_and_is_never_the_way_back(gpus):
    cluster = rolled_out(gpus=gpus)
    assert "on probation since" in cluster.condition("Ready")["message"]
    fail(cluster, 2048, restarted(3))
    cluster.run(6)
    assert (cluster.status["state"], cluster.ready()) == ("RolledBack", {1: 2})
    assert "failed its probation" in cluster.condition("Stalled")["message"]

    fail(cluster, 1024, restarted(3))
    cluster.run(10, **edit(1024))
    assert (cluster.status["state"], cluster.ready()) == ("RolledBack", {1: 2})


@pytest.mark.parametrize(
    ("status", "pods", "is_undone"),
    [
        (restarted(2), 1, False),
        (restarted(3), 1, True),
        (restarted(1), 3, True),
        (restarted(1, exitCode=137, reason="OOMKilled"), 3, True),
        (restarted(3, exitCode=137), 1, True),
        (restarted(1, exitCode=137), 3, False),
        (restarted(3, exitCode=255, reason="Unknown"), 3, False),
        (restarted(5, exitCode=128, reason="StartError", message=NO_DRIVER), 3, False),
    ],
    ids=["two", "three", "one each", "memory", "probe kills", "shutdown", "reboots", "late driver"],
)
def test_only_the_revisions_own_restarts_count(status, pods, is_undone):
    cluster = rolled_out(replicas=3)
    fail(cluster, 2048, status, pods)
    cluster.run(3)
    assert (cluster.status["state"] == "RolledBack") == is_undone


@pytest.mark.parametrize(
    "status",
    [
        {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no healthy devices present"},
        {"phase": "Failed", "reason": "Evicted", "message": "The node had condition: [DiskPressure]."},
        restarted(5, exitCode=128, reason="StartError", message=NO_DRIVER),
        restarted(3, exitCode=255, reason="Unknown"),
    ],
    ids=["late device plugin", "pressure", "late driver", "reboots"],
)
def test_a_rollout_waits_out_a_nodes_fault(status):
    cluster = PaperCluster({"L40S": 2}, replicas=1)
    fail(cluster, 2048, status)
    cluster.run(9, **edit(2048))
    assert cluster.status["state"] == "RollingOut"
    assert "node" in cluster.condition("Reconciling")["message"]
    cluster.start = lambda pod: READY
    cluster.run(5)
    assert cluster.ready() == {2: 1}


@pytest.mark.parametrize(
    ("attempts", "failures", "is_undone"), [(19, 19, False), (20, 4, False), (20, 5, True), (1000, 201, True)]
)
def test_more_than_a_fifth_of_twenty_requests_undo_it_and_no_capacity_is_lost(attempts, failures, is_undone):
    cluster = rolled_out()
    assert count_requests(cluster, attempts, failures) == is_undone
    assert cluster.run(8) == 2
    assert cluster.ready() == {1 if is_undone else 2: 2}


def test_an_undo_makes_room_on_a_full_node_whatever_the_strategy():
    cluster = rolled_out(gpus=3, rollout={"strategy": "SurgeOnly"})
    cluster.taken["L40S"] = 1
    count_requests(cluster, 20, 20)
    assert cluster.run(15) == 1
    assert cluster.ready() == {1: 2}


def test_after_ten_minutes_a_revision_stays_and_its_failures_are_reported():
    cluster = rolled_out(replicas=4)
    cluster.run(10)
    assert "probation" not in cluster.condition("Ready")["message"]

    fail(cluster, 2048, restarted(9), 2)
    cluster.run(2)
    assert (cluster.status["state"], cluster.condition("Degraded")["status"]) == ("Ready", "False")
    fail(cluster, 2048, restarted(9), 3)
    cluster.run(2)
    assert (cluster.status["state"], cluster.ready()) == ("EngineCrashed", {2: 1})
    assert cluster.condition("Ready")["status"] == "True"
    assert cluster.condition("Degraded")["message"].startswith("3 of 4 replicas are failing.")
    assert ("Warning", "MostReplicasFailing") in [(event.type, event.reason) for event in cluster.events]


def test_probation_outlasts_its_ten_minutes_while_no_replica_is_ready():
    cluster = rolled_out(replicas=1)
    fail(cluster, 2048, restarted(2))
    cluster.run(12)
    fail(cluster, 2048, restarted(3))
    cluster.run(4)
    assert cluster.ready() == {1: 1}


def test_a_proven_revision_is_kept_through_many_quick_ones():
    cluster = PaperCluster({"L40S": 2}, replicas=1)
    edits = range(1000, 1006)
    for tokens in edits:
        cluster.run(4, **edit(tokens))
    assert len(cluster.objects[kinds.REVISIONS]) < 7
    for _ in edits:
        serving = next((t for t in edits if any(runs(pod, t) for pod in cluster.pods)), None)
        if serving:
            fail(cluster, serving, restarted(3), 1)
            cluster.run(4)
    assert cluster.ready() == {1: 1}


def test_a_model_that_reloads_too_slowly_to_crash_three_times_stays_on_probation():
    cluster = rolled_out(replicas=1)
    fail(cluster, 2048, restarted(2))
    cluster.run(12)
    (pod,) = cluster.pods
    cluster.start = lambda pod: READY
    ready = [{"type": "Ready", "status": "True", "lastTransitionTime": cluster.stamp()}]
    pod["status"] = restarted(2) | {"conditions": ready}
    cluster.objects[kinds.DEPLOYMENTS][pod["metadata"]["labels"]["modelfleet.dev/revision"]]["status"] |= {
        "readyReplicas": 1
    }
    cluster.run(1)
    fail(cluster, 2048, restarted(3))
    cluster.run(4)
    assert cluster.ready() == {1: 1}


@pytest.mark.parametrize(("later_restarts", "is_undone"), [(7, False), (9, True)])
def test_a_crash_does_not_take_the_blame_for_the_nodes_earlier_restarts(later_restarts, is_undone):
    cluster = rolled_out(replicas=1)
    fail(cluster, 2048, restarted(5, exitCode=128, reason="StartError", message=NO_DRIVER))
    cluster.run(1)
    fail(cluster, 2048, restarted(later_restarts))
    cluster.run(2)
    assert (cluster.status["state"] == "RolledBack") == is_undone


def test_an_edit_during_an_undo_leaves_the_undone_pods_serving_until_they_are_replaced():
    cluster = rolled_out(replicas=4, gpus=16)
    count_requests(cluster, 20, 5)
    cluster.start = lambda pod: {}
    cluster.run(2)
    assert "serve until" in cluster.condition("Stalled")["message"]
    assert cluster.run(4, **edit(1024)) == 4
    cluster.start = lambda pod: READY
    assert cluster.run(15) == 4
    assert cluster.ready() == {3: 4}


def test_an_undo_halfway_through_a_rollout_on_a_full_node_does_not_wait_for_room():
    cluster = PaperCluster({"L40S": 4}, replicas=4)
    while cluster.run(1, **edit(2048)) and cluster.ready().get(2) != 2:
        pass
    count_requests(cluster, 20, 20)
    cluster.run(8)
    assert cluster.ready() == {1: 4}


def test_an_undone_revision_keeps_its_pods_while_the_way_back_has_no_room():
    cluster = PaperCluster({"L4": 2, "H100": 2}, replicas=2, hardware={"gpus": ["L4"]})
    cluster.run(7, hardware={"gpus": ["H100"]})
    cluster.taken["L4"] = 2
    count_requests(cluster, 20, 5)
    cluster.run(2)
    for pod in [pod for pod in cluster.pods if pod["status"] is READY]:
        cluster.start, pod["status"] = lambda pod: {}, {}
        cluster.run(2)
        cluster.start = lambda pod: READY
        cluster.run(1)
    assert cluster.ready() == {1: 0, 2: 2}
    assert "No node takes" in cluster.condition("Stalled")["message"]
