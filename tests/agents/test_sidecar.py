"""The sidecar, beside a stand-in engine. e2e/test_runtimes.py has it beside the real ones."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest

from e2e.cluster.host import wait_for
from modelfleet.agents.engines import Unservable
from modelfleet.agents.sidecar import Sidecar


class StandIn:
    def __init__(self, loaded=True, requests=0):
        self.loaded, self.requests, self.fault, self.loads = loaded, requests, None, 0

    def load(self):
        self.loads += 1
        if self.loads > 2:
            raise Unservable("it has been enough")
        self.loaded = True

    def is_loaded(self):
        return self.loaded

    def is_drained(self):
        if self.fault:
            raise self.fault
        return not self.requests


@contextmanager
def running_sidecar(engine, drain_seconds=60):
    with Sidecar(("127.0.0.1", 0), engine, 0, drain_seconds) as sidecar, ThreadPoolExecutor() as threads:
        threading.Thread(target=sidecar.serve_forever, args=(0.01,)).start()

        def get(path):
            connection = HTTPConnection(*sidecar.server_address, timeout=90)
            connection.request("GET", path)
            return connection.getresponse().status

        try:
            yield sidecar, lambda path: threads.submit(get, path), threads
        finally:
            sidecar.shutdown()


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    for name in ("_WATCH_SECONDS", "_DRAIN_POLL_SECONDS"):
        monkeypatch.setattr(f"modelfleet.agents.sidecar.{name}", 0.01)


def test_sigterm_is_held_back_while_a_request_runs_or_the_engine_is_too_busy_to_say():
    engine = StandIn(requests=1)
    with running_sidecar(engine) as (_, get, _):
        drain = get("/drain")
        assert wait([drain], 0.1).not_done
        engine.fault, engine.requests = TimeoutError(), 0
        assert wait([drain], 0.1).not_done
        engine.fault = None
        assert drain.result() == 200


@pytest.mark.parametrize(("fault", "drain_seconds"), [(ConnectionRefusedError(), 600), (None, 0.05)])
def test_a_drain_ends_with_the_engine_or_at_its_deadline(fault, drain_seconds):
    engine = StandIn(requests=1)
    engine.fault = fault
    with running_sidecar(engine, drain_seconds) as (_, get, _):
        assert get("/drain").result() == 200


def test_the_model_is_loaded_again_after_a_restart_and_a_refusal_ends_the_sidecar():
    engine = StandIn(loaded=False)
    with running_sidecar(engine) as (sidecar, get, threads):
        assert get("/ready").result() == 503
        keeping = threads.submit(sidecar.keep_loaded)
        for _ in range(2):
            wait_for("the model", lambda: get("/ready").result() == 200, 60, 0.01)
            engine.loaded = False
        with pytest.raises(Unservable):
            keeping.result()
