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
    """The name of the variable."""
    value: Text | None = None
    """The value of the variable. Anyone who can read the resource sees it, so use valueFrom for a secret."""
    value_from: Json | None = None
    """Where the value comes from, written as in a pod."""


class Resources(Input):
    requests: dict[str, Quantity] = Field({}, max_length=16)
    """Resource requests, which replace the planned ones of the same name."""
    limits: dict[str, Quantity] = Field({}, max_length=16)
    """Resource limits, which replace the planned ones of the same name."""


class VolumeMount(Input):
    name: Word
    """The name of the volume to mount."""
    mount_path: Text
    """The path at which the volume appears in the container."""
    sub_path: Text | None = None
    """The path within the volume to mount. Defaults to its root."""
    read_only: bool | None = None
    """Whether the volume is mounted read-only."""


class Toleration(Input):
    key: Text | None = None
    """The key of the taint to tolerate. An empty key matches every taint."""
    operator: Literal["Equal", "Exists"] | None = None
    """Whether the taint must have the given value (`Equal`) or may have any (`Exists`)."""
    value: Word | None = None
    """The value of the taint to tolerate."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The effect of the taint to tolerate. An empty effect matches all of them."""
    toleration_seconds: int | None = None
    """How long the pod may stay on a node after the node gets a NoExecute taint."""


class SecretName(Input):
    name: ObjectName
    """The name of a Secret in the service's namespace."""


class PodOptions(Input):
    rules = (
        Rule(
            "!has(self.labels) || !self.labels.exists(key, key.startsWith('modelfleet.dev/'))",
            lambda pod: not any(key.startswith("modelfleet.dev/") for key in pod.labels),
            "labels under modelfleet.dev/ are the operator's; use another prefix",
        ),
    )

    labels: dict[str, Word] = Field({}, max_length=64)
    """Labels to add to the pods. Keys under `modelfleet.dev/` are reserved for the operator."""
    annotations: dict[str, Text] = Field({}, max_length=64)
    """Annotations to add to the pods."""
    env: list[EnvVar] = Field([], max_length=128)
    """Environment variables to add. One with the same name as a variable of the operator's replaces it."""
    resources: Resources | None = None
    """The resources of the engine's container. Set GPUs under `hardware`, not here."""
    volumes: list[Json] = Field([], max_length=32)
    """Volumes to add, written as in a pod."""
    volume_mounts: list[VolumeMount] = Field([], max_length=32)
    """Where the added volumes are mounted."""
    node_selector: dict[str, Word] = Field({}, max_length=32)
    """Labels that a node must have to run the pods."""
    tolerations: list[Toleration] = Field([], max_length=32)
    """Taints that the pods tolerate. The operator adds the toleration for the GPU's own taint."""
    affinity: Json | None = None
    """Affinity rules, written as in a pod. The operator adds a rule that requires the planned card."""
    priority_class_name: ObjectName | None = None
    """The name of the pods' PriorityClass."""
    runtime_class_name: ObjectName | None = None
    """The name of the pods' RuntimeClass, such as `nvidia`."""
    service_account_name: ObjectName | None = None
    """The name of the pods' ServiceAccount. Its token is not mounted."""
    image_pull_secrets: list[SecretName] = Field([], max_length=16)
    """The Secrets to use when pulling the pods' images."""

    @field_validator("labels", "annotations", "node_selector", mode="before")
    @classmethod
    def _without_nulls(cls, entries: Any) -> Any:
        """Drop entries whose value is null, as the API server does."""
        if not isinstance(entries, dict):
            return entries
        return {key: value for key, value in entries.items() if value is not None}
