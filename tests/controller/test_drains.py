"""Evictions go through the real disruption controller. The nodes are names only."""

import json

from e2e.cluster.host import wait_for
from tests.controller.harness import ON_CPU


def evict(namespace, pod):
    name = pod["metadata"]["name"]
    body = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
    return namespace.kubectl("create", "--raw", path, "-f-", stdin=body, check=False).returncode == 0


def budget(namespace):
    return namespace.items("poddisruptionbudgets")[0]["status"]


def test_a_drain_takes_one_replica_at_a_time_but_does_not_wait_for_ever(namespace):
    first = namespace.serve(ON_CPU | {"replicas": 2})
    second = namespace.start_pod()
    wait_for("the budget", lambda: budget(namespace)["disruptionsAllowed"] == 1)

    assert evict(namespace, first)
    replacement = namespace.refuse(namespace.new_pod(), minutes=1)
    wait_for("the budget", lambda: budget(namespace)["currentHealthy"] == 1)
    assert budget(namespace)["disruptionsAllowed"] == 0

    namespace.refuse(replacement, minutes=11)
    wait_for("the budget to give way", lambda: budget(namespace)["disruptionsAllowed"] == 1)
    assert evict(namespace, second)


def test_the_only_replica_can_be_drained(namespace):
    pod = namespace.serve()
    wait_for("the budget", lambda: budget(namespace)["disruptionsAllowed"] == 1)
    assert evict(namespace, pod)
