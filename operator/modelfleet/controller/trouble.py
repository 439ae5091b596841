"""Why pods are not running, in words that a user can act on."""

from dataclasses import dataclass

from modelfleet.api.base import Json
from modelfleet.controller.seen import Seen, true_condition

PATIENCE_SECONDS = 600
"""Time enough for a node autoscaler to bring a GPU node, or for a registry to come back."""
_FATAL_RESTARTS = 3
_LOG_CHARACTERS = 500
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
    troubles = [trouble for pod in seen.pods_of(revision) if (trouble := pod_trouble(seen, pod))]
    if refusal := true_condition(seen.deployments.get(revision, {}), "ReplicaFailure"):
        # Each refusal names another pod, and a message that kept changing would keep status changing.
        cause = refusal.get("message", "").rpartition("is forbidden: ")[2]
        overdue = seen.seconds_since(refusal["lastTransitionTime"]) > PATIENCE_SECONDS
        message = f"The API server refuses the pods: {cause}"
        troubles.append(
            Trouble("PodsRefused", message, is_fatal=overdue, lacks_room="exceeded quota" in cause)
        )
    return max(troubles, key=lambda trouble: (trouble.is_fatal, trouble.is_stalled), default=None)


def pod_trouble(seen: Seen, pod: Json) -> Trouble | None:
    if true_condition(pod, "Ready"):
        return None
    name, status = pod["metadata"]["name"], pod.get("status", {})
    overdue = seen.seconds_since(pod["metadata"]["creationTimestamp"]) > PATIENCE_SECONDS
    for condition in status.get("conditions") or []:
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable":
            cause = condition.get("message", "").partition(" preemption:")[0]
            message = f"No node takes pod {name}: {cause}"
            return Trouble("Unschedulable", message, overdue, overdue, lacks_room="Insufficient " in cause)
    for container in status.get("containerStatuses") or []:
        waiting = container.get("state", {}).get("waiting", {})
        if reason := _WAITING_REASONS.get(waiting.get("reason", "")):
            cause = waiting.get("message") or waiting["reason"]
            return Trouble(reason, f"Pod {name} cannot start: {cause}", is_fatal=overdue)
        if ended := container.get("state", {}).get("terminated") or container.get("lastState", {}).get(
            "terminated"
        ):
            restarts = container.get("restartCount", 0)
            return _crash(name, ended, restarts) if restarts else None
    return None


def _crash(pod: str, ended: Json, restarts: int) -> Trouble:
    is_fatal = restarts >= _FATAL_RESTARTS
    if ended.get("reason") == "OOMKilled":
        fix = "raise hardware.cpu.memory, or the memory under pod.resources"
        return Trouble("OutOfMemory", f"Pod {pod} was killed for lack of memory; {fix}.", is_fatal=is_fatal)
    message = f"Pod {pod} exited with code {ended.get('exitCode')}. {last_words(ended)}"
    return Trouble("EngineCrashed", message.strip(), is_fatal=is_fatal)


def last_words(ended: Json) -> str:
    return str(ended.get("message", "")).strip().rpartition("\n")[2][-_LOG_CHARACTERS:]
