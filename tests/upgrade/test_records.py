"""Files that the released commands wrote open whole in this checkout."""

import asyncio
import json

import pytest

from modelfleet.measure.bench.record import read_record
from tests.measure.fake_endpoint import fake_endpoint, modelfleet, stream

LOADS = {
    "closed loop": ["--concurrency=2", "--slo-ttft=1s", "--setup=hardware=H100"],
    "open loop": ["--rate=50", "--prefix-tokens=8"],
}


def without_later_fields(current, released):
    if not isinstance(released, dict):
        return current
    return {key: without_later_fields(current[key], value) for key, value in released.items()}


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
async def test_a_released_benchmark_record_opens_whole(release, tmp_path, load):
    path = tmp_path / "record.json"
    sizes = ["--requests=4", "--prompt-tokens=32", "--output-tokens=4"]
    async with fake_endpoint(stream) as endpoint:
        bench = await asyncio.create_subprocess_exec(
            release.modelfleet, "bench", f"--url={endpoint.url}", f"--save={path}", *sizes, *load
        )
        assert await bench.wait() == 0

    released = json.loads(path.read_text())
    assert released["completed"] == 4
    assert without_later_fields(read_record(path).to_json(), released) == released
    assert (await modelfleet("bench", "--compare", path, path))[0] == 0
