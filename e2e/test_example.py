"""The README's example, started once: it answers, its pods are locked down, and a neighbour can't harm it."""

import pytest

from e2e.cluster.demo import EXAMPLE
from e2e.cluster.install import OPERATOR, OPERATOR_NAMESPACE
from e2e.service import SMOLLM, Service, on_cpu

PRINT_USER_AND_MODULES = (
    "import importlib.util, os, sys; print(os.getuid(), *filter(importlib.util.find_spec, sys.argv[1:]))"
)


@pytest.fixture(scope="module")
def smollm(cluster, module_namespace):
    service = Service(cluster, module_namespace, "smollm")
    service.kubectl("apply", "--filename", str(EXAMPLE))
    return service.wait_until_it_answers()


def test_the_example_streams_an_answer_to_the_openai_client_from_a_lean_pod(smollm):
    choices = [
        chunk.choices[0]
        for chunk in smollm.openai.chat.completions.create(
            model="smollm",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=100,
            stream=True,
        )
    ]

    pieces = [choice.delta.content for choice in choices if choice.delta.content]
    assert len(pieces) > 3
    assert "Paris" in "".join(pieces)
    assert choices[-1].finish_reason == "stop"

    status = smollm.status()
    assert status["url"] == f"http://modelfleet-gateway.{OPERATOR_NAMESPACE}.svc/{smollm.namespace}/v1"
    assert len(status["modelRevision"]) == 40
    assert {"smollm", SMOLLM, "Ready"} <= set(smollm.kubectl("get", "mfs", "--no-headers").split())

    (pod,) = smollm.engine_pods()
    look_inside = ("exec", pod["metadata"]["name"], "--", "python", "-c", PRINT_USER_AND_MODULES)
    assert smollm.kubectl(*look_inside, "numpy", "torch", "modelfleet", "kopf").split() == ["65532", "numpy"]


def test_the_operator_runs_without_root_or_tensor_libraries(cluster):
    look_inside = ("exec", "--namespace", OPERATOR_NAMESPACE, OPERATOR, "--", "python", "-c")

    found = cluster.client.kubectl(
        *look_inside, PRINT_USER_AND_MODULES, "kopf", "numpy", "tokenizers", "torch"
    )

    assert found.stdout.split() == ["65532", "kopf"]


def test_no_pod_can_write_its_root_and_no_engine_has_a_token_and_no_log_has_a_prompt(cluster, smollm):
    assert smollm.ask("Is zugzwang a word?")

    (engine,) = smollm.engine_pods()
    pods = [engine, *cluster.client.get("--namespace", OPERATOR_NAMESPACE, "pods")["items"]]
    for pod in (pod for pod in pods if "deletionTimestamp" not in pod["metadata"]):
        where = ("--namespace", pod["metadata"]["namespace"], pod["metadata"]["name"])
        mounts = cluster.client.kubectl("exec", *where, "--", "cat", "/proc/mounts").stdout
        (root,) = (line.split() for line in mounts.splitlines() if line.split()[1] == "/")
        assert "ro" in root[3].split(",")
        assert ("serviceaccount" in mounts) == (pod is not engine)
        assert "zugzwang" not in cluster.client.kubectl("logs", *where).stdout


def test_an_unknown_model_says_so_while_other_services_carry_on(service_named, smollm):
    unknown = service_named("unknown").apply(on_cpu(model="HuggingFaceTB/no-such-model"))
    stalled = unknown.wait_for("Stalled", lambda: unknown.condition("Stalled"))

    assert stalled["reason"] == "ModelNotFound"
    assert "HuggingFaceTB/no-such-model" in stalled["message"]
    assert "Paris" in smollm.ask("What is the capital of France?")
    assert not unknown.condition("Ready")
    assert not unknown.engine_pods()
