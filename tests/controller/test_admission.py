import json

import pytest

from tests.api.cases import ACCEPTED, MODEL, REFUSED


def dry_run(cluster, spec):
    manifest = {
        "apiVersion": "modelfleet.dev/v1alpha1",
        "kind": "InferenceService",
        "metadata": {"name": "chat"},
        "spec": spec,
    }
    return cluster.kubectl(
        "apply", "--dry-run=server", "-o=json", "-f-", stdin=json.dumps(manifest), check=False
    )


@pytest.mark.parametrize("spec", ACCEPTED)
def test_the_api_server_takes_a_sound_spec(cluster, spec):
    result = dry_run(cluster, spec)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("spec", "words"), [*REFUSED, (MODEL | {"runtime": "vlm"}, "vllm")])
def test_the_api_server_refuses_a_faulty_spec_by_name(cluster, spec, words):
    result = dry_run(cluster, spec)
    assert result.returncode != 0
    assert words in result.stderr


def test_the_api_server_adds_nothing_to_a_spec(cluster):
    stored = json.loads(dry_run(cluster, MODEL).stdout)
    assert stored["spec"] == MODEL


@pytest.mark.parametrize(
    "request_", ["get secrets", "patch inferenceservices", "create pods", "delete services"]
)
def test_the_operator_may_not(cluster, request_):
    account = "--as=system:serviceaccount:default:modelfleet-operator"
    assert cluster.kubectl("auth", "can-i", *request_.split(), account, check=False).stdout.strip() == "no"
