"""Why pods are not running, in words that a user can act on."""

import re
from dataclasses import dataclass, replace

from modelfleet.api.base import Json
from modelfleet.api.names import REVISION_LABEL
from modelfleet.decide.snapshot import Snapshot, condition_of, true_condition
from modelfleet.manifests.children import IN_PLACE_ANNOTATION
from modelfleet.manifests.model_access import DOWNLOAD_CONTAINER

PATIENCE_SECONDS = 600
"""Time enough for a node autoscaler to bring a GPU node, or for a registry to come back."""
_CREATION_SECONDS = 1800  # An engine's image may be 20 GB.
_ATTACH_SECONDS = 90
_FATAL_RESTARTS = 3
_LOG_LINES = 12
_LOG_CHARACTERS = 1500
_SECRETS = re.compile(r"\bhf_\w+|(?<=Bearer )\S+|(?<=://)[^/\s]+(?=@)|(?<=\w\?)\w[^\s'\"]*=[^\s'\"]*")
_WAITING_REASONS = {
    "ErrImagePull": "ImagePullFailed",
    "ImagePullBackOff": "ImagePullFailed",
    "ErrImageNeverPull": "ImagePullFailed",
    "InvalidImageName": "ImagePullFailed",
    "CreateContainerConfigError": "PodMisconfigured",
    "CreateContainerError": "PodMisconfigured",
}


@dataclass(frozen=True)
class Problem:
    """Something that stands between a service and its spec."""

    reason: str
    message: str
    is_stalled: bool = True
    """False while it may yet pass by itself."""
    is_fatal: bool = False
    """Whether a revision that has never been ready should be given up for it."""
    lacks_room: bool = False
    is_overdue: bool = False
    """Whether the wait for a place has outlasted our patience."""


def revision_problem(snapshot: Snapshot, revision: str) -> Problem | None:
    """The worst, where there are several."""
    pods = snapshot.pods_of(revision)
    troubles = [problem for pod in pods if (problem := pod_trouble(snapshot, pod))]
    if refusal := _refusal(snapshot, revision):
        troubles.append(refusal)
    if evictions := _evictions(snapshot, revision):
        troubles.append(evictions)
    if any("nodeName" in pod["spec"] for pod in pods) or _awaits_old_pods(snapshot, revision):
        # The pods that found room, or soon will, may yet prove the revision.
        placing = ("Unschedulable", "PodsRefused")
        troubles = [replace(t, is_fatal=False) if t.reason in placing else t for t in troubles]
    return max(troubles, key=lambda t: (t.is_fatal, t.is_stalled, t.reason != "Downloading"), default=None)


def lost_replicas(snapshot: Snapshot, revision: str) -> int:
    """Those that are not ready and that nobody should wait for."""
    pods, refusal = snapshot.pods_of(revision), _refusal(snapshot, revision)
    lost = sum(bool((problem := pod_trouble(snapshot, pod)) and problem.is_fatal) for pod in pods)
    if refusal and refusal.is_fatal:
        lost += max(0, snapshot.deployments[revision]["spec"]["replicas"] - len(pods))
    return lost


def pod_trouble(snapshot: Snapshot, pod: Json) -> Problem | None:
    if true_condition(pod, "Ready"):
        return None
    name, status = pod["metadata"]["name"], pod.get("status", {})
    scheduled, readiness = condition_of(pod, "PodScheduled"), condition_of(pod, "Ready")
    since = readiness.get("lastTransitionTime") or scheduled.get("lastTransitionTime")
    # The engine's image is pulled, and its model loaded, only after the download.
    downloaded = (true_condition(pod, "Initialized") or {}).get("lastTransitionTime") or ""
    unready_seconds = snapshot.seconds_since(max(since or pod["metadata"]["creationTimestamp"], downloaded))
    overdue = unready_seconds > PATIENCE_SECONDS
    if scheduled.get("reason") == "Unschedulable":
        cause = scheduled.get("message", "").partition(" preemption:")[0]
        message = f"No node takes pod {name}: {cause}"
        return Problem(
            "Unschedulable", message, overdue, overdue, "Insufficient " in cause, is_overdue=overdue
        )
    containers = (status.get("initContainerStatuses") or []) + (status.get("containerStatuses") or [])
    for container in containers:
        if problem := _container_trouble(name, container, readiness, overdue):
            return problem
    return (
        _download(pod, containers, unready_seconds)
        or _claim_held_elsewhere(snapshot, pod, unready_seconds)
        or _slowness(pod, unready_seconds)
    )


