"""Tells Kubernetes which pods to remove: those with the fewest requests, which drain soonest."""

from modelfleet.api import kinds
from modelfleet.decide.serving import Serving
from modelfleet.decide.snapshot import Snapshot
from modelfleet.decide.writes import Merge, Write

_COST_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
_UNKNOWN_COST = 2**31 - 1


def deletion_cost_writes(snapshot: Snapshot, serving: Serving) -> list[Write]:
    """To go before the write that shrinks a Deployment. Pods that are not ready go first at any cost."""
    writes: list[Write] = []
    for name, replicas in serving.step.replicas.items():
        if not 0 < replicas < snapshot.deployments.get(name, {}).get("spec", {}).get("replicas", 0):
            continue
        for pod in snapshot.pods_of(name):
            meta = pod["metadata"]
            if meta["name"] not in snapshot.history.pod_requests:
                continue
            # A silent pod may be the busiest of all.
            requests = snapshot.history.pod_requests[meta["name"]]
            cost = str(_UNKNOWN_COST if requests is None else min(round(requests), _UNKNOWN_COST))
            if meta.get("annotations", {}).get(_COST_ANNOTATION, "0") != cost:
                patch = {"metadata": {"annotations": {_COST_ANNOTATION: cost}}}
                writes.append(Merge(kinds.PODS, meta["name"], patch))
    return writes
