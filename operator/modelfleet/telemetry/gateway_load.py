"""Polls every gateway pod's `/load`, once for the whole fleet."""

import asyncio
import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

import aiohttp
from pydantic import Field, ValidationError

from modelfleet.api import kinds
from modelfleet.api.base import Json, Record
from modelfleet.api.identity import ServiceKey
from modelfleet.decide.snapshot import pod_address, true_condition
from modelfleet.kube.client import ApiError, Kube
from modelfleet.scaling.load import GatewayLoad
from modelfleet.telemetry.scrape import fetch_text

_SELECTOR = "app.kubernetes.io/name=modelfleet,app.kubernetes.io/component=gateway"
_ADMIN_PORT = 9090
_LIST_SECONDS = 4
_TIMEOUT_SECONDS = 1.5

log = logging.getLogger(__name__)

_Count = Annotated[float, Field(ge=0, le=1e18)]


class _Counts(Record):
    held: _Count = 0
    in_flight: _Count = 0
    requests_total: _Count = 0
    prompt_tokens_total: _Count = 0


class _Answer(Record):
    services: dict[str, _Counts]


@dataclass(frozen=True)
class GatewayPod:
    uid: str
    url: str
    is_ready: bool


class Gateways:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self.pods: list[GatewayPod] = []
        self._answers: dict[str, _Answer] = {}
        """Each pod's last, by uid."""
        self._totals: dict[ServiceKey, tuple[float, float]] = {}
        """Requests and prompt tokens, summed here so that they outlive the pods."""

    async def keep_finding_pods(self, kube: Kube, namespace: str) -> None:
        was_failing = False
        while True:
            try:
                found = await kube.list(kinds.PODS, namespace, labelSelector=_SELECTOR, resourceVersion="0")
                self.pods, was_failing = [_gateway_pod(pod) for pod in found if _may_answer(pod)], False
            except (ApiError, aiohttp.ClientError, TimeoutError) as error:
                if not was_failing:
                    log.warning("cannot list the gateway's pods, so the last known are polled: %r", error)
                was_failing = True
            await asyncio.sleep(_LIST_SECONDS)

    async def poll(self, keys: Collection[ServiceKey]) -> dict[ServiceKey, GatewayLoad]:
        """Empty if no pod answers."""
        pods = self.pods
        answers = await asyncio.gather(*map(self._ask, pods))
        heard = {pod.uid: answer for pod, answer in zip(pods, answers, strict=True) if answer}
        # One that is not ready gets no new requests, and may well have exited.
        is_complete = all(pod.uid in heard for pod in pods if pod.is_ready)
        self._totals = {key: self._totals_after(key, heard) for key in keys}
        self._answers = {pod.uid: a for pod in pods if (a := heard.get(pod.uid, self._answers.get(pod.uid)))}
        if not heard:
            return {}
        loads = {}
        for key in keys:
            counts = [_counts_of(key, answer) for answer in heard.values()]
            held, in_flight = sum(c.held for c in counts), sum(c.in_flight for c in counts)
            loads[key] = GatewayLoad(held, in_flight, *self._totals[key], is_complete)
        return loads

    def _totals_after(self, key: ServiceKey, heard: dict[str, _Answer]) -> tuple[float, float]:
        requests, tokens = self._totals.get(key, (0, 0))
        # A pod's first answer only sets the mark: its totals may be of days.
        for uid in heard.keys() & self._answers.keys():
            before, now = _counts_of(key, self._answers[uid]), _counts_of(key, heard[uid])
            if now.requests_total < before.requests_total:
                before = _Counts()  # It has restarted.
            requests += now.requests_total - before.requests_total
            tokens += max(0, now.prompt_tokens_total - before.prompt_tokens_total)
        return requests, tokens

    async def _ask(self, pod: GatewayPod) -> _Answer | None:
        text = await fetch_text(self._session, pod.url, _TIMEOUT_SECONDS)
        try:
            return _Answer.model_validate_json(text or "")
        except ValidationError:
            return None


def _counts_of(key: ServiceKey, answer: _Answer) -> _Counts:
    return answer.services.get(f"{key.namespace}/{key.name}") or _Counts()


def _may_answer(pod: Json) -> bool:
    """A stopping pod counts, as it holds requests while it drains."""
    status = pod.get("status", {})
    return bool(status.get("podIP")) and status.get("phase") not in ("Failed", "Succeeded")


def _gateway_pod(pod: Json) -> GatewayPod:
    is_ready = bool(true_condition(pod, "Ready")) and "deletionTimestamp" not in pod["metadata"]
    return GatewayPod(
        pod["metadata"]["uid"], f"http://{pod_address(pod, 'admin', _ADMIN_PORT)}/load", is_ready
    )