def log_tail(ended: Json) -> str:
    """Without tokens, passwords in addresses, and signed queries."""
    lines = _SECRETS.sub("<hidden>", str(ended.get("message", ""))).strip().splitlines()
    return "\n".join(lines[-_LOG_LINES:])[-_LOG_CHARACTERS:]


def _awaits_old_pods(snapshot: Snapshot, revision: str) -> bool:
    """The replica that gave way may take its whole grace period, on top of the usual wait for a node."""
    if not (deployment := snapshot.deployments.get(revision)):
        return False
    if IN_PLACE_ANNOTATION not in deployment["metadata"].get("annotations", {}):
        return snapshot.is_making_room
    grace_seconds = deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
    age_seconds = snapshot.seconds_since(deployment["metadata"]["creationTimestamp"])
    return snapshot.is_making_room or age_seconds < PATIENCE_SECONDS + grace_seconds


def _evictions(snapshot: Snapshot, revision: str) -> Problem | None:
    """Each is replaced by a pod with fresh clocks. They linger, so only an unproven revision's count."""
    if any(r.name == revision and r.was_ready for r in snapshot.revisions) or snapshot.ready_pods_of(
        revision
    ):
        return None
    ended = [
        pod
        for pod in snapshot.pods
        if pod["metadata"]["labels"].get(REVISION_LABEL) == revision
        and pod.get("status", {}).get("reason") in ("Evicted", "UnexpectedAdmissionError")
    ]
    if not ended:
        return None
    last = max(ended, key=lambda pod: pod["metadata"]["creationTimestamp"])
    message = f"Its node turned out pod {last['metadata']['name']}: {last['status'].get('message', '')}"
    is_fatal = len(ended) >= _FATAL_RESTARTS
    return Problem("PodEvicted", message, is_stalled=is_fatal, is_fatal=is_fatal)


def _refusal(snapshot: Snapshot, revision: str) -> Problem | None:
    if not (refusal := true_condition(snapshot.deployments.get(revision, {}), "ReplicaFailure")):
        return None
    # Each refusal names another pod, and a message that kept changing would keep status changing.
    cause = refusal.get("message", "").rpartition("is forbidden: ")[2]
    overdue = snapshot.seconds_since(refusal["lastTransitionTime"]) > PATIENCE_SECONDS
    message = f"The API server refuses the pods: {cause}"
    return Problem(
        "PodsRefused", message, is_fatal=overdue, lacks_room="exceeded quota" in cause, is_overdue=overdue
    )


