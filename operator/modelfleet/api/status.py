"""The `status` of an InferenceService: the only part of it that the operator writes."""

from typing import Annotated, Literal

from pydantic import Field

from modelfleet.api.base import Record
from modelfleet.api.plan import Plan

Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


class Condition(Record):
    type: str
    """Ready, Reconciling, Stalled, Degraded or UpToDate."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, and what to change."""
    observed_generation: int | None = None
    """The generation of the spec that it describes."""
    last_transition_time: Timestamp
    """When `status` last changed."""


class Measured(Record):
    kv_cache_tokens: int
    """Tokens that the smallest replica's KV cache really holds."""
    warning: str | None = None
    """Present when that is over 10% short of the plan."""


class Scaling(Record):
    desired_replicas: int
    """Replicas that the service should have."""
    reason: str
    """Why, in one word."""
    message: str
    """The figures at the time of that decision."""
    revision: str | None = None
    """The revision whose replicas desiredReplicas counts."""
    last_scale_time: Timestamp | None = None
    """When desiredReplicas last changed."""
    signals: list[str] | None = None
    """What the load is read from, of: queue, kv, running, tokens, gateway and prometheus."""
    blocked: str | None = None
    """Present while a quota, or a lack of GPUs or other room, keeps replicas from starting."""


class RevisionStatus(Record):
    name: str
    """The name of the revision's Deployment and ControllerRevision."""
    model: str
    """The model that its pods serve, which differs from `spec.model` until a rollout ends."""
    runtime: str
    """The engine that its pods run."""
    gpu: str | None = None
    """The card that its pods use. It is absent on the CPU."""
    gpus_per_replica: int
    """The GPUs in each replica, or 0 on the CPU."""
    max_num_seqs: int
    """The most requests that one replica runs at once."""
    kv_cache_tokens: int
    """The tokens that one replica's KV cache holds: measured if the engine reports it, or else planned."""
    max_model_len: int | None = None
    """The most tokens that one request's prompt and answer may have together."""
    replicas: int
    """The revision's pods."""
    ready_replicas: int
    """The revision's pods that take requests."""


class Status(Record):
    observed_generation: int = -1
    """The generation of the spec that this status describes; -1 before the first."""
    state: str | None = None
    """`Ready`, `ScaledToZero`, or the reason of the Stalled or Reconciling condition."""
    conditions: list[Condition] = Field(
        [], json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """Ready, Reconciling, Stalled, Degraded and UpToDate."""
    url: str | None = None
    """The OpenAI base URL, ending in /v1."""
    replicas: int = 0
    """Pods of every revision."""
    ready_replicas: int = 0
    """Pods that take requests."""
    selector: str | None = None
    """Selects the engine pods of every revision, for the scale subresource."""
    image: str | None = None
    """The engine's image."""
    model_revision: str | None = None
    """The commit that `spec.revision` resolved to."""
    plan: Plan | None = None
    """How the service was sized."""
    revisions: list[RevisionStatus] = Field([])
    """The revisions that have pods, newest first."""
    measured: Measured | None = None
    """What the engine really got."""
    scaling: Scaling | None = None
    """The last scaling decision."""

    def holding(self, kind: str) -> Condition | None:
        """The condition of this type, if it is true."""
        return next((c for c in self.conditions if c.type == kind and c.status == "True"), None)
