"""A real API server, and a stand-in for the gateway. e2e/test_monitoring.py has the real one."""

import json
from datetime import datetime

import pytest
from aiohttp import web

from tests.measure.fake_endpoint import fake_endpoint, modelfleet, stream


@pytest.mark.parametrize("kubeconfig", ["this cluster's", "another's", "broken"])
async def test_the_service_is_found_only_in_the_gateways_own_cluster(live, tmp_path, monkeypatch, kubeconfig):
    created = datetime.fromisoformat(live.get("mfs", "chat")["metadata"]["creationTimestamp"]).timestamp()
    card = {"id": "chat", "owned_by": live.name, "created": int(created) - (kubeconfig == "another's")}
    if kubeconfig == "broken":
        (tmp_path / "config").write_text("users: [token: secret: {")
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))

    async def listed(_):
        return web.json_response({"data": [card]})

    async def complete(request):
        return await stream(request, await request.json())

    base = f"/{live.name}/v1"
    routes = [web.get(f"{base}/models", listed), web.post(f"{base}/chat/completions", complete)]
    async with fake_endpoint(None, routes=routes) as endpoint:
        url = endpoint.url.replace("/v1", base)
        code, out, err = await modelfleet("bench", "--url", url, "--requests=1", "-o", "json")

    record, is_found = json.loads(out), kubeconfig == "this cluster's"
    setup = record["setup"]
    assert (code, record["completed"], "secret" in err) == (0, 1, False)
    assert ("can't be read" in err, record["slo"] is None) == (not is_found, not is_found)
    assert (setup["model"], setup["engine"], setup["maxNumSeqs"]) == (
        ("org/m", "bundled (engine:1)", 8) if is_found else (None, None, None)
    )
