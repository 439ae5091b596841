"""The nodes here are stand-ins: they have a GPU's labels and capacity, and no GPU."""

import json

import pytest

from e2e.cluster.host import wait_for
from tests.controller.harness import condition, report_of, revision_of
from tests.models import LLAMA_8B, LLAMA_70B

ON_GPU = {"model": "test/llama", "runtime": "vllm"}


@pytest.fixture
def add_node(cluster):
    def add(name, product, memory_mib, gpus):
        labels = {"nvidia.com/gpu.product": product, "nvidia.com/gpu.memory": str(memory_mib)}
        room = {"nvidia.com/gpu": str(gpus), "cpu": "64", "memory": "512Gi"}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        node = {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": labels},
            "status": status,
        }
        cluster.kubectl("create", "-f-", stdin=json.dumps(node))
        cluster.kubectl("taint", "node", name, "node.kubernetes.io/not-ready-")

    yield add
    cluster.kubectl("delete", "nodes", "--all")
    cluster.kubectl("delete", "pods", "-A", "--force", "--field-selector=spec.nodeName!=")


def test_a_model_that_fits_no_card_waits_for_a_node_that_holds_it(namespace, add_node):
    add_node("small", "NVIDIA-L4", 23034, 1)
    namespace.apply(ON_GPU)
    namespace.finish_inspection(report_of(LLAMA_70B))
    assert "GiB" in condition(namespace.state("DoesNotFit"), "Stalled")["message"]
    assert namespace.replicas() == {}

    add_node("large", "NVIDIA-H100-80GB-HBM3", 81559, 8)
    pod, plan = namespace.new_pod(), namespace.state("Starting")["plan"]
    assert plan["gpu"] == "H100"
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {
        "nvidia.com/gpu": str(plan["gpusPerReplica"])
    }
    assert "NVIDIA-H100-80GB-HBM3" in json.dumps(pod["spec"]["affinity"])


def test_a_rollout_ends_though_the_new_pod_needs_the_old_pods_gpu(namespace, add_node):
    add_node("only", "NVIDIA-L40S", 46068, 1)
    old = namespace.serve(ON_GPU, report=report_of(LLAMA_8B))
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": old["metadata"]["name"]}}
    namespace.kubectl("create", "-f-", stdin=json.dumps(binding | {"target": {"name": "only"}}))

    edited = ON_GPU | {"engine": {"maxModelLen": 2048}}
    namespace.apply(edited | {"rollout": {"strategy": "SurgeOnly"}})
    new = namespace.new_pod()
    no_room = {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": "0/1 nodes are available: 1 Insufficient nvidia.com/gpu.",
    }
    namespace.patch(
        f"pod/{new['metadata']['name']}", {"status": {"conditions": [no_room]}}, "--subresource=status"
    )
    namespace.status_when(lambda status: "Insufficient" in condition(status, "Reconciling")["message"])
    assert namespace.replicas() == {revision_of(old): 1, revision_of(new): 1}

    namespace.apply(edited)
    namespace.status_when(lambda status: "stop first" in condition(status, "Reconciling")["message"])
    assert namespace.replicas() == {revision_of(old): 0, revision_of(new): 1}
    namespace.start_pod()
    wait_for("the old revision to go", lambda: namespace.replicas() == {revision_of(new): 1})
