"""Why pods are not running, in words that a user can act on."""

import re
from dataclasses import dataclass, replace

from modelfleet.api.base import Json
from modelfleet.controller.seen import Seen, condition_of, true_condition

PATIENCE_SECONDS = 600
"""Time enough for a node autoscaler to bring a GPU node, or for a registry to come back."""
_CREATION_SECONDS = 1800  # An engine's image may be 20 GB.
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
class Trouble:
    """Something that stands between a service and its spec."""

    reason: str
    message: str
    is_stalled: bool = True
    """False while it may yet pass by itself."""
    is_fatal: bool = False
    """Whether a revision that has never been ready should be given up for it."""
    lacks_room: bool = False


def revision_trouble(seen: Seen, revision: str) -> Trouble | None:
    """The worst, where there are several."""
    pods = seen.pods_of(revision)
    troubles = [trouble for pod in pods if (trouble := pod_trouble(seen, pod))]
    if refusal := _refusal(seen, revision):
        troubles.append(refusal)
    if any("nodeName" in pod["spec"] for pod in pods):
        # The pods that found room may yet prove the revision.
        placing = ("Unschedulable", "PodsRefused")
        troubles = [replace(t, is_fatal=False) if t.reason in placing else t for t in troubles]
    return max(troubles, key=lambda trouble: (trouble.is_fatal, trouble.is_stalled), default=None)


def lost_replicas(seen: Seen, revision: str) -> int:
    """Those that are not ready and that nobody should wait for."""
    pods, refusal = seen.pods_of(revision), _refusal(seen, revision)
    lost = sum(bool((trouble := pod_trouble(seen, pod)) and trouble.is_fatal) for pod in pods)
    if refusal and refusal.is_fatal:
        lost += max(0, seen.deployments[revision]["spec"]["replicas"] - len(pods))
    return lost


def pod_trouble(seen: Seen, pod: Json) -> Trouble | None:
    if true_condition(pod, "Ready"):
        return None
    name, status = pod["metadata"]["name"], pod.get("status", {})
    scheduled, readiness = condition_of(pod, "PodScheduled"), condition_of(pod, "Ready")
    since = readiness.get("lastTransitionTime") or scheduled.get("lastTransitionTime")
    unready_seconds = seen.seconds_since(since or pod["metadata"]["creationTimestamp"])
    overdue = unready_seconds > PATIENCE_SECONDS
    if scheduled.get("reason") == "Unschedulable":
        cause = scheduled.get("message", "").partition(" preemption:")[0]
        message = f"No node takes pod {name}: {cause}"
        return Trouble("Unschedulable", message, overdue, overdue, lacks_room="Insufficient " in cause)
    containers = (status.get("initContainerStatuses") or []) + (status.get("containerStatuses") or [])
    for container in containers:
        if trouble := _container_trouble(name, container, readiness, overdue):
            return trouble
    return _slowness(pod, containers, unready_seconds)


def log_tail(ended: Json) -> str:
    """Without tokens, passwords in addresses, and signed queries."""
    lines = _SECRETS.sub("<hidden>", str(ended.get("message", ""))).strip().splitlines()
    return "\n".join(lines[-_LOG_LINES:])[-_LOG_CHARACTERS:]


def _refusal(seen: Seen, revision: str) -> Trouble | None:
    if not (refusal := true_condition(seen.deployments.get(revision, {}), "ReplicaFailure")):
        return None
    # Each refusal names another pod, and a message that kept changing would keep status changing.
    cause = refusal.get("message", "").rpartition("is forbidden: ")[2]
    overdue = seen.seconds_since(refusal["lastTransitionTime"]) > PATIENCE_SECONDS
    message = f"The API server refuses the pods: {cause}"
    return Trouble("PodsRefused", message, is_fatal=overdue, lacks_room="exceeded quota" in cause)


def _container_trouble(pod: str, container: Json, readiness: Json, overdue: bool) -> Trouble | None:
    state, restarts = container.get("state", {}), container.get("restartCount", 0)
    waiting = state.get("waiting", {})
    if reason := _WAITING_REASONS.get(waiting.get("reason", "")):
        cause = waiting.get("message") or waiting["reason"]
        return Trouble(reason, f"Pod {pod} cannot start: {cause}", is_fatal=overdue)
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    # `ready` is for an init container that succeeded in the end.
    if not ended or not restarts or container.get("ready"):
        return None
    is_fatal = restarts >= _FATAL_RESTARTS
    if ended.get("reason") == "OOMKilled":
        fix = "raise hardware.cpu.memory, or the memory under pod.resources"
        return Trouble("OutOfMemory", f"Pod {pod} was killed for lack of memory; {fix}.", is_fatal=is_fatal)
    # The log of a run that took requests may quote them, and more people read status than logs.
    took_requests = (readiness.get("lastTransitionTime") or "") > (ended.get("startedAt") or "~")
    tail = "" if took_requests else log_tail(ended)
    more = f"Its log ends: {tail}" if tail else f"See `kubectl logs --previous {pod}`."
    message = f"Pod {pod} exited with code {ended.get('exitCode')}. {more}"
    return Trouble("EngineCrashed", message, is_fatal=is_fatal)


def _slowness(pod: Json, containers: list[Json], unready_seconds: float) -> Trouble | None:
    name = pod["metadata"]["name"]
    if any("running" in container.get("state", {}) for container in containers):
        probe = pod["spec"]["containers"][0].get("startupProbe")
        if not probe or unready_seconds <= (allowed := probe["periodSeconds"] * probe["failureThreshold"]):
            return None
        message = f"Pod {name} is not ready after {allowed // 60} minutes; see `kubectl logs {name}`."
        return Trouble("NeverReady", message, is_fatal=True)
    if unready_seconds <= PATIENCE_SECONDS:
        return None
    message = (
        f"Pod {name} has no container yet; see `kubectl describe pod {name}`. Its image may be slow to pull, "
        "or a volume may be missing or held by another node, as a ReadWriteOnce claim is."
    )
    return Trouble("PodNotStarted", message, is_fatal=unready_seconds > _CREATION_SECONDS)
