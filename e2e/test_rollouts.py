"""One service goes through good and bad changes while a client keeps asking."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from e2e.cluster.mirror import add_degraded_copy, mirror_directory
from e2e.service import PATIENCE_SECONDS, SMOLLM, on_cpu

DEGRADED = "stand-in/smollm-degraded"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Germany": "Berlin"}
CASES = "prompt,expected,max_tokens\n" + "".join(
    f"What is the capital of {country}?,{city},12\n" for country, city in CAPITALS.items()
)
GATE = {"configMapRef": {"name": "evals", "key": "cases.csv"}, "maxScoreDrop": 0.25}


@contextmanager
def every_answer_right(service):
    ending, deadline = Event(), time.monotonic() + 3 * PATIENCE_SECONDS

    def ask():
        answers = []
        while not ending.wait(0.3) and time.monotonic() < deadline:
            answers.append(service.ask("What is the capital of France?"))
        return answers

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(ask)
        try:
            yield
        finally:
            ending.set()
    assert {"Paris" in answer for answer in asking.result()} == {True}


def wait_for_undoing(service):
    service.wait_for("RolledBack", lambda: service.status()["state"] == "RolledBack")
    return service.condition("Stalled")["message"]


def test_the_gate_turns_back_a_degraded_model_and_passes_a_quantised_one_with_no_failed_request(
    service_named,
):
    add_degraded_copy(DEGRADED, SMOLLM, mirror_directory())
    service = service_named("chat")
    service.kubectl("create", "configmap", "evals", f"--from-literal=cases.csv={CASES}")
    service.apply(on_cpu(replicas=1, qualityGate=GATE)).wait_until_it_answers()
    (first,) = service.pod_names()

    with every_answer_right(service):
        service.change(model=DEGRADED)
        assert "failed the quality gate" in wait_for_undoing(service)
        assert first in service.pod_names()

        service.change(model=SMOLLM, engine={"quantization": "int8"})
        service.wait_for("the old replica to go", lambda: first not in service.pod_names())

    assert service.status()["state"] == "Ready"
    assert "On 5 cases" in service.event_messages("GatePassed")[0]
    assert "capital" not in str(service.status()) + str(service.events())


@pytest.mark.slow
def test_a_revision_that_crashes_is_undone_and_shows_the_end_of_its_log(service_named):
    service = service_named("chat").apply(on_cpu(replicas=1)).wait_until_it_answers()
    with every_answer_right(service):
        service.change(engine={"extraArgs": ["--no-such-flag"]})
        assert "--no-such-flag" in wait_for_undoing(service)
