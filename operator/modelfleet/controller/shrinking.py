"""Tells Kubernetes which pods to remove: those with the fewest requests, which drain soonest."""

from modelfleet.controller import kinds
from modelfleet.controller.seen import Seen
from modelfleet.controller.serving import Serving
from modelfleet.controller.writes import Merge, Write

_COST_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
_UNKNOWN_COST = 2**31 - 1


def deletion_cost_writes(seen: Seen, serving: Serving) -> list[Write]:
    """To go before the write that shrinks a Deployment. Pods that are not ready go first at any cost."""
    writes: list[Write] = []
    for name, replicas in serving.step.replicas.items():
        if not 0 < replicas < seen.deployments.get(name, {}).get("spec", {}).get("replicas", 0):
            continue
        for pod in seen.pods_of(name):
            meta = pod["metadata"]
            if meta["name"] not in seen.history.pod_requests:
                continue
            # A silent pod may be the busiest of all.
            requests = seen.history.pod_requests[meta["name"]]
            cost = str(_UNKNOWN_COST if requests is None else min(round(requests), _UNKNOWN_COST))
            if meta.get("annotations", {}).get(_COST_ANNOTATION, "0") != cost:
                patch = {"metadata": {"annotations": {_COST_ANNOTATION: cost}}}
                writes.append(Merge(kinds.PODS, meta["name"], patch))
    return writes
