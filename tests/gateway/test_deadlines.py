import asyncio
import time

import aiohttp
import pytest

from tests.gateway.conftest import Service
from tests.gateway.harness import gateway_on_stand_in, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

VALUES = {"queue": {"timeout": "200ms", "wakeTimeout": "1h"}}


async def test_a_request_for_a_full_service_gets_429_at_the_deadline(service):
    (engine,) = await service.create(max_num_seqs=1)
    running = service.start(pause_after=0)
    await until(lambda: engine.open)
    start = time.monotonic()

    status, code, headers = await service.refusal()

    assert time.monotonic() - start >= 0.2
    assert (status, code, headers["Retry-After"]) == (429, "queue_timeout", "5")
    assert await service.metric("requests_total", outcome="queue_timeout") == 1
    engine.go.set()
    await running


async def test_a_waking_service_gets_the_longer_deadline_and_a_stopped_one_does_not(service):
    await service.create(replicas=0)
    waking = service.start()
    await service.until_gauge("held_requests", 1)
    service.gateway.api.put_service(service.namespace, "stopped", {"replicas": 0})
    await service.gateway.until_metric("held_requests", 0, inferenceservice="stopped")

    assert (await service.refusal(model="stopped"))[:2] == (503, "no_ready_replica")

    engine = await service.add_replica()
    assert await waking == engine.name


async def test_a_service_that_never_wakes_and_an_engine_that_falls_silent_time_out(tmp_path):
    values = {"queue": {"wakeTimeout": "100ms"}, "silenceTimeout": "1s"}
    async with gateway_on_stand_in(tmp_path, **values) as gateway, Service(gateway) as service:
        await service.create(replicas=0)
        status, code, headers = await service.refusal()
        assert (status, code, headers["Retry-After"]) == (503, "no_ready_replica", "5")

        engine = await service.add_replica()
        silent = asyncio.create_task(service.refusal(stream=True, pause_after=0))
        async with service.post(stream=True, pause_after=1) as response:
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
        assert (await silent)[:2] == (504, "timeout")
        await until(lambda: not engine.open)
        assert await service.metric("requests_total", outcome="timeout") == 2
        assert await service.metric("requests_total", outcome="wake_timeout") == 1
