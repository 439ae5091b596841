"""All that one decision is made from."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from modelfleet.api.base import Json
from modelfleet.api.identity import REFRESH_ANNOTATION, Owner
from modelfleet.api.names import REVISION_LABEL
from modelfleet.api.status import Status
from modelfleet.manifests.children import read_revision
from modelfleet.rollout.revision import StoredRevision
from modelfleet.scaling.history import LoadHistory

_LATE_STOP_SECONDS = 60


@dataclass(frozen=True)
class ClusterCapacity:
    """The cluster as the planner needs it. It is costly to read, so only planning does."""

    nodes: list[Json]
    pods: list[Json]
    """Those of others that hold a node's resources."""
    quotas: list[Json]


@dataclass(frozen=True)
class Snapshot:
    resource: Json
    now: datetime
    stored_revisions: dict[str, Json] = field(default_factory=dict)
    deployments: dict[str, Json] = field(default_factory=dict)
    jobs: dict[str, Json] = field(default_factory=dict)
    budgets: dict[str, Json] = field(default_factory=dict)
    policies: dict[str, Json] = field(default_factory=dict)
    pods: list[Json] = field(default_factory=list)
    service: Json | None = None
    """The Service of the name that we need, whoever owns it."""
    capacity: ClusterCapacity | None = None
    history: LoadHistory = field(default_factory=LoadHistory)
    kv_cache_tokens: dict[str, int] = field(default_factory=dict)
    """As measured, by revision."""
    may_update: bool = False
    """Whether it is this service's turn to take the chart's newer image."""

    @cached_property
    def owner(self) -> Owner:
        meta = self.resource["metadata"]
        return Owner(meta["namespace"], meta["name"], meta["uid"])

    @cached_property
    def status(self) -> Status:
        return Status.model_validate(self.resource.get("status", {}))

    @cached_property
    def revisions(self) -> list[StoredRevision]:
        """Newest first."""
        return sorted(map(read_revision, self.stored_revisions.values()), key=lambda r: -r.number)

    @property
    def revisions_in_use(self) -> list[StoredRevision]:
        """Without the retired, which are only a record: their cards and images may be long gone."""
        return [r for r in self.revisions if r is self.revisions[0] or r.name in self.deployments]

    @property
    def refresh(self) -> str:
        return str(self.resource["metadata"].get("annotations", {}).get(REFRESH_ANNOTATION, ""))

    @property
    def timestamp(self) -> str:
        return self.now.strftime("%Y-%m-%dT%H:%M:%SZ")

    def pods_of(self, revision: str) -> list[Json]:
        """Without those that are stopping or have ended."""
        return [
            pod
            for pod in self.pods
            if pod["metadata"]["labels"].get(REVISION_LABEL) == revision
            and "deletionTimestamp" not in pod["metadata"]
            and pod.get("status", {}).get("phase") not in ("Failed", "Succeeded")
        ]

    def ready_pods_of(self, revision: str) -> list[Json]:
        return [p for p in self.pods_of(revision) if true_condition(p, "Ready") and p["status"].get("podIP")]

    @property
    def is_making_room(self) -> bool:
        """Whether a stopping pod is about to give its room back. One on a lost node never does."""
        deadlines = filter(None, (pod["metadata"].get("deletionTimestamp") for pod in self.pods))
        return any(self.seconds_since(deadline) < _LATE_STOP_SECONDS for deadline in deadlines)

    def ready_replicas(self, revision: str) -> int:
        return int(self.deployments.get(revision, {}).get("status", {}).get("readyReplicas", 0))

    def seconds_since(self, timestamp: str) -> float:
        return (self.now - datetime.fromisoformat(timestamp)).total_seconds()


def pod_address(pod: Json, port_name: str, default_port: int) -> str:
    address = pod["status"]["podIP"]
    host = f"[{address}]" if ":" in address else address
    ports = (port for container in pod["spec"]["containers"] for port in container.get("ports", []))
    number = next((port["containerPort"] for port in ports if port.get("name") == port_name), default_port)
    return f"{host}:{number}"


def is_owned_by(item: Json, uid: str | None) -> bool:
    return any(owner["uid"] == uid for owner in item["metadata"].get("ownerReferences", []))


def condition_of(item: Json, kind: str) -> Json:
    """Empty if it has none."""
    return next((c for c in item.get("status", {}).get("conditions") or [] if c["type"] == kind), {})


def true_condition(item: Json, *kinds: str) -> Json | None:
    conditions = item.get("status", {}).get("conditions") or []
    return next((c for c in conditions if c["type"] in kinds and c["status"] == "True"), None)
