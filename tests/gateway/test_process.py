"""Keys, outages and stopping: each needs a process of its own."""

import asyncio
import json
import shutil
import subprocess
from urllib.parse import urlsplit

import aiohttp
import pytest

from tests.gateway.conftest import Service
from tests.gateway.harness import COMMAND, Gateway, gateway_on_stand_in, until
from tests.gateway.stand_ins import ApiServer


def mount(folder, version, **entries):
    """As the kubelet does it: the entries are links through `..data`, which is swapped."""
    (folder / f"..{version}").mkdir(parents=True)
    for name, text in entries.items():
        (folder / f"..{version}" / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(f"..{version}")
    (folder / "..next").replace(folder / "..data")


def entry(key, *scopes):
    return json.dumps({"key": key, "allow": scopes})


def bearer(key):
    return {"headers": {"Authorization": f"Bearer {key}"}}


async def test_keys_are_scoped_reloaded_and_never_logged(tmp_path):
    keys = tmp_path / "keys"
    async with gateway_on_stand_in(tmp_path, keys) as gateway, Service(gateway) as service:
        here = service.namespace
        gateway.api.put_service(here, "asleep")
        (engine,) = await service.create()
        status, _, headers = await service.refusal(**bearer("sk-team"))
        assert (status, headers["WWW-Authenticate"]) == (401, "Bearer")

        team, app = entry("sk-team", here), entry("sk-app", f"{here}/chat")
        mount(keys, 1, team=team, app=app, other=entry("sk-other", "other"), broken="{key: sk-broken, [")
        await until(lambda: gateway.logged(message="Loaded 3 API keys"))

        for key, status in (("", 401), ("sk-tea", 401), ("sk-broken", 401), ("sk-other", 403)):
            for model in ("chat", "asleep", "absent"):
                assert (await service.refusal(model=model, **bearer(key)))[0] == status
            async with gateway.http.get(f"{service.url}/models", **bearer(key)) as response:
                assert response.status == status
        for model in ("asleep", "absent"):
            assert (await service.refusal(model=model, **bearer("sk-app")))[0] == 403
        assert (engine.requests, await gateway.load()) == ([], {})

        for key, visible in (("sk-team", ["asleep", "chat"]), ("sk-app", ["chat"])):
            assert await service.ask(**bearer(key))
            async with gateway.http.get(f"{service.url}/models", **bearer(key)) as response:
                assert [card["id"] for card in (await response.json())["data"]] == visible
        assert await service.metric("output_tokens_total", key="app") == 3

        mount(keys, 2, team=entry("sk-new", "*"))
        await until(lambda: gateway.logged(message="Loaded 1 API keys"))
        assert await service.ask(**bearer("sk-new"))
        assert [(await service.refusal(**bearer(key)))[0] for key in ("sk-team", "sk-app")] == [401, 401]

        shutil.rmtree(keys)
        await until(lambda: "every request is refused" in gateway.logged()[-1]["message"])
        assert (await service.refusal(**bearer("sk-new")))[0] == 401

        # The HTTP parser's own error quotes the line that it could not read.
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(gateway.url).port)
        writer.write(b"GET / HTTP/1.1\r\nAuthorization : Bearer sk-mistyped\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
        assert "broken is ignored" in gateway.log.read_text()
        assert "sk-" not in gateway.log.read_text()


async def test_it_waits_for_the_api_server_at_first_and_then_outlives_it(tmp_path):
    api = await ApiServer().start()
    await api.kill()
    async with Gateway(tmp_path, api.kubeconfig(), {}) as gateway, Service(gateway) as service:
        assert not await gateway.is_ready()
        assert (await service.refusal())[:2] == (503, "starting")
        gateway.api = await api.start()
        (first,) = await service.create()

        await api.kill()
        await gateway.until_metric("cluster_in_sync", 0)
        assert await gateway.is_ready()
        assert await service.ask() == first.name

        api.delete("endpointslices", service.namespace, first.name)
        await api.start()
        await service.until_gauge("ready_replicas", 0)
        await gateway.until_metric("cluster_in_sync", 1)
        await api.kill()


async def test_sigterm_lets_streams_and_held_requests_finish(tmp_path):
    async with gateway_on_stand_in(tmp_path) as gateway, Service(gateway) as service:
        (engine,) = await service.create(max_num_seqs=1)
        stream = service.start(stream=True, pause_after=1)
        await until(lambda: engine.open)
        held = service.start()
        await service.until_gauge("held_requests", 1)

        gateway.process.terminate()
        await until(lambda: gateway.logged(message="Draining for up to 600 s"))

        assert not await gateway.is_ready()
        assert (await gateway.load())[f"{service.namespace}/chat"]["held"] == 1
        with pytest.raises(aiohttp.ClientConnectorError):
            await service.ask()
        new = await service.add_replica()
        assert await held == new.name
        engine.go.set()
        assert await stream == engine.name
        await until(lambda: gateway.process.poll() is not None)
        assert gateway.process.returncode == 0
        assert not gateway.logged(level="error")


def test_a_mistyped_value_is_named(tmp_path):
    (tmp_path / "values.yaml").write_text("gateway: {queue: {timeout: soon, wakeTimout: 1m}}")

    result = subprocess.run([*COMMAND, f"--values={tmp_path}/values.yaml"], capture_output=True, text=True)

    assert result.returncode == 1
    assert "gateway.queue.timeout: must be a duration" in result.stderr
    assert "gateway.queue.wakeTimout: unknown field" in result.stderr
