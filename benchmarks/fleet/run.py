"""Takes one fleet from nothing to settled, and measures each stage."""

import asyncio
import json
import re
import signal
import statistics
import subprocess
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.fleet.stand_ins import engine_ports, finish_job, in_parallel, start_replica
from e2e.cluster.client import Client
from e2e.cluster.host import free_ports, peak_resident_bytes
from e2e.cluster.tools import tool
from modelfleet.api import kinds
from modelfleet.api.base import Json
from modelfleet.kube.client import Kube, connect
from tests.controller.harness import ON_CPU, Namespace, Operator

_NAMESPACE = "fleet"
_MODELS = 5
_EDITS = 200
_SCRAPE_EVERY_SECONDS = 5
_SETTLED_SECONDS = 130  # Longer than the period of the operator's resync.
_PATIENCE_SECONDS = 1200
_CHILDREN = "controllerrevisions,services,deployments,poddisruptionbudgets"


@dataclass(frozen=True)
class Figures:
    converge_seconds: float
    kubectl_seconds: float
    peak_bytes: int
    settled_writes: int
    settled_reads: int
    edit_p99_seconds: float
    scrape_seconds: float
    takeover_seconds: float


async def measure(cluster: Client, directory: Path, services: int) -> Figures:
    namespace, operator, standby = Namespace(cluster, _NAMESPACE), *_operators(cluster, directory)
    (metrics_port,) = free_ports(1)
    operator.arguments = [f"--health-port={metrics_port}"]
    async with connect(cluster.kubeconfig) as kube, engine_ports() as ports, _running(operator, "watching"):
        converge_seconds, jobs = await _converge(cluster, kube, operator, services)
        kubectl_seconds = _apply_copies(cluster, jobs + namespace.items(_CHILDREN))

        # A tenth of the pods hang on every scrape.
        deployments = await kube.list(kinds.DEPLOYMENTS, _NAMESPACE)
        await in_parallel(start_replica(kube, d, ports[n % 10 == 9]) for n, d in enumerate(deployments))
        async with _watching(cluster, kinds.INFERENCE_SERVICES) as watch:
            await watch.until(services, _has_been_scraped)
        await asyncio.sleep(10)
        scrapes: list[float] = []
        scraping = asyncio.create_task(_keep_scraping(metrics_port, services, scrapes))
        before = await asyncio.to_thread(_requests, cluster)
        await asyncio.sleep(_SETTLED_SECONDS)
        after = await asyncio.to_thread(_requests, cluster)

        async with _watching(cluster, kinds.DEPLOYMENTS) as watch:
            await watch.until(services, lambda _: True)
            edits = sorted([await _edit(kube, watch, n * 7 % services, 2 + n) for n in range(_EDITS)])
            if not scraping.cancel():
                scraping.result()
            peak_bytes = peak_resident_bytes(operator.process.pid)
            async with _running(standby, "holds the Lease"):
                operator.process.kill()
                takeover_seconds = await _seconds_until_logged(standby, "watching")
                await _edit(kube, watch, 0, 1)
    return Figures(
        converge_seconds=converge_seconds,
        kubectl_seconds=kubectl_seconds,
        peak_bytes=peak_bytes,
        settled_writes=after[0] - before[0],
        settled_reads=after[1] - before[1],
        edit_p99_seconds=edits[len(edits) * 99 // 100],
        scrape_seconds=statistics.median(scrapes),
        takeover_seconds=takeover_seconds,
    )


async def _keep_scraping(port: int, services: int, seconds: list[float]) -> None:
    """Scrape the operator as Prometheus would, and add the time of each scrape to `seconds`."""
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        while True:
            started = time.monotonic()
            async with session.get(f"http://127.0.0.1:{port}/metrics") as response:
                page = await response.text()
            seconds.append(time.monotonic() - started)
            assert page.count("\nmodelfleet_service_ready_replicas{") == services
            await asyncio.sleep(_SCRAPE_EVERY_SECONDS)


class _Watch:
    def __init__(self, lines: asyncio.StreamReader) -> None:
        self._lines = lines

    async def until(self, count: int, holds: Callable[[Json], bool]) -> None:
        names = set()
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while len(names) < count:
                if holds(item := json.loads(await self._lines.readline())["object"]):
                    names.add(item["metadata"]["name"])


@asynccontextmanager
async def _watching(cluster: Client, kind: kinds.Kind) -> AsyncIterator[_Watch]:
    process = await asyncio.create_subprocess_exec(
        *(tool("kubectl"), "get", "--raw", f"{kind.path(_NAMESPACE)}?watch=true&resourceVersion=0"),
        env=cluster.environment(),
        stdout=subprocess.PIPE,
        limit=2**26,
    )
    assert process.stdout
    try:
        yield _Watch(process.stdout)
    finally:
        process.kill()
        await process.communicate()


def _has_been_scraped(resource: Json) -> bool:
    scaling = resource["status"]["scaling"]
    return "queue" in scaling.get("signals", []) or scaling["reason"] == "LoadUnknown"


def _operators(cluster: Client, directory: Path) -> list[Operator]:
    for name in ("leader", "standby"):
        (directory / name).mkdir()
    return [Operator(cluster, directory / name) for name in ("leader", "standby")]


@asynccontextmanager
async def _running(operator: Operator, greeting: str) -> AsyncIterator[None]:
    operator.start()
    try:
        await _seconds_until_logged(operator, greeting)
        await asyncio.sleep(2)
        yield
    finally:
        operator.process.kill()
        operator.process.wait()


async def _seconds_until_logged(operator: Operator, words: str) -> float:
    started = time.monotonic()
    while words not in (log := operator.log.read_text()):
        if operator.process.poll() is not None or time.monotonic() > started + _PATIENCE_SECONDS:
            raise SystemExit(f"The operator never said {words!r}:\n{log}")
        await asyncio.sleep(0.1)
    return time.monotonic() - started


async def _converge(
    cluster: Client, kube: Kube, operator: Operator, services: int
) -> tuple[float, list[Json]]:
    """The operator is frozen, and the clock stopped, while the resources are made and the Jobs finish."""
    async with _watching(cluster, kinds.INFERENCE_SERVICES) as watch:

        async def seconds_until(state: str) -> float:
            started = time.monotonic()
            operator.process.send_signal(signal.SIGCONT)
            await watch.until(services, lambda item: item["status"].get("state") == state)
            return time.monotonic() - started

        operator.process.send_signal(signal.SIGSTOP)
        await in_parallel(kube.create(kinds.INFERENCE_SERVICES, _resource(n)) for n in range(services))
        seconds = await seconds_until("Inspecting")
        operator.process.send_signal(signal.SIGSTOP)
        jobs = await kube.list(kinds.JOBS, _NAMESPACE)
        await in_parallel(finish_job(kube, json.loads(json.dumps(job))) for job in jobs)
        seconds += await seconds_until("Starting")
    started = time.monotonic()
    while await anext(kube.each(kinds.JOBS, _NAMESPACE, metadata_only=True), None):  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    seconds += time.monotonic() - started
    # As the garbage collector would.
    cluster.kubectl("delete", "--raw", kinds.PODS.path(_NAMESPACE))
    return seconds, [job | {"apiVersion": "batch/v1", "kind": "Job"} for job in jobs]


def _resource(number: int) -> Json:
    return {
        "apiVersion": "modelfleet.dev/v1alpha1",
        "kind": "InferenceService",
        "metadata": {"namespace": _NAMESPACE, "name": f"s{number}"},
        "spec": ON_CPU | {"model": f"test/model-{number % _MODELS}"},
    }


def _apply_copies(cluster: Client, children: list[Json]) -> float:
    """Without the label that the operator watches for."""
    Namespace(cluster, "copies")
    for child in children:
        meta = child["metadata"]
        child["metadata"] = {"namespace": "copies", "name": meta["name"], "annotations": meta["annotations"]}
        child.pop("status", None)
        for allotted in ("clusterIP", "clusterIPs"):
            child.get("spec", {}).pop(allotted, None)
        if child["kind"] == "Job":
            child["spec"]["manualSelector"] = True
    text = "\n".join(map(json.dumps, children))
    started = time.monotonic()
    cluster.kubectl("apply", "--server-side", "--filename=-", stdin=text)
    return time.monotonic() - started


def _requests(cluster: Client) -> tuple[int, int]:
    """Writes and reads, as the API server counted them."""
    plurals = {kind.plural for kind in (*kinds.CHILDREN, kinds.INFERENCE_SERVICES, kinds.EVENTS)}
    writes = reads = 0
    text = cluster.kubectl("get", "--raw", "/metrics").stdout
    for family in text_string_to_metric_families(
        "\n".join(re.findall("(?m)^apiserver_request_total.*", text))
    ):
        for sample in family.samples:
            labels: dict[str, Any] = sample.labels
            if labels["resource"] in plurals and labels["verb"] != "WATCH":
                is_read = labels["verb"] in ("GET", "LIST")
                writes += int(sample.value) * (not is_read)
                reads += int(sample.value) * is_read
    return writes, reads


async def _edit(kube: Kube, watch: _Watch, number: int, replicas: int) -> float:
    started = time.monotonic()
    await kube.merge(kinds.INFERENCE_SERVICES, _NAMESPACE, f"s{number}", {"spec": {"replicas": replicas}})
    await watch.until(
        1,
        lambda item: (
            item["metadata"]["name"].startswith(f"s{number}-") and item["spec"]["replicas"] == replicas
        ),
    )
    seconds = time.monotonic() - started
    await asyncio.sleep(0.1)
    return seconds
