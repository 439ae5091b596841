import pytest

from modelfleet.api import names
from modelfleet.api.identity import Owner
from modelfleet.api.plan import Unplannable
from modelfleet.api.settings import Settings
from modelfleet.api.spec import Spec
from modelfleet.hardware.supply import catalogue_supply
from modelfleet.manifests.engine_pod import engine_template
from modelfleet.manifests.inspection_job import inspection_job
from modelfleet.model.config import facts_from_config
from modelfleet.runtimes.registry import check_spec, possible_runtimes
from modelfleet.sizing.planner import size_service
from tests.models import LLAMA_8B, LLAMA_70B, SMOLLM

OWNER = Owner("team", "chat", "uid")
SETTINGS = Settings.model_validate(
    {"image": {"registry": "r.test/ml/"}, "hub": {"endpoint": "http://hub.test"}}
)
TWO_H100 = {"runtime": "vllm", "hardware": {"gpus": ["H100"], "gpusPerReplica": 2}}


def spec_of(**fields):
    return Spec.model_validate({"model": "a/b"} | fields)


def pod_of(config=LLAMA_8B, **fields):
    spec = spec_of(**fields)
    facts = facts_from_config(config).model_copy(update={"commit": "c0ffee"})
    runtime = possible_runtimes(spec, SETTINGS)[0]
    shape = size_service(spec, facts, runtime.profile, catalogue_supply(SETTINGS)).shape
    return engine_template(OWNER, spec, facts, shape, runtime, SETTINGS)["spec"]


def job_of(settings=SETTINGS, **fields):
    return inspection_job(OWNER, spec_of(**fields), "", None, settings)


def environment(pod):
    return {item["name"]: item.get("value", item.get("valueFrom")) for item in pod["containers"][0]["env"]}


def test_a_multi_gpu_pod_has_its_gpus_shared_memory_and_no_service_links():
    pod = pod_of(**TWO_H100)
    (engine,) = pod["containers"]
    assert engine["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert "--tensor-parallel-size=2" in engine["args"]
    shm = next(mount["name"] for mount in engine["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    assert {"name": shm, "emptyDir": {"medium": "Memory"}} in pod["volumes"]
    assert pod["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert (pod["enableServiceLinks"], pod["automountServiceAccountToken"]) == (False, False)


def test_a_cpu_pod_requests_its_cores_and_is_limited_to_its_memory():
    (engine,) = pod_of(SMOLLM, hardware={"cpu": {"cores": 1.5, "memory": "1Gi"}})["containers"]
    assert (engine["resources"]["requests"]["cpu"], engine["resources"]["limits"]) == (
        "1500m",
        {"memory": "1024Mi"},
    )
    assert engine["image"] == "r.test/ml/modelfleet-engine:0.1.0"
    assert "--threads=2" in engine["args"]


def test_a_larger_model_gets_longer_to_start():
    small, large = (pod_of(c, runtime="vllm")["containers"][0]["startupProbe"] for c in (LLAMA_8B, LLAMA_70B))
    assert large["failureThreshold"] > 4 * small["failureThreshold"]


def test_a_pod_outlives_its_engines_drain():
    pod = pod_of(**TWO_H100)
    (engine,) = pod["containers"]
    drain = next(int(arg.partition("=")[2]) for arg in engine["args"] if arg.startswith("--shutdown-timeout"))
    assert (
        pod["terminationGracePeriodSeconds"] > drain + engine["lifecycle"]["preStop"]["sleep"]["seconds"] > 60
    )


def test_the_users_affinity_narrows_the_cards_and_does_not_replace_it():
    zones = [{"key": "zone", "operator": "In", "values": [zone]} for zone in "ab"]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": [{"matchExpressions": [z]} for z in zones]}}}
    card, both = (
        pod_of(**TWO_H100, pod=pod)["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
        for pod in ({}, {"affinity": affinity})
    )
    assert both == [
        {"matchExpressions": [zone, *term["matchExpressions"]]} for zone in zones for term in card
    ]


def test_the_job_and_the_engine_get_the_same_token_hub_and_overrides():
    fields = {"tokenSecretRef": {"name": "hf"}, "pod": {"env": [{"name": "HOME", "value": "/scratch"}]}}
    for pod in (pod_of(**fields), job_of(**fields)["spec"]["template"]["spec"]):
        found = environment(pod)
        assert found["HF_TOKEN"] == {"secretKeyRef": {"name": "hf", "key": "token"}}
        assert (found["HF_ENDPOINT"], found["HOME"]) == ("http://hub.test", "/scratch")


def test_a_claim_is_read_in_place_with_no_network():
    pod = pod_of(model="pvc://models/llama", revision="2")
    (engine,) = pod["containers"]
    mount = next(mount for mount in engine["volumeMounts"] if mount.get("readOnly"))
    assert engine["args"][0] == f"{mount['mountPath']}/llama"
    assert not any(arg.startswith("--revision") for arg in engine["args"])
    assert environment(pod)["HF_HUB_OFFLINE"] == "1"


def test_the_job_takes_no_gpu_and_matches_no_service():
    template = job_of(**TWO_H100, pod={"labels": {names.COMPONENT_LABEL: "engine"}})["spec"]["template"]
    assert "gpu" not in str(template["spec"]["containers"][0]["resources"])
    assert template["metadata"]["labels"][names.COMPONENT_LABEL] == "inspect"


def test_only_the_models_inputs_make_a_new_job():
    def name(settings=SETTINGS, **fields):
        return job_of(settings, **fields)["metadata"]["name"]

    assert name() == name(Settings(), traffic={"qps": 3}, **TWO_H100)
    assert len({name(), name(revision="v2"), name(model="a/c"), name(tokenSecretRef={"name": "hf"})}) == 4


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"engine": {"extraArgs": ["-tp", "4"]}}, "hardware.gpusPerReplica"),
        ({"engine": {"extraArgs": ["--max_num_seqs=4"]}}, "engine.maxNumSeqs"),
        ({"engine": {"extraArgs": ["--speculative-config.method=ngram"]}}, "engine.speculative"),
        ({"pod": {"resources": {"limits": {"nvidia.com/gpu": 4}}}}, "hardware.gpusPerReplica"),
    ],
)
def test_a_setting_that_contradicts_the_plan_is_refused_with_the_field_to_use(fields, advice):
    spec = spec_of(runtime="vllm", **fields)
    with pytest.raises(Unplannable, match=advice):
        check_spec(spec, SETTINGS)


@pytest.mark.parametrize("model", ["s3://bucket/llama", "oci://r.test:5000/llama:v1"])
def test_a_sources_secret_reaches_the_job_and_the_download_but_not_the_engine(model):
    fields = {"model": model, "sourceSecretRef": {"name": "storage"}, "runtime": "vllm"}
    pod, job = pod_of(**fields), job_of(**fields)["spec"]["template"]["spec"]
    (download,), (engine,) = pod["initContainers"], pod["containers"]
    assert ["'storage'" in str(each) for each in (job["containers"][0], download)] == [True, True]
    assert "'storage'" not in str(engine)
    assert f"--into={engine['args'][0]}" in download["args"]
