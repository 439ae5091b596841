"""Makes a scratch copy of a service, sets it to each pair of limits, and always removes it."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from modelfleet.api import kinds
from modelfleet.api.base import Json
from modelfleet.api.identity import ServiceKey
from modelfleet.api.names import child_name
from modelfleet.api.plan import Plan
from modelfleet.kube.client import UNREACHABLE, ApiError, Kube
from modelfleet.kube.tunnel import tunnel_to
from modelfleet.measure.bench.run import BenchTarget
from modelfleet.measure.cluster import LiveService, engine_pods, is_ready
from modelfleet.measure.endpoint import OpenAiEndpoint, list_models
from modelfleet.measure.errors import MeasureError
from modelfleet.measure.tune.copy import LEASE_SECONDS, lease_job, scratch_service
from modelfleet.measure.tune.knee import EngineLimits
from modelfleet.runtimes.base import PORT

_POLL_SECONDS = 1
_RENEW_SECONDS = 60
_REMOVAL_DELAYS_SECONDS = (0, 1, 3, 9)


class Scratch:
    def __init__(self, kube: Kube, live: LiveService, plan: Plan, tell: Callable[[str], None]) -> None:
        self._kube = kube
        self._live = live
        self._plan = plan
        self._tell = tell
        self.key = ServiceKey(live.key.namespace, child_name(live.key.name, f"tune-{secrets.token_hex(3)}"))

    @asynccontextmanager
    async def existing(self, limits: EngineLimits) -> AsyncIterator[None]:
        """Create the copy, and remove it when the block ends, even if the task is cancelled."""
        services = await self._kube.list(kinds.SERVICES, self.key.namespace)
        body = scratch_service(self._live, self._plan, self.key.name, limits, services)
        renewing = asyncio.create_task(self._keep_renewing())
        # Shielded, as a write that is cut short may still land, and would land after the removal.
        creating = asyncio.create_task(self._create(body))
        try:
            await asyncio.shield(creating)
            yield
        finally:
            renewing.cancel()
            removing = asyncio.create_task(self._remove_after(creating))
            while not removing.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(removing)

    @asynccontextmanager
    async def serving(self, limits: EngineLimits, start_seconds: float) -> AsyncIterator[BenchTarget]:
        """Set these limits and yield the copy once it serves. Raise MeasureError if it does not start."""
        await self._kube.merge(kinds.INFERENCE_SERVICES, *self.key, {"spec": {"engine": limits.to_json()}})
        copy, pod = await self._started(start_seconds)
        async with tunnel_to(self._kube, pod, PORT) as tunnel:
            endpoint = OpenAiEndpoint(f"{tunnel.url}/v1", self.key.name)
            try:
                await list_models(endpoint)
            except MeasureError as error:
                raise MeasureError(tunnel.fault or str(error)) from None
            yield BenchTarget(
                endpoint, [tunnel.url + copy.metrics_path], copy.setup, copy.on_cpu, is_tunnel=True
            )

    async def _create(self, body: Json) -> None:
        try:
            await self._kube.create(kinds.JOBS, lease_job(self._live, self.key.name))
        except ApiError as error:
            self._tell(
                f"If this command is killed outright, the copy will stay. Its Job was refused: {error}"
            )
        else:
            job = await self._kube.get(kinds.JOBS, *self.key)
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": self.key.name}
            body["metadata"]["ownerReferences"] = [owner | {"uid": job["metadata"]["uid"]}] if job else []
        await self._kube.create(kinds.INFERENCE_SERVICES, body)
        self._tell(f"Made the scratch copy {self.key}.")

    async def _keep_renewing(self) -> None:
        started = time.time()
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            patch = {"spec": {"ttlSecondsAfterFinished": int(time.time() - started) + LEASE_SECONDS}}
            with suppress(ApiError, *UNREACHABLE):
                await self._kube.merge(kinds.JOBS, *self.key, patch)

    async def _remove_after(self, creating: asyncio.Task[None]) -> None:
        await asyncio.wait([creating])
        for delay in _REMOVAL_DELAYS_SECONDS:
            await asyncio.sleep(delay)
            with suppress(ApiError, *UNREACHABLE):
                if copy := await self._kube.get(kinds.INFERENCE_SERVICES, *self.key):
                    await self._kube.delete(kinds.INFERENCE_SERVICES, copy["metadata"])
                break
        else:
            command = f"kubectl --namespace {self.key.namespace} delete mfs {self.key.name}"
            self._tell(f"The scratch copy could not be removed. Run: {command}")
            return
        with suppress(ApiError, *UNREACHABLE):  # It expires anyway.
            if job := await self._kube.get(kinds.JOBS, *self.key):
                await self._kube.delete(kinds.JOBS, job["metadata"])
        if copy:
            self._tell(f"Removed the scratch copy {self.key}.")

    async def _started(self, limit_seconds: float) -> tuple[LiveService, Json]:
        deadline, waiting_for = time.monotonic() + limit_seconds, "The operator has not seen it."
        while time.monotonic() < deadline:
            with suppress(*UNREACHABLE):
                if (resource := await self._kube.get(kinds.INFERENCE_SERVICES, *self.key)) is None:
                    raise ApiError(410, f"the scratch copy {self.key} was deleted")
                status = (copy := LiveService(resource)).status
                if status.observed_generation == resource["metadata"]["generation"]:
                    if stalled := status.holding("Stalled"):
                        raise MeasureError(f"{stalled.reason}: {stalled.message}")
                    if busy := status.holding("Reconciling"):
                        waiting_for = busy.message
                    # Until the last setting's pod has gone, it may share a node's cores with this one.
                    elif len(pods := await engine_pods(self._kube, self.key)) == 1 and is_ready(pods[0]):
                        return copy, pods[0]
            await asyncio.sleep(_POLL_SECONDS)
        raise MeasureError(f"not ready after {limit_seconds:g} s (--start-timeout). {waiting_for}")