def _container_trouble(pod: str, container: Json, readiness: Json, overdue: bool) -> Problem | None:
    state, restarts = container.get("state", {}), container.get("restartCount", 0)
    waiting = state.get("waiting", {})
    if reason := _WAITING_REASONS.get(waiting.get("reason", "")):
        cause = waiting.get("message") or waiting["reason"]
        return Problem(reason, f"Pod {pod} cannot start: {cause}", is_fatal=overdue)
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    # `ready` is for an init container that succeeded in the end.
    if not ended or not restarts or container.get("ready"):
        return None
    is_fatal = restarts >= _FATAL_RESTARTS
    if ended.get("reason") == "OOMKilled":
        fix = "raise hardware.cpu.memory, or the memory under pod.resources"
        return Problem("OutOfMemory", f"Pod {pod} was killed for lack of memory; {fix}.", is_fatal=is_fatal)
    if container["name"].startswith(DOWNLOAD_CONTAINER):
        # Each try goes on from the last, and the hub may come back.
        message = f"Pod {pod} could not download the model. Its log ends: {log_tail(ended)}"
        return Problem("DownloadFailed", message, is_fatal=is_fatal and overdue)
    # The log of a run that took requests may quote them, and more people read status than logs.
    took_requests = (readiness.get("lastTransitionTime") or "") > (ended.get("startedAt") or "~")
    tail = "" if took_requests else log_tail(ended)
    more = f"Its log ends: {tail}" if tail else f"See `kubectl logs --previous {pod}`."
    message = f"Pod {pod} exited with code {ended.get('exitCode')}. {more}"
    return Problem("EngineCrashed", message, is_fatal=is_fatal)


def _download(pod: Json, containers: list[Json], unready_seconds: float) -> Problem | None:
    """Never fatal: the download gives up by itself once the hub falls silent."""
    running = (c["name"] for c in containers if "running" in c.get("state", {}))
    if not (container := next((name for name in running if name.startswith(DOWNLOAD_CONTAINER)), None)):
        return None
    name = pod["metadata"]["name"]
    message = (
        f"Pod {name} is downloading the model; `kubectl logs {name} -c {container}` shows how far it is."
    )
    return Problem(
        "Downloading", message, is_stalled=unready_seconds > (_start_seconds(pod) or PATIENCE_SECONDS)
    )


def _claim_held_elsewhere(snapshot: Snapshot, pod: Json, unready_seconds: float) -> Problem | None:
    """The scheduler ignores ReadWriteOnce, and the pod then waits in silence for its volume."""
    node = pod["spec"].get("nodeName")
    if not node or unready_seconds < _ATTACH_SECONDS or _has_its_volumes(pod):
        return None
    for other in snapshot.pods:
        is_elsewhere = other["spec"].get("nodeName") not in (None, node) and _has_its_volumes(other)
        if is_elsewhere and (shared := sorted(_claims(pod) & _claims(other))):
            message = (
                f"Pod {pod['metadata']['name']} has not started on node {node}, and claim {shared[0]} is in "
                "use on another node. If the claim is ReadWriteOnce, use a ReadWriteMany one, keep the "
                "replicas on one node with pod.nodeSelector, or let each pod download its own copy."
            )
            return Problem("ClaimInUse", message, is_fatal=unready_seconds > _CREATION_SECONDS)
    return None


def _has_its_volumes(pod: Json) -> bool:
    return bool(true_condition(pod, "PodReadyToStartContainers", "Ready"))


def _claims(pod: Json) -> set[str]:
    volumes = pod["spec"].get("volumes", [])
    return {v["persistentVolumeClaim"]["claimName"] for v in volumes if "persistentVolumeClaim" in v}


def _start_seconds(pod: Json) -> int | None:
    probe = pod["spec"]["containers"][0].get("startupProbe")
    return probe["periodSeconds"] * probe["failureThreshold"] if probe else None


def _slowness(pod: Json, unready_seconds: float) -> Problem | None:
    name, containers = pod["metadata"]["name"], pod.get("status", {}).get("containerStatuses") or []
    if any("running" in container.get("state", {}) for container in containers):
        if not (allowed := _start_seconds(pod)) or unready_seconds <= allowed:
            return None
        message = f"Pod {name} is not ready after {allowed // 60} minutes; see `kubectl logs {name}`."
        return Problem("NeverReady", message, is_fatal=True)
    if unready_seconds <= PATIENCE_SECONDS:
        return None
    message = (
        f"Pod {name} has no container yet; see `kubectl describe pod {name}`. Its image may be slow to pull, "
        "or a volume may be missing or held by another node, as a ReadWriteOnce claim is."
    )
    return Problem("PodNotStarted", message, is_fatal=unready_seconds > _CREATION_SECONDS)
