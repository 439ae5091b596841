"""Real requests of a known length, each of which must reach its last token."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

from openai import Stream
from openai.types import Completion

from e2e.service import PATIENCE_SECONDS, Service

RUNNING = "vllm:num_requests_running"
# More than a test has time to generate, and the engine settings that allow so many.
ENDLESS_TOKENS = 8000
ROOMY = {"maxModelLen": 8192, "maxNumSeqs": 8}

_PLAIN_TOKENS = range(1000, 40_000)


def open_stream(service: Service, prompt_tokens: int, output_tokens: int) -> Stream[Completion]:
    return service.openai.completions.create(
        model=service.name,
        # Equal prompts would share one replica, and their pages on it.
        prompt=random.choices(_PLAIN_TOKENS, k=prompt_tokens),
        max_tokens=output_tokens,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )


def open_a_stream_on_each_pod(service: Service, output_tokens: int) -> dict[str, Stream[Completion]]:
    """By pod. Two gateway pods may choose the same replica, so a stream beside another is dropped."""
    pods = service.pod_names()
    streams: dict[str, Stream[Completion]] = {}

    def running_once_settled() -> dict[str, float] | None:
        counts = {pod: service.gauge(pod, RUNNING) for pod in pods}
        return counts if sum(counts.values()) == len(streams) + 1 else None

    for _ in range(40):
        stream = open_stream(service, 4, output_tokens)
        counts = service.wait_for("the streams to run", running_once_settled)
        (pod,) = (pod for pod in pods if counts[pod] > (pod in streams))
        if streams.setdefault(pod, stream) is not stream:
            stream.close()
        if len(streams) == len(pods):
            return streams
    raise AssertionError("The gateway never sent a request to the second pod")


def read_to_the_end(stream: Stream[Completion], output_tokens: int) -> None:
    chunks = list(stream)
    reasons = [choice.finish_reason for chunk in chunks for choice in chunk.choices if choice.finish_reason]
    usage = chunks[-1].usage if chunks else None
    if reasons != ["length"] or usage is None or usage.completion_tokens != output_tokens:
        raise AssertionError(f"A stream of {output_tokens} tokens was cut: it ended with {reasons}, {usage}")


def steady_load(
    service: Service, *, clients: int, prompt_tokens: int, output_tokens: int
) -> AbstractContextManager[None]:
    return repeating(
        lambda: read_to_the_end(open_stream(service, prompt_tokens, output_tokens), output_tokens), clients
    )


@contextmanager
def repeating(request: Callable[[], None], clients: int) -> Iterator[None]:
    """Keep a request in flight for each client. Leaving the block lets them finish, and checks them all."""
    ending = threading.Event()
    deadline = time.monotonic() + PATIENCE_SECONDS

    def client() -> None:
        while not ending.is_set() and time.monotonic() < deadline:
            request()

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client) for _ in range(clients)]
        try:
            yield
        finally:
            ending.set()
            for outcome in running:
                outcome.result()


def remove_a_pod_in_mid_stream(
    service: Service, output_tokens: int
) -> tuple[dict[str, Stream[Completion]], str]:
    """Scale two pods down to one. Return each pod's open stream, and the pod that is leaving."""
    # The default delay has kept both pods. Whichever goes when it is shortened has a stream.
    streams = open_a_stream_on_each_pod(service, output_tokens)
    service.change(autoscaling={"scaleDownDelay": "1s"})
    (leaving,) = service.wait_for(
        "a pod to be removed",
        lambda: [
            p["metadata"]["name"] for p in service.engine_pods() if "deletionTimestamp" in p["metadata"]
        ],
    )
    return streams, leaving
