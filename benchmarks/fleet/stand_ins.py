"""Pods as the workload controllers and a kubelet would leave them. No container runs."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager

from aiohttp import web

from modelfleet.api import kinds
from modelfleet.api.base import Json
from modelfleet.kube.client import Kube
from tests.controller.harness import report_of
from tests.controller.kubelet import status_for
from tests.controller.stand_in_pods import gauges
from tests.models import SMOLLM

_REPORT = report_of(SMOLLM)
_AT_ONCE = 8


async def in_parallel(calls: Iterable[Awaitable[object]]) -> None:
    shared = iter(calls)

    async def work() -> None:
        for call in shared:
            await call

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))


async def finish_job(kube: Kube, job: Json) -> None:
    await _run_pod(kube, job, "batch/v1", "Job", {})


async def start_replica(kube: Kube, deployment: Json, port: int) -> None:
    deployment["spec"]["template"]["spec"]["containers"][0]["ports"][0]["containerPort"] = port
    await _run_pod(kube, deployment, "apps/v1", "Deployment", {"podIP": "127.0.0.1"})
    meta, counts = deployment["metadata"], {"replicas": 1, "readyReplicas": 1}
    await kube.merge(kinds.DEPLOYMENTS, meta["namespace"], f"{meta['name']}/status", {"status": counts})


async def _run_pod(kube: Kube, owner: Json, api_version: str, kind: str, status: Json) -> None:
    namespace, name, uid = (owner["metadata"][key] for key in ("namespace", "name", "uid"))
    pod = owner["spec"]["template"]
    reference = {"apiVersion": api_version, "kind": kind, "name": name, "uid": uid}
    pod["metadata"] |= {"namespace": namespace, "name": name, "ownerReferences": [reference]}
    await kube.create(kinds.PODS, pod)
    await kube.merge(kinds.PODS, namespace, f"{name}/status", {"status": status_for(pod, _REPORT) | status})


@asynccontextmanager
async def engine_ports() -> AsyncIterator[tuple[int, int]]:
    """One that answers as an idle engine, and one that takes a connection and says nothing."""

    async def idle(_: web.BaseRequest) -> web.Response:
        return web.Response(text=gauges())

    runner = web.ServerRunner(web.Server(idle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    try:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            yield runner.addresses[0][1], silent.getsockname()[1]
    finally:
        await runner.cleanup()
