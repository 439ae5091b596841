"""A real Prometheus and the real HPA controller. The engine and the metrics adapter are stand-ins."""

import json
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from e2e.cluster.control_plane import controller_manager_command
from e2e.cluster.host import free_ports, wait_for
from e2e.cluster.tools import tool
from modelfleet.decide.load_watch import ScrapeTarget
from modelfleet.runtimes.vllm_dialect import METRICS
from modelfleet.telemetry.prometheus import PrometheusClient, fleet_query
from tests.controller.harness import ON_CPU
from tests.controller.stand_in_pods import answering, gauges
from tests.controller.test_scaling import event_message, scaled_to

EXTERNAL = "external.metrics.k8s.io/v1beta1"


@contextmanager
def running(command, log):
    with log.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def prometheus(directory, port, address, **jobs):
    """Each job scrapes the address, and gives its series these labels."""
    configs = [
        {"job_name": name, "static_configs": [{"targets": [f"{address}:8000"], "labels": labels}]}
        for name, labels in jobs.items()
    ]
    config = directory / "prometheus.yaml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": configs}))
    flags = f"--config.file={config}", f"--storage.tsdb.path={directory}/data"
    return running([tool("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"], directory / "log")


async def test_prometheus_gives_gauges_and_rates_once_though_two_jobs_scrape_the_pod(tmp_path):
    class Counting:
        """Each scrape finds more tokens, a quarter of the prompts' from the cache."""

        scrapes = 0

        def encode(self):
            self.scrapes += 1
            counts = {"prompt_tokens": 400, "prefix_cache_hits": 100, "generation_tokens": 60}
            totals = "".join(f"vllm:{name}_total {n * self.scrapes}\n" for name, n in counts.items())
            info = 'vllm:cache_config_info{kv_cache_size_tokens="640"} 1\n'
            flood = "".join(f'vllm:gpu_cache_usage_perc{{n="{n}"}} 1\n' for n in range(1001))
            return (gauges(3, 2, 0.5) + totals + info + flood).encode()

    (port,), labels = free_ports(1), {"namespace": "team", "pod": "chat-1"}
    with answering(Counting()) as engine, prometheus(tmp_path, port, engine.address, a=labels, b=labels):
        reader, endpoint = (
            PrometheusClient(f"http://127.0.0.1:{port}/"),
            ScrapeTarget("r", "chat-1", "", "", METRICS),
        )
        wait_for("three scrapes by each job", lambda: engine.reads > 6, 120)
        series = await reader.read([METRICS])
        names = {one.name for one in await reader.query(fleet_query([METRICS]))}
    assert ("vllm:kv_cache_usage_perc" in names, "vllm:gpu_cache_usage_perc" in names) == (True, False)
    load = series.load("team", endpoint)
    assert (load.waiting, load.running, load.kv_utilization, load.kv_cache_tokens) == (3, 2, 0.5, 640)
    assert load.rates.prefilled > 0
    assert [3 * load.rates.cached, 5 * load.rates.generated] == pytest.approx([load.rates.prefilled] * 2)
    assert series.load("other", endpoint) is None
    assert await reader.read([METRICS]) is None


@pytest.mark.slow
def test_replicas_follow_prometheus_and_are_held_while_it_is_down(namespace, operator, tmp_path):
    (port,) = free_ports(1)
    operator.stop()
    operator.start(prometheus={"url": f"http://127.0.0.1:{port}"})
    try:
        with answering(gauges(kv=0.95)) as engine:
            autoscaling = {"maxReplicas": 2, "scaleDownDelay": "1s"}
            namespace.serve(ON_CPU | {"autoscaling": autoscaling}, podIP=engine.address)
            assert engine.reads == 0
            with prometheus(tmp_path, port, engine.address, engines={}):
                assert "KV cache at 95%" in scaled_to(namespace, 2)["scaling"]["message"]
                namespace.status_when(lambda status: "prometheus" in status["scaling"].get("signals", []))

            engine.text = gauges()
            blind = namespace.status_when(lambda status: status["scaling"]["reason"] == "LoadUnknown")
            assert blind["scaling"]["desiredReplicas"] == 2
            assert "Prometheus does not answer" in blind["scaling"]["message"]

            with prometheus(tmp_path, port, engine.address, engines={}):
                assert scaled_to(namespace, 1)["scaling"]["reason"] == "LowLoad"
    finally:
        operator.stop()
        operator.start()


class _Adapter(BaseHTTPRequestHandler):
    """The external metrics API, through which KEDA too feeds an HPA."""

    def do_GET(self):
        item = {
            "metricName": "waiting",
            "timestamp": "2026-01-01T00:00:00Z",
            "value": str(self.server.waiting),
        }
        if "/namespaces/" in self.path:
            body = {"kind": "ExternalMetricValueList", "apiVersion": EXTERNAL, "items": [item]}
        elif self.path.partition("?")[0].endswith(EXTERNAL):
            resource = {
                "name": "waiting",
                "namespaced": True,
                "kind": "ExternalMetricValueList",
                "verbs": ["get"],
            }
            body = {"kind": "APIResourceList", "groupVersion": EXTERNAL, "resources": [resource]}
        else:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def adapter(cluster, namespace):
    credentials, (group, version) = cluster.kubeconfig.parent / "credentials", EXTERNAL.split("/")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(credentials / "api.crt", credentials / "api.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Adapter) as server:
        server.socket, server.waiting = tls.wrap_socket(server.socket, server_side=True), 0
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            namespace.kubectl("create", "service", "externalname", "adapter", "--external-name=localhost")
            service = {"namespace": namespace.name, "name": "adapter", "port": server.server_address[1]}
            spec = {"group": group, "version": version, "service": service, "insecureSkipTLSVerify": True}
            cluster.apply(
                {
                    "apiVersion": "apiregistration.k8s.io/v1",
                    "kind": "APIService",
                    "metadata": {"name": f"{version}.{group}"},
                    "spec": spec | {"groupPriorityMinimum": 100, "versionPriority": 100},
                }
            )
            yield server
        finally:
            cluster.kubectl("delete", "--ignore-not-found", f"apiservice/{version}.{group}")
            server.shutdown()


def test_an_hpa_drives_the_scale_subresource_and_the_operator_does_not_fight_it(
    cluster, namespace, adapter, tmp_path
):
    command = [
        *controller_manager_command(cluster.kubeconfig.parent / "credentials", cluster.kubeconfig),
        "--controllers=horizontalpodautoscaling",
        "--horizontal-pod-autoscaler-sync-period=1s",
        "--horizontal-pod-autoscaler-downscale-stabilization=0s",
    ]
    metric = {"metric": {"name": "waiting"}, "target": {"type": "AverageValue", "averageValue": "5"}}
    hpa = {
        "scaleTargetRef": {
            "apiVersion": "modelfleet.dev/v1alpha1",
            "kind": "InferenceService",
            "name": "chat",
        },
        "maxReplicas": 9,
        "metrics": [{"type": "External", "external": metric}],
    }
    with answering(gauges(waiting=500, kv=1)) as engine, running(command, tmp_path / "log"):
        namespace.serve(ON_CPU | {"replicas": 1, "autoscaling": {"maxReplicas": 2}}, podIP=engine.address)
        meta = {"name": "chat", "namespace": namespace.name}
        cluster.apply(
            {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": meta, "spec": hpa}
        )
        for waiting, count in ((20, 4), (5, 1)):
            adapter.waiting = waiting
            assert scaled_to(namespace, count)["scaling"]["reason"] == "FixedReplicas"
            assert list(namespace.replicas().values()) == [count]
        assert "Scaled from" in event_message(namespace, "FixedReplicas")
