"""The pod's `/metrics` is a stand-in on a loopback address; `e2e/` scales real engines."""

import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.controller.harness import ON_CPU, revision_of


class Metrics(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def engine():
    if sys.platform != "linux":
        pytest.skip("only Linux answers on all of 127.0.0.0/8")
    address = f"127.77.{os.getpid() // 250 % 250}.{os.getpid() % 250 + 1}"
    with ThreadingHTTPServer((address, 8000), Metrics) as server:
        server.text = ""
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def gauges(waiting, kv):
    return (
        f"vllm:num_requests_waiting {waiting}\nvllm:kv_cache_usage_perc {kv}\n"
        'vllm:cache_config_info{kv_cache_size_tokens="16"} 1\n'
    )


def test_replicas_follow_the_scraped_load_and_each_change_has_an_event(namespace, engine):
    autoscaling = {"minReplicas": 1, "maxReplicas": 3, "headroom": 0, "scaleDownDelay": "3s"}
    engine.text = gauges(0, 0.95)
    name = revision_of(namespace.serve(ON_CPU | {"autoscaling": autoscaling}, podIP=engine.server_address[0]))

    def scaled_to(count):
        status = namespace.status_when(lambda status: status["scaling"]["desiredReplicas"] == count)
        assert namespace.replicas() == {name: count}
        return status

    status = scaled_to(2)
    assert "KV cache at 95%" in status["scaling"]["message"]
    assert status["measured"]["kvCacheTokens"] == 16
    assert "warning" in status["measured"]

    engine.text = gauges(100, 0.1)
    assert "maximum of 3" in scaled_to(3)["scaling"]["message"]
    engine.text = '{"waiting": 0}'
    namespace.status_when(lambda status: status["scaling"]["reason"] == "LoadUnknown")
    scaled_to(3)
    engine.text = gauges(0, 0)
    scaled_to(1)

    events = namespace.items("events", "--field-selector=involvedObject.kind=InferenceService")
    assert {"KVUtilization", "QueueLength", "KVCacheShort"} <= {event["reason"] for event in events}
