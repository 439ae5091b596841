"""Under `runtime: auto`, a service answers although the bundled engine can't start on its GPU.

The node only advertises the GPU, and both engines' images are stand-ins that run on the CPU.
"""

from contextlib import contextmanager

import pytest

from e2e.cluster.host import REPOSITORY
from e2e.cluster.images import image_name
from e2e.cluster.install import GATEWAY, OPERATOR, OPERATOR_NAMESPACE, wait_for_rollout
from e2e.gpus import SMALL_REQUESTS, advertising, provide_stand_in_image
from e2e.service import SMOLLM

pytestmark = pytest.mark.slow

SPEC = {"model": SMOLLM, "runtime": "auto", "engine": {"maxModelLen": 512}, "pod": SMALL_REQUESTS}


@pytest.fixture(scope="module")
def vllm_image(cluster, image_tag):
    return provide_stand_in_image(cluster, image_tag, "vllm")


@contextmanager
def one_gpu_and_chart_images(cluster, **images):
    """The chart names the images, because a service with its own `engine.image` never falls back."""

    def helm(*arguments):
        cluster.client.helm(*arguments, "--namespace", OPERATOR_NAMESPACE)
        for deployment in (OPERATOR, GATEWAY):
            wait_for_rollout(cluster.client, OPERATOR_NAMESPACE, deployment)

    values = [f"--set-string=runtimes.{runtime}.image={image}" for runtime, image in images.items()]
    try:
        helm("upgrade", "modelfleet", REPOSITORY / "charts/modelfleet", "--reuse-values", *values)
        with advertising(cluster) as advertise:
            # With only one, vLLM's pod can start only once the failed pod has given its GPU up.
            advertise(1, "NVIDIA-L4")
            yield
    finally:
        helm("rollback", "modelfleet")


def fallback_message(service, vllm_image):
    """Wait until the service answers from vLLM's image, and return what its Event says."""
    (message,) = service.wait_for("a fallback", lambda: service.event_messages("RuntimeFallback") or None)
    service.wait_for("Ready", lambda: service.condition("Ready"))
    service.wait_until_it_answers()
    plan = service.status()["plan"]
    (pod,) = service.engine_pods()
    assert (plan["runtime"], plan["gpu"]) == ("vllm", "L4")
    assert pod["spec"]["containers"][0]["image"] == vllm_image
    assert "Paris" in service.ask("What is the capital of France?")
    return message


def test_a_failed_self_check_moves_the_service_to_vllm(cluster, image_tag, service_named, vllm_image):
    failing = provide_stand_in_image(cluster, image_tag, "failing")

    with one_gpu_and_chart_images(cluster, bundled=failing, vllm=vllm_image):
        message = fallback_message(service_named("unsound").apply(SPEC), vllm_image)

    assert "The GPU self-check failed: on the test's stand-in card, the attention kernel gave NaN" in message


def test_a_cuda_image_that_cannot_be_pulled_moves_the_service_to_vllm(cluster, service_named, vllm_image):
    absent = image_name("engine-cuda", "never-built")

    with one_gpu_and_chart_images(cluster, bundled=absent, vllm=vllm_image):
        message = fallback_message(service_named("unpulled").apply(SPEC), vllm_image)

    assert "can't be pulled" in message
    assert absent in message
