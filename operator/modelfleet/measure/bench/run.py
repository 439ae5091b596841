"""Runs one benchmark, from the first probe to its record."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import aiohttp
from yarl import URL

from modelfleet.measure.bench import figures
from modelfleet.measure.bench.driver import Driver
from modelfleet.measure.bench.record import BenchRecord, Objective, OfferedLoad, Setup
from modelfleet.measure.bench.workload import Workload, fingerprint
from modelfleet.measure.endpoint import OpenAiEndpoint, model_card
from modelfleet.measure.errors import MeasureError
from modelfleet.measure.limit import binding_limit
from modelfleet.telemetry.metric_names import PRESSURE_COUNTERS, RUNNING
from modelfleet.telemetry.sampler import Sampler

_SCRAPE_SECONDS = 0.25


@dataclass(frozen=True)
class BenchTarget:
    endpoint: OpenAiEndpoint
    metrics_urls: Sequence[str] = ()
    """Each engine's metrics page. The default is `/metrics` beside the endpoint's `/v1`."""
    setup: Setup = field(default_factory=Setup)
    """What is known from elsewhere, which overrides what the server says."""
    on_cpu: bool = False
    is_tunnel: bool = False
    gpu_metrics_urls: Sequence[str] = ()
    """The metrics pages of the DCGM exporters."""
    pods: Sequence[dict[str, str]] = ()
    """The labels by which those exporters name each engine's pod."""


async def run_bench(
    target: BenchTarget,
    workload: Workload,
    slo: Objective,
    on_end: Callable[[], None] = lambda: None,
    stop: asyncio.Event | None = None,
) -> BenchRecord:
    """Send the workload and return its record. Setting `stop` ends it early, with the record so far."""
    endpoint, stop = target.endpoint, stop or asyncio.Event()
    card = await model_card(endpoint)
    context = card.get("max_model_len") if isinstance(card.get("max_model_len"), int) else None
    check_fit(workload, context)
    if endpoint.gateway_namespace(card):
        urls, card = target.metrics_urls, {}  # Its card describes neither the model nor the engine.
    else:
        urls = target.metrics_urls or [f"{endpoint.url.removesuffix('/v1')}/metrics"]
        card = {"id": endpoint.model} | card
    scraped = [*urls, *target.gpu_metrics_urls]
    is_one_host = all(URL(url).origin() == URL(endpoint.url).origin() for url in scraped)
    # The key goes to no other host.
    scraper = endpoint.session() if is_one_host else aiohttp.ClientSession()
    async with endpoint.session() as session, scraper:
        driver = Driver(session, endpoint, workload, context)
        sampler = Sampler(scraper, scraped, PRESSURE_COUNTERS)
        await _until(stop, asyncio.create_task(driver.prepare()))
        if target.is_tunnel:
            await driver.open_connections()
        started_at = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        async with sampler.sampling(_SCRAPE_SECONDS * len(scraped) ** 0.5):
            await _until(stop, asyncio.create_task(driver.drive(on_end)))
    if not (timings := driver.timings):
        raise MeasureError("stopped before any request was timed")

    engines = [found for url in urls if (found := sampler.reading(url)) and found.first_of(*RUNNING)]
    exporters = filter(None, map(sampler.reading, target.gpu_metrics_urls))
    gpus = [exporter.only(**pod) for exporter in exporters for pod in target.pods]
    reported = figures.setup_from(engines, card)
    setup = target.setup.over(reported)
    held = figures.held_in_front(timings, engines)
    limit = binding_limit(engines, held=held, max_num_seqs=setup.max_num_seqs, on_cpu=target.on_cpu)
    warnings = [*figures.doubts(workload, timings), *figures.contradictions(target.setup, reported)]
    if driver.shortened:
        warnings.append(f"{driver.shortened} requests were shortened to the model's {context} tokens.")
    if target.metrics_urls and len(engines) < len(urls):
        warnings.append(f"Only {len(engines)} of {len(urls)} engines' metrics could be read.")
    return BenchRecord(
        started_at=started_at,
        url=endpoint.url,
        served_model=endpoint.model,
        setup=setup,
        workload=_described(workload, len(timings), driver.is_chat),
        timing_includes=_timing_includes(workload, target),
        upper_bound=figures.is_saturated(workload, timings, limit),
        interrupted=stop.is_set(),
        warnings=warnings,
        **figures.client_figures(timings, slo),
        **figures.engine_figures(engines, gpus, limit),
    )


async def _until(stop: asyncio.Event, work: asyncio.Task[None]) -> None:
    stopping = asyncio.create_task(stop.wait())
    try:
        if not stop.is_set():
            await asyncio.wait([work, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
        stopping.cancel()
        await asyncio.wait([work, stopping])
    if not work.cancelled():
        work.result()


def check_fit(workload: Workload, context_tokens: int | None) -> None:
    """Raise MeasureError if made-up requests can't fit the context, or the prefix fills the prompt."""
    if workload.prompts or workload.trace:
        return
    prompt, output = workload.prompt_tokens, workload.output_tokens
    if context_tokens and prompt.low + output.low > context_tokens:
        raise MeasureError(
            f"{prompt} prompt and {output} output tokens don't fit the model's context of {context_tokens}. "
            "Lower --prompt-tokens or --output-tokens."
        )
    if workload.prefix_tokens >= prompt.high:
        raise MeasureError("--prefix-tokens is a part of --prompt-tokens, so it must be smaller")


def _described(workload: Workload, requests: int, is_chat: bool) -> OfferedLoad:
    return OfferedLoad(
        concurrency=workload.concurrency,
        rate=workload.rate,
        trace=fingerprint(workload.trace),
        rate_scale=workload.rate_scale if workload.trace else None,
        requests=requests,
        prompt_tokens=None if workload.trace or workload.prompts else str(workload.prompt_tokens),
        output_tokens=None if workload.trace else str(workload.output_tokens),
        prompts=fingerprint(workload.prompts),
        prefix_tokens=workload.prefix_tokens,
        prefixes=workload.prefixes,
        warmup=workload.warmup,
        timeout_seconds=workload.timeout_seconds,
        api="chat" if is_chat else "completions",
        extra_body=workload.extra_body,
        seed=workload.seed,
    )


def _timing_includes(workload: Workload, target: BenchTarget) -> str:
    path = "a port-forward through the API server" if target.is_tunnel else "any proxy or gateway"
    return (
        f"From when a request was {'sent' if workload.concurrency else 'due'} until this client had its "
        f"tokens: connecting, the network, {path}, queueing, tokenising, prefill, decoding and streaming. "
        "Not the warm-up, nor loading the model."
    )
