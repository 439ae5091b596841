"""A run's record. Users store these, so fields are only added. What is unknown is null."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from modelfleet.api.base import Json, Record, describe_errors
from modelfleet.measure.errors import MeasureError, errors_at
from modelfleet.measure.limit import LimitName
from modelfleet.measure.rows import read_text
from modelfleet.measure.wording import number_text, seconds_text


class _PartlyKnown(Record):
    def over(self, other: Self) -> Self:
        """Return these fields, with the unknown ones taken from `other`."""
        return other.model_copy(update=self.model_dump(exclude_none=True))


class Setup(_PartlyKnown):
    """What was measured: the model, the engine and its settings, and the hardware."""

    model: str | None = None
    revision: str | None = None
    precision: str | None = None
    engine: str | None = None
    hardware: str | None = None
    replicas: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    prefix_caching: bool | None = None
    kv_cache_tokens: int | None = None


class OfferedLoad(Record):
    concurrency: int | None = None
    rate: float | None = None
    trace: str | None = None
    rate_scale: float | None = None
    requests: int
    prompt_tokens: str | None = None
    output_tokens: str | None = None
    prompts: str | None = None
    prefix_tokens: int = 0
    prefixes: int = 1
    warmup: int = 0
    timeout_seconds: float
    api: Literal["chat", "completions"]
    extra_body: Json = Field({})
    seed: int = 0

    def __str__(self) -> str:
        if self.trace:
            return f"trace {self.trace} at {self.rate_scale:g}x"
        return (
            f"concurrency {self.concurrency}" if self.concurrency else f"{number_text(self.rate)} requests/s"
        )


class Spread(Record):
    mean: float
    p50: float
    p95: float
    p99: float


class Objective(_PartlyKnown):
    """The latency SLO that a run is judged by."""

    ttft_seconds: float | None = None
    tpot_seconds: float | None = None

    @property
    def is_set(self) -> bool:
        return (self.ttft_seconds, self.tpot_seconds) != (None, None)

    def __str__(self) -> str:
        limits = {"first token": self.ttft_seconds, "each later token": self.tpot_seconds}
        return ", ".join(f"{what} in {seconds_text(s)}" for what, s in limits.items() if s is not None)


class BenchRecord(Record):
    version: Literal[1] = 1
    started_at: str
    url: str
    served_model: str
    setup: Setup
    workload: OfferedLoad
    timing_includes: str
    upper_bound: bool
    """Whether the server was saturated. Then the throughput is a ceiling, and no guide to what users get."""
    interrupted: bool = False
    duration_seconds: float
    completed: int
    errors: int
    timeouts: int
    cancelled: int
    failures: dict[str, int] = Field({})
    """The commonest messages, and their counts."""
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float | None = None
    output_tokens_per_second_per_user: float | None = None
    mean_prompt_tokens: float | None = None
    mean_output_tokens: float | None = None
    ttft_seconds: Spread | None = None
    tpot_seconds: Spread | None = None
    """The spread of each request's mean time per output token."""
    inter_token_seconds: Spread | None = None
    """The spread of every gap between two pieces of output."""
    end_to_end_seconds: Spread | None = None
    slo: Objective | None = None
    within_slo: float | None = None
    peak_kv_utilization: float | None = None
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    prefix_hit_rate: float | None = None
    binding_limit: LimitName | None = None
    binding_limit_evidence: str | None = None
    binding_limit_remedy: str | None = None
    warnings: list[str] = Field([])

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True)


def read_record(path: Path) -> BenchRecord:
    with errors_at(path):
        try:
            document = json.loads(read_text(path))
            if not isinstance(document, dict) or "version" not in document:
                raise MeasureError("is not a record. Make one with: modelfleet bench --save FILE")
            if (version := document["version"]) != 1:
                raise MeasureError(f"has version {version}, and this modelfleet reads 1. Upgrade it.")
            return BenchRecord.model_validate(document)
        except ValidationError as error:
            raise MeasureError(f"is not a bench record: {describe_errors(error, '')[:300]}") from None
        except ValueError as error:
            raise MeasureError(f"is not JSON: {error}") from None
