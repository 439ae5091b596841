"""Measures what the gateway adds to the first token, and what 1,000 streams cost it. It needs Linux."""

import asyncio
import json
import os
import random
import statistics
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.gateway import instant_engine
from e2e.cluster.host import peak_resident_bytes
from tests.gateway.harness import gateway_on_stand_in

_HEADERS = {"Authorization": "Bearer sk-benchmark", "Content-Type": "application/json"}
_PAIRS = 500
_STREAMS = 1000
_STREAM_TOKENS = 160


@asynccontextmanager
async def _fleet(directory):
    keys = directory / "keys"
    keys.mkdir(exist_ok=True)
    (keys / "benchmark").write_text("{key: sk-benchmark, allow: [default]}")
    engine = await asyncio.create_subprocess_exec(
        sys.executable, instant_engine.__file__, stdout=asyncio.subprocess.PIPE
    )
    try:
        ports = [int(port) for port in (await engine.stdout.readline()).split()]
        async with gateway_on_stand_in(directory, keys) as gateway:
            gateway.api.put_service("default", "chat", plan={"maxNumSeqs": 256, "kvCacheTokens": 400_000})
            for number, port in enumerate(ports):
                gateway.api.put_replica("default", "chat", f"pod-{number}", port)
            await gateway.until_metric("ready_replicas", len(ports))
            yield gateway, f"{gateway.url}/default/v1", f"http://127.0.0.1:{ports[0]}/v1"
    finally:
        engine.kill()
        await engine.wait()


def _body(prompt_tokens, max_tokens):
    messages = [{"role": "user", "content": random.randbytes(2 * prompt_tokens).hex()}]
    fields = {"model": "chat", "max_tokens": max_tokens, "stream": True, "messages": messages}
    return json.dumps(fields).encode()


async def _stream(http, url, body):
    """Returns the seconds to the first token and to the end, and the tokens."""
    start = time.perf_counter()
    async with http.post(f"{url}/chat/completions", data=body, headers=_HEADERS) as response:
        first = await response.content.readany()
        first_seconds = time.perf_counter() - start
        whole = first + await response.read()
    if not whole.endswith(b"data: [DONE]\n\n"):
        raise RuntimeError(f"A stream was cut: {whole[-300:]}")
    return first_seconds, time.perf_counter() - start, whole.count(b" word")


async def first_token(directory):
    print("| Prompt | Direct, median | Added, median | Added, 99th percentile | CPU a request |")
    print("|---|---|---|---|---|")
    async with _fleet(directory) as (gateway, through, direct):
        for prompt_tokens in (1000, 32_000):
            bare, added, cpu_before = [], [], _cpu_seconds(gateway.process.pid)
            for _ in range(_PAIRS):
                body = _body(prompt_tokens, 1)
                bare.append(1000 * (await _stream(gateway.http, direct, body))[0])
                added.append(1000 * (await _stream(gateway.http, through, body))[0] - bare[-1])
            cpu_ms = 1000 * (_cpu_seconds(gateway.process.pid) - cpu_before) / _PAIRS
            tail_ms = statistics.quantiles(added, n=100)[98]
            figures = (statistics.median(bare), statistics.median(added), tail_ms, cpu_ms)
            print(f"| {prompt_tokens:,} tokens | " + " | ".join(f"{ms:.2f} ms" for ms in figures) + " |")


async def many_streams(directory):
    async with _fleet(directory) as (gateway, through, _):
        cpu_before = _cpu_seconds(gateway.process.pid)
        streams = asyncio.gather(
            *(_stream(gateway.http, through, _body(1000, _STREAM_TOKENS)) for _ in range(_STREAMS))
        )
        at_once = 0
        while not streams.done():
            await asyncio.wait([streams], timeout=0.5)
            at_once = max(at_once, await gateway.metric("in_flight_requests"))
        results = streams.result()
        cpu_seconds = _cpu_seconds(gateway.process.pid) - cpu_before
        peak_bytes = peak_resident_bytes(gateway.process.pid)
    tokens = sum(count for _, _, count in results)
    slowest = min((count - 1) / (end - first) for first, end, count in results)
    print("| Streams at once | Tokens delivered | Slowest stream | Peak memory | CPU a token |")
    print("|---|---|---|---|---|")
    print(
        f"| {at_once:,.0f} | {tokens:,} of {_STREAMS * _STREAM_TOKENS:,} "
        f"| {slowest:.1f} of {instant_engine.TOKENS_PER_SECOND} tokens/s "
        f"| {peak_bytes / 1e6:.0f} MB | {1e6 * cpu_seconds / tokens:.0f} µs |"
    )


def _cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
