"""The node only advertises its GPUs. The scheduler and the kubelet count them as real; nothing uses them."""

import json
import re
from pathlib import Path

import pytest

from e2e.cluster.base import Image
from e2e.cluster.images import content_tag, image_name
from e2e.cluster.mirror import add_stand_in, mirror_directory
from e2e.service import SMOLLM
from e2e.stand_ins import LLAMA_70B, LLAMA_70B_CONFIG

GPU = "nvidia.com/gpu"
MEMORY_MIB = {"NVIDIA-L4": 23034, "NVIDIA-L40S": 46068}
# A real GPU node has the cores, memory and disk that the plan asks for; this one may not.
SMALL_REQUESTS = {"resources": {"requests": {"cpu": "100m", "memory": "256Mi", "ephemeral-storage": "1Mi"}}}


@pytest.fixture(scope="module")
def stand_in_image(cluster, image_tag):
    context = Path(__file__).parent / "gpu_stand_in_image"
    name = image_name("gpu-stand-in", f"{image_tag}-{content_tag(context)}")
    cluster.provide(Image(name, "Dockerfile", {"ENGINE": image_name("engine", image_tag)}), context)
    return name


@pytest.fixture(scope="module")
def large_model():
    add_stand_in(LLAMA_70B, LLAMA_70B_CONFIG, mirror_directory())
    return LLAMA_70B


@pytest.fixture
def advertise(cluster):
    """Do what NVIDIA's device plugin and feature discovery would."""
    kubectl = cluster.client.kubectl
    (node,) = (node["metadata"]["name"] for node in cluster.client.get("nodes")["items"])

    def set_count(count):
        status = {"status": {"capacity": {GPU: count}, "allocatable": {GPU: count}}}
        kubectl("patch", "node", node, "--subresource=status", "--type=merge", "--patch", json.dumps(status))

    def advertise_gpus(count, product):
        labels = {"product": product, "memory": MEMORY_MIB[product], "count": count}
        kubectl("label", "node", node, "--overwrite", *(f"{GPU}.{key}={v}" for key, v in labels.items()))
        set_count(str(count))
        return node

    yield advertise_gpus
    set_count(None)
    kubectl("label", "node", node, f"{GPU}.product-", f"{GPU}.memory-", f"{GPU}.count-")


def gpus_of(pod):
    resources = pod["spec"]["containers"][0]["resources"]
    assert resources["requests"][GPU] == resources["limits"][GPU]
    return int(resources["limits"][GPU])


def scheduling(pod):
    return next((c for c in pod["status"].get("conditions", []) if c["type"] == "PodScheduled"), None)


def test_a_small_model_takes_one_gpu_and_answers(service_named, advertise, stand_in_image):
    node = advertise(2, "NVIDIA-L4")
    spec = {"model": SMOLLM, "engine": {"image": stand_in_image, "maxModelLen": 512}, "pod": SMALL_REQUESTS}

    service = service_named("small").apply(spec).wait_until_it_answers()

    plan = service.status()["plan"]
    (pod,) = service.engine_pods()
    assert (plan["gpu"], plan["gpusPerReplica"], gpus_of(pod)) == ("L4", 1, 1)
    assert pod["spec"]["nodeName"] == node
    assert "Paris" in service.ask("What is the capital of France?")


def test_a_model_that_fits_no_card_gets_no_pod_and_says_what_to_change(service_named, advertise, large_model):
    advertise(2, "NVIDIA-L4")

    service = service_named("too-large").apply({"model": large_model})

    stalled = service.wait_for("Stalled", lambda: service.condition("Stalled"))
    assert stalled["reason"] == "DoesNotFit"
    assert re.search(r"[\d.]+ GiB of memory short", stalled["message"])
    assert re.search(r"quantization|hardware\.gpus|GPUs", stalled["message"])
    assert not service.condition("Ready")
    assert not service.children("deployments")
    assert not service.engine_pods()


def test_the_scheduler_binds_as_many_replicas_as_the_planned_gpus_allow(
    service_named, advertise, large_model, stand_in_image
):
    node = advertise(4, "NVIDIA-L40S")
    spec = {"model": large_model, "replicas": 2, "engine": {"image": stand_in_image}, "pod": SMALL_REQUESTS}

    service = service_named("large").apply(spec)

    def one_bound_and_one_refused():
        judged = {c["status"]: pod for pod in service.engine_pods() if (c := scheduling(pod))}
        return (judged["True"], judged["False"]) if len(judged) == 2 else None

    bound, refused = service.wait_for("the scheduler's verdicts", one_bound_and_one_refused)
    # 141 GB of weights need more than two cards of 48 GB, and 64 heads don't divide by three.
    assert service.status()["plan"]["gpusPerReplica"] == gpus_of(bound) == gpus_of(refused) == 4
    assert bound["spec"]["nodeName"] == node
    assert f"Insufficient {GPU}" in scheduling(refused)["message"]
