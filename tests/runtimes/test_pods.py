import json

import pytest

from modelfleet.model.config import facts_from_config
from modelfleet.runtimes.base import CONFIG_FOLDER, DRAIN_SECONDS
from modelfleet.runtimes.registry import RUNTIMES
from tests.runtimes.rendering import COMMIT, ON_GPUS, Rendered
from tests.sizing.cases import LLAMA_8B, LLAMA_70B

CACHED = {"modelCache": {"claimName": "models"}}
PEM = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
every_runtime = pytest.mark.parametrize("runtime", RUNTIMES)


@every_runtime
def test_a_multi_gpu_pod_has_a_memory_backed_dev_shm_and_what_else_gpus_need(runtime):
    pod = Rendered(runtime, hardware=ON_GPUS | {"gpusPerReplica": 2})
    assert pod.volume_at("/dev/shm")[1]["emptyDir"] == {"medium": "Memory"}
    assert pod.engine["resources"]["requests"].keys() == {
        "cpu",
        "memory",
        "ephemeral-storage",
        "nvidia.com/gpu",
    }
    assert [name for name, c in pod.containers.items() if "gpu" in str(c["resources"])] == ["engine"]
    assert pod.pod["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert pod.pod["topologySpreadConstraints"][0]["topologyKey"] == "kubernetes.io/hostname"
    assert pod.pod["terminationGracePeriodSeconds"] > DRAIN_SECONDS


@every_runtime
def test_every_container_has_a_read_only_root_and_no_token(runtime):
    pod = Rendered(runtime, **CACHED)
    assert pod.pod["automountServiceAccountToken"] is False
    assert all(each["securityContext"]["readOnlyRootFilesystem"] for each in pod.containers.values())


def test_a_service_named_vllm_sets_no_vllm_port():
    pod = Rendered("vllm", name="vllm")
    assert (pod.children[2]["metadata"]["name"], pod.pod["enableServiceLinks"]) == ("vllm", False)
    assert (pod.value("--port"), "VLLM_PORT" in pod.environment()) == ("8000", False)


@every_runtime
def test_a_slow_load_has_no_restart(runtime):
    pod = Rendered(runtime, LLAMA_70B)
    assert not any(key.endswith("Probe") for key in pod.containers["download"])
    probe = pod.engine["startupProbe"]
    weights_bytes = pod.plan.weights_bytes * pod.plan.gpus_per_replica
    assert probe["periodSeconds"] * probe["failureThreshold"] > weights_bytes / 10e6


def test_weights_go_to_an_empty_dir_whose_room_is_requested():
    pod = Rendered("vllm")
    assert {f"--into={pod.args[0]}", f"--revision={COMMIT}"} <= set(pod.containers["download"]["args"])
    assert pod.volume_at(pod.args[0])[1]["emptyDir"] == {}
    requested = pod.engine["resources"]["requests"]["ephemeral-storage"]
    assert 16e9 < int(requested.removesuffix("Mi")) * 2**20 < 19e9


def test_only_the_download_writes_to_the_cache_claim():
    pod = Rendered("vllm", **CACHED)
    (written, volume), (read, _) = (pod.volume_at(pod.args[0], name) for name in ("download", "engine"))
    assert volume["persistentVolumeClaim"] == {"claimName": "models"}
    assert (written.get("readOnly"), read["readOnly"]) == (None, True)
    assert pod.pod["securityContext"]["fsGroup"] == pod.pod["securityContext"]["runAsGroup"]
    assert "ephemeral-storage" not in pod.engine["resources"]["requests"]


def test_a_claim_that_holds_the_model_and_caches_its_draft_is_one_volume():
    engine = {"speculative": {"method": "draft", "model": "team/small"}}
    small = LLAMA_8B | {"num_hidden_layers": 2}
    pod = Rendered("vllm", model="pvc://models/llama", engine=engine, draft=small, **CACHED)
    assert sum("persistentVolumeClaim" in volume for volume in pod.pod["volumes"]) == 1
    draft_path = json.loads(pod.value("--speculative-config"))["model"]
    assert f"--into={draft_path}" in pod.containers["download-draft"]["args"]


@pytest.mark.parametrize("model", ["pvc://models/gguf", "pvc://models/gguf/a-Q8_0.gguf"])
def test_a_gguf_on_a_claim_is_read_in_place_with_no_download(model):
    facts = facts_from_config(LLAMA_8B).model_copy(update={"file_format": "gguf", "gguf_file": "a-Q8_0.gguf"})
    pod = Rendered("llamacpp", facts, model=model, values={"hub": {"proxy": "http://proxy.test"}})
    assert pod.value("--model").endswith("/models/gguf/a-Q8_0.gguf")
    assert pod.volume_at(pod.value("--model"))[1]["persistentVolumeClaim"]["readOnly"]
    assert ("download" in pod.containers, "HTTPS_PROXY" in pod.environment()) == (False, False)


def test_a_file_on_the_hub_cannot_name_a_variable():
    facts = facts_from_config(LLAMA_8B).model_copy(update={"file_format": "gguf", "gguf_file": "$(A).gguf"})
    pod = Rendered("llamacpp", facts)
    assert "--gguf=$$(A).gguf" in pod.containers["download"]["args"]
    assert pod.value("--model").endswith("/$$(A).gguf")


def test_the_download_gets_the_charts_mirror_proxy_and_authority():
    hub = {"endpoint": "https://hub.test", "proxy": "http://proxy.test", "noProxy": "a.test", "caBundle": PEM}
    found = Rendered("vllm", values={"hub": hub}).environment("download")
    assert (found["HF_ENDPOINT"], found["HTTPS_PROXY"]) == (hub["endpoint"], hub["proxy"])
    assert {"127.0.0.1", ".svc", "a.test"} <= set(found["NO_PROXY"].split(","))
    assert found["MODELFLEET_CA_BUNDLE"] == PEM


def test_tensorrt_llm_finds_its_config_file():
    pod = Rendered("tensorrt-llm", engine={"prefixCaching": False})
    assert pod.value("--config") == f"{CONFIG_FOLDER}/config.yaml"
    (item,) = pod.volume_at(f"{CONFIG_FOLDER}/config.yaml")[1]["downwardAPI"]["items"]
    config = json.loads(pod.template["metadata"]["annotations"][item["fieldRef"]["fieldPath"].split("'")[1]])
    assert (config["enable_iter_perf_stats"], config["kv_cache_config"]) == (
        True,
        {"enable_block_reuse": False},
    )
