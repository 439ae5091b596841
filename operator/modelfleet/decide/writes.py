"""The writes that would make a service's children what they should be; none when they already are."""

from dataclasses import dataclass
from typing import Any

from kubernetes.utils.quantity import parse_quantity

from modelfleet.api import kinds, names
from modelfleet.api.base import Json
from modelfleet.api.identity import API_VERSION, GROUP, KIND
from modelfleet.api.settings import Settings
from modelfleet.decide.problems import lost_replicas
from modelfleet.decide.serving import Serving
from modelfleet.decide.snapshot import Snapshot
from modelfleet.manifests import children, guards

_APPLIED_ANNOTATION = f"{GROUP}/applied"
_RETIRED_REVISIONS_KEPT = 3
# What is added to these changes their meaning: a selector with a label too many selects nothing.
_EXACT_KEYS = ("selector", "podSelector", "ingress")
_QUANTITY_KEYS = ("resources", "sizeLimit", "divisor")


@dataclass(frozen=True)
class Apply:
    kind: kinds.Kind
    body: Json
    is_vital: bool = False
    """Whether the writes after it must not be made without it."""
    uid: str | None = None
    """Of the object that it changes; None makes a new one."""


@dataclass(frozen=True)
class Merge:
    kind: kinds.Kind
    name: str
    patch: Json


@dataclass(frozen=True)
class Delete:
    kind: kinds.Kind
    meta: Json


Write = Apply | Merge | Delete


def job_writes(snapshot: Snapshot, jobs: list[Json]) -> list[Write]:
    wanted = {job["metadata"]["name"]: job for job in jobs}
    created: list[Write] = [
        Apply(kinds.JOBS, job) for name, job in wanted.items() if name not in snapshot.jobs
    ]
    return created + _deletions(
        kinds.JOBS, [live for name, live in snapshot.jobs.items() if name not in wanted]
    )


def policy_writes(snapshot: Snapshot, settings: Settings) -> list[Write]:
    if policy := guards.network_policy(snapshot.owner, settings):
        return _applied(kinds.POLICIES, policy, snapshot.policies.get(policy["metadata"]["name"]))
    return _deletions(kinds.POLICIES, list(snapshot.policies.values()))


def serving_writes(snapshot: Snapshot, serving: Serving) -> list[Write]:
    """In an order that is safe to stop at any point: record, then add, then take away."""
    writes: list[Write] = []
    stored = {revision.name: revision for revision in snapshot.revisions}
    for revision in serving.revisions:
        if revision.name not in stored:
            # Nothing may run that could not be replayed.
            writes.append(
                Apply(kinds.REVISIONS, children.controller_revision(snapshot.owner, revision), True)
            )
        elif (progress := children.revision_progress(revision)) != children.revision_progress(
            stored[revision.name]
        ):
            writes.append(Merge(kinds.REVISIONS, revision.name, progress))

    if not is_service_name_taken(snapshot):
        only = _only_revision_to_select(snapshot, serving)
        service = children.service(snapshot.owner, only)
        writes += _applied(kinds.SERVICES, service, snapshot.service, is_vital=only is not None)

    by_name = {revision.name: revision for revision in serving.revisions}
    for name, replicas in serving.step.replicas.items():
        deployment = children.deployment(snapshot.owner, by_name[name], replicas)
        if name == next(iter(serving.step.replicas)) and serving.step.in_place_of is not None:
            deployment = names.annotated(
                deployment, {children.IN_PLACE_ANNOTATION: str(serving.step.in_place_of)}
            )
        writes += _applied(kinds.DEPLOYMENTS, deployment, snapshot.deployments.get(name))
    budget = guards.disruption_budget(
        snapshot.owner, sum(lost_replicas(snapshot, n) for n in serving.step.replicas)
    )
    writes += _applied(kinds.BUDGETS, budget, snapshot.budgets.get(budget["metadata"]["name"]))

    # A Deployment whose revision someone deleted cannot be stepped down, so it waits for its successor.
    is_replaced = snapshot.ready_replicas(serving.active.name) >= serving.scale.replicas
    # The API server may yet refuse the successor.
    has_successor = serving.active.name in snapshot.deployments
    unwanted = [
        live
        for name, live in snapshot.deployments.items()
        if has_successor and name not in serving.step.replicas and (name in by_name or is_replaced)
    ]
    last_good = next((r.name for r in serving.revisions if r.was_ready), None)
    in_use = {*snapshot.deployments, *serving.step.replicas, last_good}
    retired = [snapshot.stored_revisions[r.name] for r in serving.revisions[1:] if r.name not in in_use]
    return (
        writes
        + _deletions(kinds.DEPLOYMENTS, unwanted)
        + _deletions(kinds.REVISIONS, retired[_RETIRED_REVISIONS_KEPT:])
    )


