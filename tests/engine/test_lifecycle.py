import sys

import openai
import pytest

from tests.engine.servers import serving, start_stream, wait_for

# A stand-in for a fault in the kernels, which no input can cause.
BROKEN_BACKEND = """
from modelfleet_engine.backends.native.backend import NativeBackend
from modelfleet_engine.cli import main
NativeBackend.step = lambda self, chunks: 1 / 0
main()
"""
STUCK_BACKEND = """
import time
from modelfleet_engine.backends.native.backend import NativeBackend
from modelfleet_engine.cli import main
from modelfleet_engine.server import engine
NativeBackend.step = lambda self, chunks: time.sleep(600)
engine.STUCK_STEP_SECONDS = 0.1
main()
"""


def test_sigterm_lets_running_and_queued_requests_finish(tiny_llama):
    with serving(tiny_llama, "--max-num-seqs=2") as server:
        running = start_stream(server, max_tokens=3000)
        blockers = [start_stream(server), start_stream(server)]
        queued = start_stream(server, max_tokens=50)

        server.process.terminate()

        wait_for(lambda: server.fetch("/health")[0] == 503)
        assert server.metric("num_requests_waiting") >= 1
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            start_stream(server)
        for stream in blockers:
            stream.close()
        assert [list(stream)[-1].usage.completion_tokens for stream in (running, queued)] == [3000, 50]
        assert server.process.wait(60) == 0


def test_a_request_that_outlasts_the_shutdown_timeout_is_told_so(tiny_llama):
    with serving(tiny_llama, "--shutdown-timeout=0.2") as server:
        stream = start_stream(server)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shut down before this request finished"):
            list(stream)
        assert server.process.wait(60) == 0


def test_a_dead_model_loop_fails_its_requests_and_the_process(tiny_llama):
    with serving(tiny_llama, command=[sys.executable, "-c", BROKEN_BACKEND]) as server:
        with pytest.raises(openai.InternalServerError, match="model loop failed"):
            server.client.completions.create(model="test", prompt="a")
        assert server.process.wait(60) == 1


def test_a_stuck_model_loop_fails_the_health_check(tiny_llama):
    with serving(tiny_llama, command=[sys.executable, "-c", STUCK_BACKEND]) as server:
        assert server.fetch("/health")[0] == 200
        with start_stream(server):
            wait_for(lambda: server.fetch("/health")[0] == 503)
