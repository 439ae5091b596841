"""The `spec` of an InferenceService. What is left out stays None: the operator supplies defaults."""

from typing import Annotated, Literal

from pydantic import Field

from modelfleet.api.base import Input, Rule
from modelfleet.api.pod import PodOptions
from modelfleet.api.source import ModelName, Source, parse_source
from modelfleet.api.units import Duration, Memory, ObjectName, Text, Tokens, Word, formatted

RuntimeName = Literal["bundled", "vllm", "sglang", "llamacpp", "ollama", "tensorrt-llm"]
MAX_REPLICAS = 1000

Revision = Annotated[str, *formatted(r"^[^-\s][^\n]*$", "must be a branch, a tag or a commit", 253)]
FileName = Annotated[str, *formatted(r"^\.?[-_a-zA-Z0-9][-._a-zA-Z0-9]*$", "must be a ConfigMap's key", 253)]
Image = Annotated[str, *formatted(r"^\S+$", "must be an image reference, with no spaces", 512)]


class SecretKey(Input):
    name: ObjectName
    """A Secret in the service's namespace."""
    key: Word = "token"
    """The key that holds the token. Default: `token`."""


class Traffic(Input):
    rules = (
        Rule(
            "!has(self.concurrency) || !(has(self.qps) || has(self.responseSeconds) || has(self.peakFactor))",
            lambda t: t.concurrency is None or (t.qps, t.response_seconds, t.peak_factor) == (None,) * 3,
            "give either concurrency, or qps with responseSeconds and peakFactor, not both",
        ),
        Rule(
            "has(self.qps) || has(self.concurrency) || !(has(self.responseSeconds) || has(self.peakFactor))",
            lambda t: bool(t.qps or t.concurrency) or (t.response_seconds, t.peak_factor) == (None, None),
            "responseSeconds and peakFactor mean nothing without qps; add qps",
        ),
    )

    qps: float | None = Field(None, gt=0, le=1_000_000)
    """Mean requests a second."""
    response_seconds: float | None = Field(None, gt=0, le=86_400)
    """Mean time of a whole response. Default: estimated from the tokens and the card."""
    peak_factor: float | None = Field(None, ge=1, le=1000)
    """Peak traffic over mean traffic. Default: 2."""
    concurrency: int | None = Field(None, ge=1, le=1_000_000)
    """Requests in flight at the peak, in place of qps, responseSeconds and peakFactor."""
    prompt_tokens: int | None = Field(None, ge=1, le=2**24)
    """Mean tokens in a prompt."""
    output_tokens: int | None = Field(None, ge=1, le=2**24)
    """Mean tokens in a response."""


class Slo(Input):
    ttft: Duration | None = None
    """Time to the first token, such as `1s`."""
    tpot: Duration | None = None
    """Time for each later token, such as `60ms`."""


class Cpu(Input):
    # The API server rounds a minimum down before it compares a whole number with it, and would take 0.
    rules = (
        Rule("!has(self.cores) || self.cores > 0.0", lambda cpu: cpu.cores != 0, "cores must be above 0"),
    )

    cores: float | None = Field(None, ge=0.01, le=1024)
    """Cores that each replica requests; fractions are allowed. Default: 1."""
    memory: Memory | None = None
    """Each replica's memory, such as `1Gi`. Default: planned."""


class Hardware(Input):
    rules = (
        Rule(
            "!has(self.cpu) || !(has(self.gpus) || has(self.gpusPerReplica))",
            lambda h: h.cpu is None or (h.gpus, h.gpus_per_replica) == (None, None),
            "cpu is in place of GPUs: remove cpu, or remove gpus and gpusPerReplica",
        ),
    )

    gpus: list[Word] | None = Field(None, min_length=1, max_length=32)
    """Allowed cards, preferred first, such as `[L40S, H100]`. Default: any in the cluster."""
    gpus_per_replica: int | None = Field(None, ge=1, le=64)
    """GPUs in each replica, on one node. Default: planned."""
    cpu: Cpu | None = None
    """Run on the CPU in place of GPUs. Never chosen unless given."""


class Speculative(Input):
    rules = (
        Rule(
            "(self.method == 'draft') == has(self.model)",
            lambda s: (s.method == "draft") == (s.model is not None),
            "method draft needs a model, and method ngram takes none",
        ),
    )

    method: Literal["ngram", "draft"]
    """Guess tokens from the prompt (`ngram`) or with a small model (`draft`)."""
    tokens: int = Field(4, ge=1, le=16)
    """Tokens guessed in each step. Default: 4."""
    model: ModelName | None = None
    """The draft model."""


