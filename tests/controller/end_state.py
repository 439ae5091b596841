"""A service's end state, in a form that can be compared with another run's."""

import json
import re

from e2e.cluster.host import wait_for

KINDS = "deployments,services,poddisruptionbudgets,networkpolicies,jobs"


def is_settled(resource):
    status = resource["status"]
    return (
        status["observedGeneration"] == resource["metadata"]["generation"]
        and status["state"] == "Ready"
        and status["replicas"] == status["readyReplicas"] == status["scaling"]["desiredReplicas"]
    )


def settle(namespace):
    wait_for("the service to settle", lambda: is_settled(namespace.get("mfs/chat")), 150, 0.1)


def end_state(namespace):
    """Without what differs between any two runs: names' digests, addresses and times."""
    status = namespace.get("mfs/chat")["status"]
    state = {
        "children": [
            {"kind": item["kind"], "labels": item["metadata"]["labels"], "spec": item["spec"]}
            for item in namespace.items(KINDS)
        ],
        "status": {key: status[key] for key in ("state", "replicas", "plan", "image", "modelRevision")},
        "conditions": [(c["type"], c["status"], c["reason"]) for c in status["conditions"]],
    }
    text = re.sub(r"chat-[0-9a-f]{10}", "chat-*", json.dumps(state))
    return json.loads(re.sub(r"10\.96\.\d+\.\d+", "*", text))
