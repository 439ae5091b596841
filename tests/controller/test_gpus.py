"""The nodes here are stand-ins: they have a GPU's labels and capacity, and no GPU."""

import json
import re

import pytest

from e2e.cluster.host import wait_for
from tests.controller.harness import condition, minutes_ago, report_of, revision_of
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


def test_heartbeats_cause_no_work_and_a_new_label_does(namespace, add_node, cluster):
    def node_lists():
        page = cluster.kubectl("get", "--raw", "/metrics").stdout
        return sum(
            map(int, re.findall(r'(?m)^apiserver_request_total{.*"nodes".*verb="LIST".* (\d+)$', page))
        )

    add_node("small", "NVIDIA-L4", 23034, 1)
    namespace.apply(ON_GPU)
    namespace.finish_inspection(report_of(LLAMA_70B))
    namespace.state("DoesNotFit")
    before = node_lists()
    for minutes in range(10):
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": minutes_ago(minutes)}
        namespace.patch("node/small", {"status": {"conditions": [ready]}}, "--subresource=status")
    assert node_lists() - before <= 1

    cluster.kubectl(
        "label", "node/small", "--overwrite", "nvidia.com/gpu.product=B300", "nvidia.com/gpu.memory=280000"
    )
    namespace.state("Starting")


def test_a_rollout_ends_though_the_new_pod_needs_the_old_pods_gpu(namespace, add_node):
    add_node("only", "NVIDIA-L40S", 46068, 1)
    old = namespace.serve(ON_GPU, report=report_of(LLAMA_8B))
    namespace.bind(old, "only")

    edited = ON_GPU | {"engine": {"maxModelLen": 2048}}
    namespace.apply(edited | {"rollout": {"strategy": "SurgeOnly"}})
    new = namespace.refuse(namespace.new_pod())
    namespace.status_when(lambda status: "Insufficient" in condition(status, "Reconciling")["message"])
    assert namespace.replicas() == {revision_of(old): 1, revision_of(new): 1}

    namespace.apply(edited)
    namespace.status_when(lambda status: "stop first" in condition(status, "Reconciling")["message"])
    assert namespace.replicas() == {revision_of(old): 0, revision_of(new): 1}
    namespace.start_pod()
    wait_for("the old revision to go", lambda: namespace.replicas() == {revision_of(new): 1})


def test_a_revision_that_finds_no_node_tries_each_allowed_card_once_and_is_undone(namespace, add_node):
    add_node("first", "NVIDIA-L40S", 46068, 2)
    add_node("second", "NVIDIA-H100-80GB-HBM3", 81559, 1)
    old = revision_of(namespace.serve(ON_GPU | {"hardware": {"gpus": ["L40S"]}}, report=report_of(LLAMA_8B)))

    namespace.apply(ON_GPU | {"hardware": {"gpus": ["H100", "L40S"]}})
    for card in ("H100", "L40S"):
        namespace.status_when(lambda s, card=card: (s["state"], s["plan"]["gpu"]) == ("RollingOut", card))
        wait_for("the last card's revision to go", lambda: len(namespace.replicas()) == 2)
        (new,) = namespace.replicas().keys() - {old}
        namespace.refuse(namespace.new_pod(revision=new), minutes=11)

    assert "No node takes" in condition(namespace.state("RolledBack"), "Stalled")["message"]
    namespace.until_replicas({old: 1})


def test_a_lost_node_moves_no_plan_and_its_replica_is_replaced(namespace, add_node, cluster):
    add_node("doomed", "NVIDIA-L40S", 46068, 1)
    add_node("other", "NVIDIA-H100-80GB-HBM3", 81559, 1)
    pod = namespace.serve(ON_GPU | {"hardware": {"gpus": ["L40S", "H100"]}}, report=report_of(LLAMA_8B))
    namespace.bind(pod, "doomed")

    cluster.kubectl("delete", "node", "doomed")
    namespace.kubectl("delete", "pod", pod["metadata"]["name"], "--force")  # As Kubernetes soon would.
    namespace.refuse(namespace.new_pod(), minutes=11)

    status = namespace.state("Unschedulable")
    assert (condition(status, "Ready")["status"], status["plan"]["gpu"]) == ("False", "L40S")
    assert revision_of(namespace.start_pod()) == revision_of(pod)
    namespace.state("Ready")
