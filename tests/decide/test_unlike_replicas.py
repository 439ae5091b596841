from dataclasses import replace

import pytest

from modelfleet.decide import review
from modelfleet.decide.load_watch import Readings
from modelfleet.rollout.gate import Verdict
from modelfleet.scaling.load import PodLoad, RequestCounts, Sample
from tests.decide.paper_cluster import PaperCluster

BOUNDS = {"minReplicas": 1, "maxReplicas": 16}


def on(card):
    return {"hardware": {"gpus": [card], "gpusPerReplica": 1}}


def scaled_to(replicas, card):
    cluster = PaperCluster({"L4": 32, "H100": 8}, replicas=replicas, **on(card))
    cluster.run(1, replicas=None, autoscaling=BOUNDS)
    return cluster


def under_load(cluster, load, rounds=3):
    for _ in range(rounds):
        watch, rounds_so_far = cluster.watch, cluster.readings.history.rounds
        at_seconds = rounds_so_far[-1].at_seconds + 2 if rounds_so_far else 0
        sample = Sample(at_seconds, {e.pod: load for e in watch.endpoints}, old_pods=watch.old_pods())
        cluster.readings = watch.take_in(cluster.readings, sample)
        cluster.run(1)
    return cluster.status["scaling"]["desiredReplicas"]


def test_eight_small_cards_become_one_large_one_and_serve_until_it_is_ready():
    cluster = scaled_to(8, "L4")
    cluster.taken["H100"] = 8
    cluster.run(1, **on("H100"))
    assert (cluster.status["scaling"]["reason"], cluster.wanted()) == ("Resized", {1: 8, 2: 1})
    # Their caches are well used and a few requests wait on each, which is still one H100's work.
    assert under_load(cluster, PodLoad(waiting=1, running=12, kv_utilization=0.6)) == 1
    assert cluster.wanted() == {1: 8, 2: 1}

    cluster.taken["H100"] = 0
    cluster.run(4)
    assert cluster.ready() == {2: 1}


@pytest.mark.parametrize(("kv_utilization", "fewest", "most"), [(0.01, 2, 2), (0.3, 8, 16)])
def test_large_cards_become_as_many_small_ones_as_the_load_needs(kv_utilization, fewest, most):
    cluster = scaled_to(2, "H100")
    load = PodLoad(waiting=0, running=100 * kv_utilization, kv_utilization=kv_utilization)
    under_load(cluster, load)
    cluster.taken["L4"] = 32
    cluster.run(1, **on("L4"))
    assert fewest <= under_load(cluster, load) <= most
    assert cluster.wanted()[1] == 2


def test_with_the_load_unknown_the_capacity_is_kept():
    cluster = scaled_to(1, "H100")
    under_load(cluster, None, rounds=6)
    cluster.run(1, **on("L4"))
    assert cluster.status["scaling"]["desiredReplicas"] >= 8
    assert cluster.wanted()[1] == 1


@pytest.mark.parametrize("then", [{}, on("L4"), on("L4") | {"engine": {"maxModelLen": 2048}}])
def test_a_move_that_is_undone_or_superseded_keeps_the_old_count(then):
    cluster = scaled_to(8, "L4")
    cluster.taken["H100"] = 8
    cluster.run(2, **on("H100"))
    assert cluster.run(25, **then) == 8
    assert cluster.status["scaling"]["desiredReplicas"] == 8


def test_more_places_on_the_same_card_are_not_taken_for_more_speed():
    cluster = PaperCluster({"H100": 8}, replicas=4, engine={"maxNumSeqs": 16})
    cluster.run(1, replicas=None, autoscaling=BOUNDS)
    cluster.run(15, engine={"maxNumSeqs": 256})
    assert cluster.ready() == {2: 4}


def test_status_gives_each_revision_its_own_limits_and_names_the_model_that_answers():
    cluster = PaperCluster({"L4": 2, "H100": 2}, replicas=2, **on("H100"))
    (old,) = cluster.status["revisions"]
    cluster.readings = Readings(kv_cache_tokens={old["name"]: 400_000})
    cluster.taken["L4"] = 2
    cluster.run(2, model="test/other", **on("L4"))
    cluster.readings = Readings()  # The operator restarts.
    cluster.run(1)

    new, kept = cluster.status["revisions"]
    assert kept == old | {"kvCacheTokens": 400_000}
    assert (kept["gpu"], kept["maxNumSeqs"], kept["readyReplicas"]) == ("H100", 256, 2)
    assert (new["gpu"], new["model"], new["readyReplicas"]) == ("L4", "test/other", 0)
    assert new["maxNumSeqs"] < 64
    assert "still test/llama" in cluster.condition("Ready")["message"]


def test_small_replicas_still_follow_the_load_while_the_large_card_is_missing():
    cluster = scaled_to(8, "L4")
    cluster.taken["H100"] = 8
    cluster.run(1, rollout={"strategy": "SurgeOnly"}, **on("H100"))
    under_load(cluster, PodLoad(waiting=20, running=21, kv_utilization=1), rounds=5)
    assert cluster.wanted()[1] in (15, 16)


def test_a_failed_revision_that_looks_idle_is_replaced_by_its_whole_capacity():
    cluster = scaled_to(8, "L4")
    cluster.run(4, **on("H100"))
    under_load(cluster, PodLoad(0, 0, 0))
    cluster.readings = replace(cluster.readings, requests={cluster.watch.revision: RequestCounts(20, 20)})
    cluster.run(1)
    assert cluster.wanted()[1] >= 8


def test_the_replica_that_was_scored_is_not_counted_on_top_of_the_old_ones(monkeypatch):
    cluster = scaled_to(8, "L4")
    cluster.run(4, qualityGate={"configMapRef": {"name": "evals"}}, **on("H100"))
    monkeypatch.setattr(review, "follow_trial", lambda *_: Verdict(passed=True, message=""))
    cluster.run(3)
    assert cluster.ready() == {2: 1}


def test_a_move_to_a_large_card_and_back_ends_with_the_planned_count():
    cluster = PaperCluster({"L4": 32, "H100": 8}, autoscaling=BOUNDS, **on("L4"))
    cluster.run(15, **on("H100"))
    cluster.run(15, **on("L4"))
    assert cluster.ready() == {3: 1}
