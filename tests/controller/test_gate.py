"""The stand-in kubelet gives the scores here; e2e/test_rollouts.py has a real Job score real models."""

import json

from e2e.cluster.host import wait_for
from tests.controller.harness import ON_CPU, condition, revision_of

GATED = ON_CPU | {"qualityGate": {"configMapRef": {"name": "evals"}, "maxScoreDrop": 0.05}}
EDITED = GATED | {"engine": {"quantization": "int8"}}
ADDRESS = {"podIP": "127.0.0.77", "podIPs": [{"ip": "127.0.0.77"}]}


def selected(namespace):
    return namespace.get("service/chat")["spec"]["selector"].get("modelfleet.dev/revision")


def report(namespace, **outcome):
    pod = namespace.new_pod("gate")
    ended = {"exitCode": int("failure" in outcome), "message": json.dumps(outcome)}
    namespace.set_container(pod, {"phase": "Succeeded"}, state={"terminated": ended})
    return pod["spec"]["containers"][0]["args"]


def on_trial(namespace):
    old = revision_of(namespace.serve(GATED))
    namespace.apply(EDITED)
    namespace.new_pod()
    assert selected(namespace) == old
    return old, revision_of(namespace.start_pod(**ADDRESS))


def test_a_revision_takes_traffic_only_once_it_has_passed(namespace):
    _, new = on_trial(namespace)
    namespace.new_pod("gate")
    assert namespace.state("Evaluating")["readyReplicas"] == 1

    arguments = report(namespace, scores={"cases": 200, "baseline": 0.8, "candidate": 0.75})

    assert "--candidate=http://127.0.0.77:8000/v1" in arguments
    namespace.state("Ready")
    namespace.until_replicas({new: 1})
    wait_for("the trial to be cleared", lambda: (selected(namespace), namespace.items("jobs")) == (None, []))
    wait_for("the Event", lambda: "scored 0.750" in namespace.kubectl("get", "events").stdout)


def test_a_revision_that_scores_too_low_is_undone_without_ever_being_selected(namespace):
    old, new = on_trial(namespace)

    report(namespace, scores={"cases": 200, "baseline": 0.8, "candidate": 0.74})

    assert "scored 0.740 and the old 0.800" in condition(namespace.state("RolledBack"), "Stalled")["message"]
    wait_for("the Service to be freed", lambda: selected(namespace) is None)
    namespace.until_replicas({old: 1})
    wait_for("its pod to go", lambda: not namespace.items("pods", "-l", f"modelfleet.dev/revision={new}"))


def test_a_gate_that_cannot_score_lets_nothing_through_and_a_superseded_trial_is_no_fallback(namespace):
    old, first = on_trial(namespace)
    report(namespace, failure="the ConfigMap is missing.")
    assert "ConfigMap is missing" in condition(namespace.state("GateFailed"), "Stalled")["message"]

    namespace.apply(GATED | {"engine": {"maxModelLen": 512}})
    wait_for("the first trial to end", lambda: first not in namespace.replicas())
    assert (selected(namespace), namespace.replicas()[old]) == (old, 1)


def test_with_no_room_the_last_replica_stays_and_the_rollout_says_why(namespace):
    old = namespace.serve(GATED)
    namespace.bind(old, "only")
    namespace.apply(EDITED)
    new = namespace.refuse(namespace.new_pod(), minutes=30)

    assert "never stops the last" in condition(namespace.state("GateNeedsRoom"), "Stalled")["message"]
    assert namespace.replicas() == {revision_of(old): 1, revision_of(new): 1}

    namespace.apply(
        {k: v for k, v in EDITED.items() if k != "qualityGate"} | {"rollout": {"strategy": "SurgeOnly"}}
    )
    wait_for("the Service to be freed", lambda: selected(namespace) is None)
    namespace.kubectl("delete", "pod", old["metadata"]["name"], "--force")
