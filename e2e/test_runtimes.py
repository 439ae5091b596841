"""Real llama.cpp and real Ollama in pods, behind the gateway."""

import time

import pytest

from e2e.load import repeating
from e2e.other_runtimes import gguf_smollm, provide_image
from e2e.service import on_cpu

pytestmark = pytest.mark.slow

WELL_PAST_SIGTERM_SECONDS = 20
SIGNALS = {"llamacpp": ["queue", "running", "gateway"], "ollama": ["running", "gateway"]}


def open_stream(service, tokens):
    """Ollama has no `ignore_eos`, so a reward for repeating keeps the model from ending."""
    return service.openai.completions.create(
        model=service.name,
        prompt="one two three " * 30,
        max_tokens=tokens,
        temperature=0,
        presence_penalty=-2,
        stream=True,
        extra_body={"ignore_eos": True},
    )


def finish_reasons(stream):
    return [choice.finish_reason for chunk in stream for choice in chunk.choices if choice.finish_reason]


def load(service, clients):
    def request():
        assert finish_reasons(open_stream(service, 8)) == ["length"]

    return repeating(request, clients)


@pytest.mark.parametrize("runtime", SIGNALS)
def test_it_answers_scales_under_load_and_drains(cluster, service_named, runtime):
    service = service_named(runtime).apply(
        on_cpu(
            model=gguf_smollm()[0],
            runtime=runtime,
            engine={"maxModelLen": 2048, "maxNumSeqs": 2, "image": provide_image(cluster, runtime)},
            autoscaling={"minReplicas": 1, "maxReplicas": 2, "headroom": 0, "targetQueueLength": 2},
        )
    )
    assert "Paris" in service.wait_until_it_answers().ask("What is the capital of France?")
    assert service.openai.responses.create(
        model=runtime, input="Say hello.", max_output_tokens=16
    ).output_text
    service.wait_for("its signals", lambda: service.status()["scaling"].get("signals") == SIGNALS[runtime])
    assert service.status()["scaling"]["desiredReplicas"] == 1

    with load(service, clients=8):
        service.wait_for_ready_replicas(2)
    assert service.event_messages("QueueLength") + service.event_messages("RunningRequests")
    service.change(autoscaling={"scaleDownDelay": "1s"})
    service.wait_for("a replica to go", lambda: len(service.engine_pods()) == 1)
    (pod,) = service.engine_pods()
    containers = pod["status"]["initContainerStatuses"] + pod["status"]["containerStatuses"]
    assert [container["restartCount"] for container in containers] == [0, 0, 0]

    with open_stream(service, 1900) as stream:
        next(stream)
        service.change(replicas=0)
        service.wait_for("its removal", lambda: "deletionTimestamp" in service.engine_pods()[0]["metadata"])
        removed_at = time.monotonic()
        # The whole stream would take minutes on a busy machine. One that is cut ends with no reason.
        next(
            chunk
            for chunk in stream
            if chunk.choices[0].finish_reason or time.monotonic() > removed_at + WELL_PAST_SIGTERM_SECONDS
        )
        assert time.monotonic() - removed_at > 6, "the stream must outlast the pause before SIGTERM"
    service.wait_for("the drained pod to exit", lambda: not service.engine_pods())
