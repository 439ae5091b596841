"""Compares the gateway with round-robin, on real engines and more shared prefixes than one can cache."""

import asyncio
import random
import time
from contextlib import AsyncExitStack, ExitStack
from urllib.parse import urlsplit

import aiohttp

from tests.engine.servers import serving
from tests.gateway.harness import Gateway
from tests.gateway.stand_ins import ApiServer

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_KV_BYTES_PER_TOKEN = 23_040
_REPLICAS = 2
_CLIENTS = 4
_PREFIXES = 12
_PREFIX_WORDS = 768
_CACHED_PREFIXES = 8
_REQUESTS = 60
_OUTPUT_TOKENS = 16
_CACHE_TOKENS = _CACHED_PREFIXES * (_PREFIX_WORDS + 64)
# Each is one token.
_WORDS = ("time", "year", "way", "day", "man", "thing", "life", "world", "school", "state", "hand", "part")


def _workload(seed):
    """Returns the warm-up requests, one for each prefix, and the timed requests."""
    dice = random.Random(seed)
    prefixes = [" ".join(dice.choices(_WORDS, k=_PREFIX_WORDS)) for _ in range(_PREFIXES)]
    bodies = [
        {
            "model": "test",
            "messages": [
                {"role": "system", "content": prefix},
                {"role": "user", "content": " ".join(dice.choices(_WORDS, k=16))},
            ],
            "max_tokens": _OUTPUT_TOKENS,
            "ignore_eos": True,
            "stream": True,
        }
        for prefix in prefixes + dice.choices(prefixes, k=_REQUESTS)
    ]
    return bodies[:_PREFIXES], bodies[_PREFIXES:]


async def _send_in_turn(urls, bodies):
    waiting = iter(enumerate(bodies))

    async def client(http):
        for number, body in waiting:
            async with http.post(f"{urls[number % len(urls)]}/chat/completions", json=body) as response:
                if not (answer := await response.read()).endswith(b"data: [DONE]\n\n"):
                    raise RuntimeError(f"A stream was cut: {answer[-300:]}")

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=900)) as http:
        await asyncio.gather(*(client(http) for _ in range(_CLIENTS)))


async def _measure(engines, urls, seed):
    """Returns requests a second, the share of prompt tokens found in a cache, and CPU seconds a request."""

    def counts():
        names = ("prefix_cache_hits_total", "prefix_cache_queries_total", "process_cpu_seconds_total")
        return [sum(engine.metric(name) for engine in engines) for name in names]

    warm_up, timed = _workload(seed)
    await _send_in_turn(urls, warm_up)
    before, start = counts(), time.perf_counter()
    await _send_in_turn(urls, timed)
    seconds = time.perf_counter() - start
    hits, queries, cpu_seconds = (now - was for now, was in zip(counts(), before, strict=True))
    return _REQUESTS / seconds, hits / queries, cpu_seconds / _REQUESTS


async def _through_gateways(directory, engines, pods, seed):
    api = await ApiServer().start()
    api.put_service("default", "test", plan={"maxNumSeqs": _CLIENTS, "kvCacheTokens": _CACHE_TOKENS})
    for number, engine in enumerate(engines):
        api.put_replica("default", "test", f"pod-{number}", urlsplit(engine.url).port)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(api.kill)
        urls = []
        for _ in range(pods):
            gateway = Gateway(directory / f"gateway-{len(urls)}", api.kubeconfig(), {})
            await stack.enter_async_context(gateway)
            await gateway.until_metric("ready_replicas", _REPLICAS)
            urls.append(f"{gateway.url}/default/v1")
        return await _measure(engines, urls, seed)


async def shared_prefixes(directory):
    flags = (
        "--threads=1",
        "--max-model-len=1024",
        "--kv-cache-dtype=float16",
        f"--max-num-seqs={_CLIENTS}",
        f"--kv-cache-memory-bytes={_CACHE_TOKENS * _KV_BYTES_PER_TOKEN}",
    )
    with ExitStack() as stack:
        engines = [stack.enter_context(serving(_MODEL, *flags)) for _ in range(_REPLICAS)]
        # Each run has its own prefixes, so none finds what an earlier one cached.
        rows = {
            "Round-robin": await _measure(engines, [f"{engine.url}/v1" for engine in engines], seed=0),
            "One gateway pod": await _through_gateways(directory, engines, pods=1, seed=1),
            "Two gateway pods, in turn": await _through_gateways(directory, engines, pods=2, seed=2),
        }
    print("| Routing | Prompt cached | Engine CPU a request | Requests a second | Against round-robin |")
    print("|---|---|---|---|---|")
    for name, (rate, hit_rate, cpu_seconds) in rows.items():
        ratio = rate / rows["Round-robin"][0]
        print(f"| {name} | {hit_rate:.0%} | {cpu_seconds:.2f} s | {rate:.2f} | {ratio:.2f}x |")
