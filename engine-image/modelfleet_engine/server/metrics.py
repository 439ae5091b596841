"""Prometheus metrics, under vLLM's names and labels so that its dashboards and scalers work."""

from collections.abc import Callable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from modelfleet_engine.footprint import PAGE_TOKENS
from modelfleet_engine.loading import LoadedModel
from modelfleet_engine.scheduling.request import FinishReason
from modelfleet_engine.scheduling.scheduler import Load
from modelfleet_engine.scheduling.step import StepPlan

_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (
    0.01,
    0.025,
    0.05,
    0.075,
    0.1,
    0.15,
    0.2,
    0.3,
    0.4,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    20,
    40,
    80,
)
_REQUEST_SECONDS = (
    0.3,
    0.5,
    0.8,
    1,
    1.5,
    2,
    2.5,
    5,
    10,
    15,
    20,
    30,
    40,
    50,
    60,
    120,
    240,
    480,
    960,
    1920,
    7680,
)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Metrics:
    def __init__(self, model: LoadedModel, read_load: Callable[[], Load]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._labels = labels = {"engine": "0", "model_name": model.name}

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            Gauge(f"vllm:{name}", text, labels, registry=registry).labels(**labels).set_function(read)

        def counter(name: str, text: str) -> Counter:
            return Counter(f"vllm:{name}", text, labels, registry=registry).labels(**labels)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"vllm:{name}", text, labels, registry=registry, buckets=buckets).labels(
                **labels
            )

        gauge("num_requests_running", "Requests in the batch.", lambda: read_load().running)
        gauge("num_requests_waiting", "Requests queued or preempted.", lambda: read_load().waiting)
        gauge("kv_cache_usage_perc", "Share of KV pages in use, from 0 to 1.", lambda: read_load().kv_usage)
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens computed, each counted once.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._preemptions = counter(
            "num_preemptions", "Requests sent back to the queue for lack of KV pages."
        )
        self._first_token = histogram(
            "time_to_first_token_seconds", "Arrival to first token.", _FIRST_TOKEN_SECONDS
        )
        self._between_tokens = histogram(
            "inter_token_latency_seconds", "One token to the next.", _TOKEN_SECONDS
        )
        self._latency = histogram("e2e_request_latency_seconds", "Arrival to last token.", _REQUEST_SECONDS)
        self._prompt_sizes = histogram("request_prompt_tokens", "Prompt tokens a request.", _TOKENS)
        self._output_sizes = histogram("request_generation_tokens", "Output tokens a request.", _TOKENS)
        self._step_sizes = histogram("iteration_tokens_total", "Tokens a step.", _TOKENS)
        self._finished = Counter(
            "vllm:request_success",
            "Requests ended, by reason.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        for reason in get_args(FinishReason):
            self._finished.labels(**labels, finished_reason=reason)
        cache = {
            "engine": "0",
            "block_size": PAGE_TOKENS,
            "cache_dtype": model.backend.kv_cache_dtype,
            "enable_prefix_caching": False,
            "num_gpu_blocks": model.backend.kv_pages,
            "kv_cache_size_tokens": model.backend.kv_pages * PAGE_TOKENS,
        }
        Gauge("vllm:cache_config_info", "The KV cache's shape.", cache, registry=registry).labels(
            **cache
        ).set(1)

    def record_step(self, plan: StepPlan) -> None:
        self._preemptions.inc(len(plan.preempted))
        self._step_sizes.observe(sum(len(chunk.token_ids) for chunk in plan.chunks))

    def record_first_token(self, prompt_tokens: int, wait_seconds: float) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._generation_tokens.inc()
        self._first_token.observe(wait_seconds)

    def record_next_token(self, wait_seconds: float) -> None:
        self._generation_tokens.inc()
        self._between_tokens.observe(wait_seconds)

    def record_end(
        self, reason: FinishReason, prompt_tokens: int, output_tokens: int, seconds: float
    ) -> None:
        self._finished.labels(**self._labels, finished_reason=reason).inc()
        if reason in ("stop", "length"):
            self._latency.observe(seconds)
            self._prompt_sizes.observe(prompt_tokens)
            self._output_sizes.observe(output_tokens)