def stops_pods(snapshot: Snapshot, writes: list[Write]) -> bool:
    def stops(write: Write) -> bool:
        if write.kind != kinds.DEPLOYMENTS or not isinstance(write, Apply):
            return write.kind == kinds.DEPLOYMENTS
        live = snapshot.deployments.get(write.body["metadata"]["name"])
        return live is not None and write.body["spec"]["replicas"] < live["spec"]["replicas"]

    return any(map(stops, writes))


def is_service_name_taken(snapshot: Snapshot) -> bool:
    """What an earlier InferenceService of this name left for the garbage collector is ours to reuse."""
    return snapshot.service is not None and not any(
        (owner["apiVersion"], owner["kind"], owner["name"]) == (API_VERSION, KIND, snapshot.owner.name)
        for owner in snapshot.service["metadata"].get("ownerReferences", [])
    )


def _only_revision_to_select(snapshot: Snapshot, serving: Serving) -> str | None:
    """A good one, from before a revision on trial has a pod until after it has none."""
    running = {*serving.step.replicas, *snapshot.deployments}
    if not any(r.on_trial and (r.name in running or snapshot.pods_of(r.name)) for r in serving.revisions):
        return None
    good = [r.name for r in serving.revisions if r.was_ready]
    return max(good, key=snapshot.ready_replicas, default=serving.active.name)


def _deletions(kind: kinds.Kind, objects: list[Json]) -> list[Write]:
    return [Delete(kind, item["metadata"]) for item in objects if "deletionTimestamp" not in item["metadata"]]


def _applied(kind: kinds.Kind, wanted: Json, live: Json | None, is_vital: bool = False) -> list[Write]:
    # The digest shows a field that we have stopped setting; the comparison shows others' edits.
    wanted = names.annotated(wanted, {_APPLIED_ANNOTATION: names.digest(wanted)})
    if live is None:
        return [Apply(kind, wanted, is_vital)]
    is_exact = all(live["spec"].get(key) == wanted["spec"].get(key) for key in _EXACT_KEYS)
    if is_exact and all(_holds(live[part], wanted[part]) for part in ("metadata", "spec")):
        return []
    return [Apply(kind, wanted, is_vital, live["metadata"]["uid"])]


def _holds(live: Any, wanted: Any, is_quantity: bool = False) -> bool:
    """Whether `live` has all of `wanted`, allowing for what the API server adds, drops and respells."""
    if live is None:
        return not wanted
    if isinstance(wanted, dict):
        return isinstance(live, dict) and all(
            _holds(live.get(key), value, is_quantity or key in _QUANTITY_KEYS)
            for key, value in wanted.items()
        )
    if isinstance(wanted, list) and all(isinstance(item, dict) for item in wanted):
        return isinstance(live, list) and all(any(_holds(has, item) for has in live) for item in wanted)
    if live == wanted:
        return True
    try:
        return is_quantity and parse_quantity(str(live)) == parse_quantity(str(wanted))
    except ValueError:
        return False