class EngineOptions(Input):
    rules = (
        Rule(
            "!has(self.maxNumSeqs) || !has(self.maxNumBatchedTokens) || self.maxNumSeqs <= ("
            "type(self.maxNumBatchedTokens) == int ? int(self.maxNumBatchedTokens)"
            " : 1024 * int(string(self.maxNumBatchedTokens).find('[0-9]+')))",
            lambda e: (
                None in (e.max_num_seqs, e.max_num_batched_tokens)
                or e.max_num_batched_tokens >= e.max_num_seqs
            ),
            "maxNumBatchedTokens must be at least maxNumSeqs, as each sequence takes a token a step",
        ),
    )

    max_model_len: Tokens | None = None
    """Longest prompt plus response, in tokens; `8k` is 8192. Default: planned."""
    max_num_seqs: int | None = Field(None, ge=1, le=16384)
    """Most requests that a replica runs at once. Default: planned."""
    max_num_batched_tokens: Tokens | None = None
    """Most tokens in one step. Default: planned."""
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """Share of each GPU's memory that the engine takes. Default: planned."""
    quantization: Literal["int8", "int4", "fp8"] | None = None
    """Applied to the weights at load. A quantised checkpoint needs none."""
    kv_cache_dtype: Literal["auto", "fp8", "int8"] | None = None
    """The KV cache's type. Default: `auto`, unquantised."""
    prefix_caching: bool | None = None
    """Reuse the KV cache of shared prefixes. Default: the runtime's own."""
    speculative: Speculative | None = None
    """Speculative decoding."""
    image: Image | None = None
    """The engine's image. Default: the chart's for this runtime."""
    extra_args: list[Text] = Field([], max_length=64)
    """More arguments for the engine. One that contradicts the plan is refused."""


class Autoscaling(Input):
    rules = (
        Rule(
            "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas",
            lambda a: None in (a.min_replicas, a.max_replicas) or a.min_replicas <= a.max_replicas,
            "minReplicas must not be greater than maxReplicas",
        ),
    )

    min_replicas: int | None = Field(None, ge=0, le=MAX_REPLICAS)
    """Fewest replicas; with 0, an idle service stops. Default: enough for the mean traffic."""
    max_replicas: int | None = Field(None, ge=1, le=MAX_REPLICAS)
    """Most replicas. Default: twice the plan's."""
    target_queue_length: float = Field(4, gt=0, le=100_000)
    """Waiting requests a replica, above which replicas are added. Default: 4."""
    target_kv_utilization: float = Field(0.8, gt=0, le=1, alias="targetKVUtilization")
    """Share of the KV cache in use to aim for. Default: 0.8."""
    headroom: float = Field(1.5, ge=0, le=10)
    """Spare capacity for bursts; 0 is cheapest. Default: 1.5."""
    scale_down_delay: Duration = "10m"
    """How long load must stay low before replicas go. Default: `10m`."""


class Rollout(Input):
    strategy: Literal["Auto", "SurgeOnly"] = "Auto"
    """With no free GPU, `Auto` (the default) stops an old replica first and `SurgeOnly` waits."""


class ModelCache(Input):
    claim_name: ObjectName
    """A PersistentVolumeClaim in the service's namespace; ReadWriteMany, for replicas on several nodes."""


class ConfigMapKey(Input):
    name: ObjectName
    """A ConfigMap in the service's namespace."""
    key: FileName = "cases.jsonl"
    """The key that holds the cases, as JSON Lines or CSV. Default: `cases.jsonl`."""


class QualityGate(Input):
    config_map_ref: ConfigMapKey
    """The cases, in the format of `modelfleet eval`."""
    max_score_drop: float = Field(0.02, ge=0, le=1)
    """How far the share of cases passed may fall below the old revision's. Default: 0.02."""


class Spec(Input):
    rules = (
        Rule(
            "!has(self.hardware) || !has(self.hardware.cpu) || !has(self.engine)"
            " || !has(self.engine.gpuMemoryUtilization)",
            lambda s: s.hardware.cpu is None or s.engine.gpu_memory_utilization is None,
            "engine.gpuMemoryUtilization has no meaning with hardware.cpu; set hardware.cpu.memory",
        ),
    )

    model: ModelName
    """A hub id such as `Qwen/Qwen3-8B` or, for GGUF, `Qwen/Qwen3-8B-GGUF:Q4_K_M`; or `pvc://claim/path`."""
    revision: Revision | None = None
    """A branch, tag or commit, resolved once. For `pvc://`, any text; a change starts a rollout."""
    token_secret_ref: SecretKey | None = None
    """The hub token, for gated and private models."""
    runtime: RuntimeName | None = None
    """The engine that serves the model. Default: the chart's `defaultRuntime`."""
    traffic: Traffic = Field(default_factory=Traffic)
    """The load to size for. Default: one useful replica."""
    slo: Slo = Field(default_factory=Slo)
    """Latency to size for. No default."""
    hardware: Hardware = Field(default_factory=Hardware)
    """What the replicas may run on."""
    engine: EngineOptions = Field(default_factory=EngineOptions)
    """The engine's settings."""
    autoscaling: Autoscaling = Field(default_factory=Autoscaling)
    """How replicas follow the load. A service starts at the plan's replicas, within these bounds."""
    replicas: int | None = Field(None, ge=0, le=MAX_REPLICAS)
    """A fixed count that overrides autoscaling. Set it once to hand over to an HPA or KEDA."""
    rollout: Rollout = Field(default_factory=Rollout)
    """How a new revision replaces the old."""
    model_cache: ModelCache | None = None
    """Where a hub model is downloaded once for all replicas. Default: each pod downloads its own copy."""
    quality_gate: QualityGate | None = None
    """Score each new revision against the old before it takes traffic, and undo it if it falls too far."""
    pod: PodOptions = Field(default_factory=PodOptions)
    """Settings for the engine's pods, and for the Jobs that read and score the model."""

    @property
    def source(self) -> Source:
        return parse_source(self.model, self.revision)

    @property
    def draft_source(self) -> Source | None:
        speculative = self.engine.speculative
        return parse_source(speculative.model) if speculative and speculative.model else None
