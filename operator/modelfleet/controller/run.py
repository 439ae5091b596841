"""Starts the operator's parts and ends them together."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import kopf
from aiohttp import web
from kopf._core.engines.peering import Identity
from kubernetes.aio.config import ConfigException

from modelfleet.controller import kinds
from modelfleet.controller.kube import ApiError, Kube, connect
from modelfleet.controller.monitor import Monitor
from modelfleet.controller.queue import WorkQueue
from modelfleet.controller.reconciler import Reconciler
from modelfleet.controller.watches import keep_resyncing, watch_handlers, watch_settings
from modelfleet.settings import Settings

_WORKERS = 8
_STUCK_SECONDS = 600
_CRD_WAIT_SECONDS = 10

log = logging.getLogger(__name__)


class CannotStart(Exception):
    pass


async def run_operator(settings: Settings, health_port: int | None) -> None:
    try:
        async with connect() as kube:
            await _check_access(kube)
            await _operate(kube, settings, health_port)
    except ConfigException as error:
        raise CannotStart(f"no cluster to log in to ({error}). Set KUBECONFIG.") from error


async def _operate(kube: Kube, settings: Settings, health_port: int | None) -> None:
    queue = WorkQueue()
    scraper = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
    )
    async with scraper, _health_server(queue, health_port), asyncio.TaskGroup() as group:
        monitor = Monitor(scraper, queue.add, kube, settings)
        reconciler = Reconciler(kube, monitor, settings)
        tasks = [group.create_task(queue.serve(reconciler.reconcile)) for _ in range(_WORKERS)]
        tasks.append(group.create_task(keep_resyncing(kube, queue, reconciler)))

        # Before kopf's own ending, which would wait for tasks that it does not know.
        async def stop(**_: Any) -> None:
            for task in tasks:
                task.cancel()
            monitor.stop()

        registry = watch_handlers(queue, reconciler)
        kopf.on.cleanup(registry=registry)(stop)
        log.info("watching InferenceServices in every namespace")
        await kopf.operator(
            registry=registry,
            settings=watch_settings(),
            clusterwide=True,
            standalone=True,
            # kopf would look up the user's name, which a pod's user id does not have.
            identity=Identity("modelfleet"),
        )
        await stop()


async def _check_access(kube: Kube) -> None:
    """kopf looks for the CRD once, and without it would run for ever and watch nothing."""
    for _ in range(_CRD_WAIT_SECONDS):
        try:
            await anext(kube.each(kinds.INFERENCE_SERVICES, metadata_only=True), None)
            return
        except ApiError as error:
            if error.status != 404:
                raise CannotStart(f"cannot list InferenceServices: {error}") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise CannotStart(f"the API server does not answer: {error or 'timed out'}") from error
        await asyncio.sleep(1)
    raise CannotStart("the CRD is not installed. Run: modelfleet crd | kubectl apply --server-side -f -")


@asynccontextmanager
async def _health_server(queue: WorkQueue, port: int | None) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        if queue.longest_running_seconds() > _STUCK_SECONDS:
            return web.Response(status=500, text="a reconcile is stuck\n")
        return web.Response(text="ok\n")

    app = web.Application()
    app.router.add_get("/healthz", health)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        if port is not None:
            await web.TCPSite(runner, port=port).start()
        yield
    finally:
        await runner.cleanup()
