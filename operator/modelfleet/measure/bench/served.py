"""Runs a benchmark against a service in a cluster, reading its replicas through port-forwards."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from datetime import datetime

from modelfleet.api.base import Json
from modelfleet.kube.client import UNREACHABLE, ApiError, Kube
from modelfleet.kube.tunnel import tunnel_to
from modelfleet.measure import cluster
from modelfleet.measure.bench.record import BenchRecord, Objective
from modelfleet.measure.bench.run import BenchTarget
from modelfleet.measure.cluster import LiveService
from modelfleet.measure.errors import MeasureError
from modelfleet.runtimes.base import PORT

_LOOK_SECONDS = 10

Run = Callable[[BenchTarget, Objective], Awaitable[BenchRecord]]


async def name_behind(namespace: str, card: Json) -> str:
    """Name the service behind a gateway's model card, or raise if the kubeconfig is another cluster's."""
    async with cluster.logged_in() as kube, asyncio.timeout(_LOOK_SECONDS):
        service = await cluster.find_service(kube, card["id"], namespace)
        await cluster.engine_pods(kube, service.key)  # Fails now if the user may not list them.
    created = datetime.fromisoformat(service.resource["metadata"]["creationTimestamp"])
    if created.timestamp() != card.get("created"):
        raise MeasureError(f"the kubeconfig's {service.key} is not the one behind this gateway")
    return str(service.key)


async def run_against(name: str, target: BenchTarget, slo: Objective, run: Run) -> BenchRecord:
    """Call `run` with the service's metrics, setup and SLO. What the user stated overrides those."""
    async with cluster.logged_in() as kube, AsyncExitStack() as stack:

        async def reach(pods: list[Json], port: int, path: str) -> list[str]:
            return [(await stack.enter_async_context(tunnel_to(kube, pod, port))).url + path for pod in pods]

        service = await cluster.find_service(kube, name, None)
        pods = list(filter(cluster.is_ready, await cluster.engine_pods(kube, service.key)))
        target = replace(
            target,
            metrics_urls=await reach(pods, PORT, service.metrics_path),
            gpu_metrics_urls=await reach(
                await _exporters(kube, service, pods), cluster.DCGM_PORT, "/metrics"
            ),
            pods=[{"namespace": service.key.namespace, "pod": pod["metadata"]["name"]} for pod in pods],
            setup=target.setup.over(service.setup),
            on_cpu=service.on_cpu,
        )
        record = await run(target, slo.over(service.slo))
        with suppress(ApiError, *UNREACHABLE):  # The record is worth more than this warning.
            now = filter(cluster.is_ready, await cluster.engine_pods(kube, service.key))
            if (after := _uids(list(now))) != _uids(pods):
                record.warnings.append(
                    f"The ready replicas changed during the run ({len(pods)} before, {len(after)} after), "
                    "and new ones were not read. Set spec.replicas to hold them still."
                )
        return record


async def _exporters(kube: Kube, service: LiveService, pods: list[Json]) -> list[Json]:
    if service.on_cpu:
        return []
    nodes = {pod["spec"].get("nodeName") for pod in pods}
    try:
        found = await cluster.ready_pods(kube, cluster.DCGM_SELECTORS)
    except ApiError:
        return []
    return [pod for pod in found if pod["spec"].get("nodeName") in nodes]


def _uids(pods: list[Json]) -> set[str]:
    return {pod["metadata"]["uid"] for pod in pods}
