"""The node only advertises its GPUs. The scheduler and the kubelet count them as real; nothing uses them."""

import re

import pytest

from e2e.cluster.mirror import add_stand_in, mirror_directory
from e2e.gpus import GPU, SMALL_REQUESTS, advertising, provide_stand_in_image
from e2e.service import SMOLLM
from e2e.stand_ins import LLAMA_70B, LLAMA_70B_CONFIG


@pytest.fixture(scope="module")
def stand_in_image(cluster, image_tag):
    return provide_stand_in_image(cluster, image_tag)


@pytest.fixture(scope="module")
def large_model():
    add_stand_in(LLAMA_70B, LLAMA_70B_CONFIG, mirror_directory())
    return LLAMA_70B


@pytest.fixture
def advertise(cluster):
    with advertising(cluster) as advertise_gpus:
        yield advertise_gpus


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
