"""The writes that would make a service's children what they should be; none when they already are."""

from dataclasses import dataclass
from typing import Any

from kubernetes.utils.quantity import parse_quantity

from modelfleet.api.base import Json
from modelfleet.api.identity import API_VERSION, GROUP, KIND
from modelfleet.controller import kinds
from modelfleet.controller.seen import Seen
from modelfleet.controller.serving import Serving
from modelfleet.manifests import children, names

_APPLIED_ANNOTATION = f"{GROUP}/applied"
_RETIRED_REVISIONS_KEPT = 3
_QUANTITY_KEYS = ("resources", "sizeLimit", "divisor")


@dataclass(frozen=True)
class Apply:
    kind: kinds.Kind
    body: Json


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


def job_writes(seen: Seen, job: Json | None) -> list[Write]:
    name = job["metadata"]["name"] if job else None
    created: list[Write] = [Apply(kinds.JOBS, job)] if job and name not in seen.jobs else []
    return created + _deletions(kinds.JOBS, [live for other, live in seen.jobs.items() if other != name])


def serving_writes(seen: Seen, serving: Serving) -> list[Write]:
    """In an order that is safe to stop at any point: record, then add, then take away."""
    writes: list[Write] = []
    stored = {revision.name: revision for revision in seen.revisions}
    for revision in serving.revisions:
        if revision.name not in stored:
            writes.append(Apply(kinds.REVISIONS, children.controller_revision(seen.owner, revision)))
        elif (progress := children.revision_progress(revision)) != children.revision_progress(
            stored[revision.name]
        ):
            writes.append(Merge(kinds.REVISIONS, revision.name, progress))

    by_name = {revision.name: revision for revision in serving.revisions}
    for name, replicas in serving.step.replicas.items():
        deployment = children.deployment(seen.owner, by_name[name], replicas)
        if name == serving.active.name and serving.step.in_place_of is not None:
            deployment = names.annotated(
                deployment, {children.IN_PLACE_ANNOTATION: str(serving.step.in_place_of)}
            )
        writes += _applied(kinds.DEPLOYMENTS, deployment, seen.deployments.get(name))
    if not is_service_name_taken(seen):
        writes += _applied(kinds.SERVICES, children.service(seen.owner), seen.service)

    # A Deployment whose revision someone deleted cannot be stepped down, so it waits for its successor.
    is_replaced = seen.ready_replicas(serving.active.name) >= serving.scale.replicas
    unwanted = [
        live
        for name, live in seen.deployments.items()
        if name not in serving.step.replicas and (name in by_name or is_replaced)
    ]
    in_use = {*seen.deployments, *serving.step.replicas}
    retired = [seen.stored_revisions[r.name] for r in serving.revisions[1:] if r.name not in in_use]
    return (
        writes
        + _deletions(kinds.DEPLOYMENTS, unwanted)
        + _deletions(kinds.REVISIONS, retired[_RETIRED_REVISIONS_KEPT:])
    )


def is_service_name_taken(seen: Seen) -> bool:
    """What an earlier InferenceService of this name left for the garbage collector is ours to reuse."""
    return seen.service is not None and not any(
        (owner["apiVersion"], owner["kind"], owner["name"]) == (API_VERSION, KIND, seen.owner.name)
        for owner in seen.service["metadata"].get("ownerReferences", [])
    )


def _deletions(kind: kinds.Kind, objects: list[Json]) -> list[Write]:
    return [Delete(kind, item["metadata"]) for item in objects if "deletionTimestamp" not in item["metadata"]]


def _applied(kind: kinds.Kind, wanted: Json, live: Json | None) -> list[Write]:
    # The digest shows a field that we have stopped setting; the comparison shows others' edits.
    wanted = names.annotated(wanted, {_APPLIED_ANNOTATION: names.digest(wanted)})
    if live and all(_holds(live[part], wanted[part]) for part in ("metadata", "spec")):
        return []
    return [Apply(kind, wanted)]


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
