from e2e.cluster.demo import EXAMPLE
from e2e.cluster.install import OPERATOR, OPERATOR_NAMESPACE
from e2e.service import SMOLLM

PRINT_USER_AND_MODULES = (
    "import importlib.util, os, sys; print(os.getuid(), *filter(importlib.util.find_spec, sys.argv[1:]))"
)


def test_the_example_streams_an_answer_to_the_openai_client_from_a_lean_pod(service_named):
    smollm = service_named("smollm")
    smollm.kubectl("apply", "--filename", str(EXAMPLE))
    smollm.wait_until_it_answers()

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
