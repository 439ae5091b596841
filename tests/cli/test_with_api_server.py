"""`plan` and `render` beside a real API server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from modelfleet.api.identity import API_VERSION, KIND
from modelfleet.cli.manifest import parse_services
from tests.cli.manifests import CLEAN, REFUSED, SAME, as_bytes, changed
from tests.sizing.cases import LLAMA_8B, node

ODD_VALUES = [None, "", "8", "8k", "x y", 0, -1, 1.5, 32.0, 2**53, True, [], {}, {"a": None}]
EVERY_FIELD = {
    "model": "a/b",
    "revision": "main",
    "tokenSecretRef": {"name": "hf", "key": "token"},
    "runtime": "vllm",
    "traffic": {"qps": 2, "responseSeconds": 8, "peakFactor": 2, "promptTokens": 10, "outputTokens": 20},
    "slo": {"ttft": "1s"},
    "hardware": {"gpus": ["L4"], "gpusPerReplica": 1},
    "engine": {
        "maxModelLen": 8192,
        "maxNumSeqs": 64,
        "maxNumBatchedTokens": 2048,
        "gpuMemoryUtilization": 0.9,
        "quantization": "int8",
        "prefixCaching": True,
        "speculative": {"method": "ngram", "tokens": 4},
        "image": "engine:1",
        "extraArgs": ["--seed=1"],
    },
    "autoscaling": {"minReplicas": 1, "maxReplicas": 8, "headroom": 1, "scaleDownDelay": "1m"},
    "replicas": 3,
    "modelCache": {"claimName": "models"},
    "pod": {
        "labels": {"a": "b"},
        "env": [{"name": "A", "value": "b", "valueFrom": {}}],
        "resources": {"limits": {"cpu": 1}},
        "volumes": [{}],
        "tolerations": [{"effect": "NoSchedule", "tolerationSeconds": 5}],
        "affinity": {},
    },
}


def dry_run(cluster, folder, manifests):
    for index, manifest in enumerate(manifests):
        (folder / f"manifest-{index}.yaml").write_bytes(as_bytes(manifest))
    files = [f"--filename={file}" for file in folder.glob("manifest-*.yaml")]
    return cluster.kubectl("apply", "--dry-run=server", *files, check=False)


def test_the_api_server_takes_what_plan_takes(cluster, tmp_path):
    result = dry_run(cluster, tmp_path, SAME.values())
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("fault", REFUSED)
def test_the_api_server_refuses_what_plan_refuses(cluster, tmp_path, fault):
    assert dry_run(cluster, tmp_path, [REFUSED[fault][0]]).returncode != 0


def mutations(value):
    """The value with one of its parts, or itself, replaced by each odd one."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        yield from ({**value, key: other} for key in value for other in mutations(value[key]))
    elif isinstance(value, list):
        yield from ([other, *value[1:]] for other in mutations(value[0]))


@pytest.mark.slow
def test_the_verdicts_agree_on_any_field_with_any_odd_value(cluster):
    specs = [
        *mutations(EVERY_FIELD),
        *mutations({"model": "a/b", "hardware": {"cpu": {"cores": 1, "memory": "1Gi"}}}),
    ]
    manifests = [
        json.dumps(
            {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": f"case-{index}"}, "spec": spec}
        )
        for index, spec in enumerate(specs)
    ]
    result = cluster.kubectl(
        "create", "--dry-run=server", "-o=name", "-f-", stdin="\n".join(manifests), check=False
    )
    taken = {line.partition("/")[2] for line in result.stdout.splitlines()}

    def plan_takes(manifest):
        try:
            return bool(parse_services(manifest.encode()))
        except ValueError:
            return False

    assert len(taken) > 100
    assert [m for index, m in enumerate(manifests) if plan_takes(m) != (f"case-{index}" in taken)] == []


def test_the_api_server_takes_what_render_prints(cluster, run, tmp_path):
    result = dry_run(cluster, tmp_path, [run("render", CLEAN).stdout])
    assert result.returncode == 0, result.stderr


def test_cluster_plans_around_other_pods_but_not_the_services_own(cluster, tmp_path, request):
    request.addfinalizer(lambda: cluster.kubectl("delete", "nodes,pods", "--all", "--force"))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))

    def planned_card():
        command = [Path(sys.executable).with_name("modelfleet"), "plan", "-", "--cluster", "-o", "json"]
        result = subprocess.run(
            [*command, "--model-config", tmp_path / "config.json"],
            input=changed("[H100]", "[B200, H100, L40S]"),
            capture_output=True,
            text=True,
            env={key: value for key, value in os.environ.items() if not key.startswith("KUBERNETES_")}
            | cluster.environment(),
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["gpu"]

    for name, product in (("a", "NVIDIA-H100-80GB-HBM3"), ("b", "NVIDIA-L40S")):
        cluster.apply({"apiVersion": "v1", "kind": "Node", **node(name, product)})
    cluster.kubectl("taint", "nodes", "--all", "node.kubernetes.io/not-ready-")
    container = {"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    spec = {"nodeName": "a", "containers": [container]}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "tenant"}, "spec": spec})
    assert planned_card() == "L40S"
    cluster.kubectl("label", "pod/tenant", "modelfleet.dev/service=chat")
    assert planned_card() == "H100"
