"""`spec.pod`: the parts of a pod that a user may set.

Kubernetes' own PodSpec schema is too large for a CRD, so the deep parts are free-form here and
checked when the pod's Job and Deployment are applied.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema, field_validator

from modelfleet.api.base import Input, Json, Rule
from modelfleet.api.units import ObjectName, Text, Word

Quantity = Annotated[Any, WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True})]


class EnvVar(Input):
    name: Word
    """The variable's name."""
    value: Text | None = None
    """Its value."""
    value_from: Json | None = None
    """Where its value comes from, as in a pod."""


class Resources(Input):
    requests: dict[str, Quantity] = Field({}, max_length=16)
    """Requests that replace or add to the planned ones."""
    limits: dict[str, Quantity] = Field({}, max_length=16)
    """Limits that replace or add to the planned ones."""


class VolumeMount(Input):
    name: Word
    """The volume to mount."""
    mount_path: Text
    """Where it appears in the container."""
    sub_path: Text | None = None
    """The path within the volume."""
    read_only: bool | None = None
    """Whether writes are refused."""


class Toleration(Input):
    key: Text | None = None
    """The taint's key; empty matches all."""
    operator: Literal["Equal", "Exists"] | None = None
    """How the value is compared."""
    value: Word | None = None
    """The taint's value."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect; empty matches all."""
    toleration_seconds: int | None = None
    """How long a NoExecute taint is borne."""


class SecretName(Input):
    name: ObjectName
    """A Secret in the service's namespace."""


class PodOptions(Input):
    rules = (
        Rule(
            "!has(self.labels) || !self.labels.exists(key, key.startsWith('modelfleet.dev/'))",
            lambda pod: not any(key.startswith("modelfleet.dev/") for key in pod.labels),
            "labels under modelfleet.dev/ are the operator's; use another prefix",
        ),
    )

    labels: dict[str, Word] = Field({}, max_length=64)
    """Extra labels."""
    annotations: dict[str, Text] = Field({}, max_length=64)
    """Extra annotations."""
    env: list[EnvVar] = Field([], max_length=128)
    """Environment variables; one named like the operator's replaces it."""
    resources: Resources | None = None
    """The engine's requests and limits. Set GPUs under `hardware`, not here."""
    volumes: list[Json] = Field([], max_length=32)
    """Extra volumes, as in a pod."""
    volume_mounts: list[VolumeMount] = Field([], max_length=32)
    """Extra mounts."""
    node_selector: dict[str, Word] = Field({}, max_length=32)
    """Labels that a node must have."""
    tolerations: list[Toleration] = Field([], max_length=32)
    """Taints to tolerate, beside the GPU's own."""
    affinity: Json | None = None
    """Affinity, as in a pod. The planned GPU is required on top of it."""
    priority_class_name: ObjectName | None = None
    """The pods' PriorityClass."""
    runtime_class_name: ObjectName | None = None
    """The pods' RuntimeClass, such as `nvidia`."""
    service_account_name: ObjectName | None = None
    """The pods' ServiceAccount. Its token is not mounted."""
    image_pull_secrets: list[SecretName] = Field([], max_length=16)
    """Secrets for pulling the images."""

    @field_validator("labels", "annotations", "node_selector", mode="before")
    @classmethod
    def _without_nulls(cls, entries: Any) -> Any:
        """The API server drops them."""
        if not isinstance(entries, dict):
            return entries
        return {key: value for key, value in entries.items() if value is not None}
