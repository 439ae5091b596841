"""The operator gives a pod the image that fits its plan, and arguments that the engine takes."""

import pytest

from modelfleet.api.settings import Settings
from modelfleet.runtimes.registry import RUNTIMES
from modelfleet_engine.cli import parse_settings
from tests.manifests.test_pods import pod_of, spec_of
from tests.models import LLAMA_70B, SMOLLM

CPU = {"cpu": {"cores": 1, "memory": "1Gi"}}


def test_a_plan_with_gpus_gets_the_cuda_image_and_device():
    (engine,) = pod_of(LLAMA_70B, hardware={"gpus": ["H100"]})["containers"]
    assert engine["image"] == "r.test/ml/modelfleet-engine-cuda:0.1.0"
    settings = parse_settings(engine["args"])
    assert (settings.backend, settings.device) == ("torch", "cuda")
    assert str(settings.tensor_parallel_size) == engine["resources"]["limits"]["nvidia.com/gpu"] != "1"


def test_a_plan_for_the_cpu_stays_there_even_in_the_cuda_image():
    (engine,) = pod_of(SMOLLM, hardware=CPU)["containers"]
    assert engine["image"] == "r.test/ml/modelfleet-engine:0.1.0"
    settings = parse_settings(["--device=cuda", *engine["args"]])
    assert (settings.backend, settings.device) == ("native", "cpu")


@pytest.mark.parametrize(
    ("values", "on_gpus", "on_the_cpu"),
    [
        ({"image": "one"}, "one", "one"),
        ({"image": "one", "cpuImage": "small"}, "one", "small"),
        ({"cpuImage": "small"}, "localhost/modelfleet-engine-cuda:0.1.0", "small"),
    ],
)
def test_the_chart_can_name_either_image(values, on_gpus, on_the_cpu):
    settings, runtime = Settings.model_validate({"runtimes": {"bundled": values}}), RUNTIMES["bundled"]
    assert runtime.image(spec_of(), settings) == on_gpus
    assert runtime.image(spec_of(hardware=CPU), settings) == on_the_cpu
    assert runtime.image(spec_of(engine={"image": "own"}), settings) == "own"
