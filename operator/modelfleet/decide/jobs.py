"""What a reporting Job has found so far, and when to run a failed one again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from pydantic import ValidationError

from modelfleet.api.base import Json
from modelfleet.decide.problems import Problem, log_tail, pod_trouble
from modelfleet.decide.snapshot import Snapshot, is_owned_by, true_condition

T = TypeVar("T")

_SOONEST_RETRY_SECONDS = 15
_LATEST_RETRY_SECONDS = 900
_RETRYING = " It will be tried again."


@dataclass(frozen=True)
class Unread:
    """The Job has no result yet."""

    problem: Problem
    retry_in_seconds: float | None = None
    """When to replace a failed Job; 0 or less is now."""

    @property
    def is_due(self) -> bool:
        return self.retry_in_seconds is not None and self.retry_in_seconds <= 0


def read_job(
    snapshot: Snapshot,
    wanted: Json,
    read_report: Callable[[str], T | Problem],
    running: Problem,
    failed_reason: str,
) -> T | Unread:
    """`running` is what to say meanwhile, and `failed_reason` is for a Job that ends with no report."""
    name = wanted["metadata"]["name"]
    job = snapshot.jobs.get(name)
    pods = [pod for pod in snapshot.pods if job and is_owned_by(pod, job["metadata"]["uid"])]
    # The container's end, not the Job's: a service mesh's sidecar keeps a Job running for ever.
    for pod in pods:
        if ended := _ending(pod, wanted["spec"]["template"]["spec"]["containers"][0]["name"]):
            try:
                found = read_report(ended.get("message", ""))
            except ValidationError:
                cause = log_tail(ended) or ended.get("reason", "no message")
                found = Problem(
                    failed_reason, f"Job {name} exited with code {ended.get('exitCode')}: {cause}"
                )
            if not isinstance(found, Problem):
                return found
            return _failed(snapshot, found, ended.get("finishedAt") or pod["metadata"]["creationTimestamp"])

    if job and (end := true_condition(job, "Failed", "Complete")):
        cause = f"Job {name} left no report ({end.get('reason', end['type'])}); see `kubectl describe job`."
        ended_at = end.get("lastTransitionTime") or job["metadata"]["creationTimestamp"]
        return _failed(snapshot, Problem(failed_reason, cause), ended_at)
    stuck = next(filter(None, (pod_trouble(snapshot, pod) for pod in pods)), None)
    return Unread(stuck or _earlier_failure(snapshot) or running)


def _ending(pod: Json, container: str) -> Json | None:
    containers = pod.get("status", {}).get("containerStatuses") or []
    return next((c.get("state", {}).get("terminated") for c in containers if c["name"] == container), None)


def _failed(snapshot: Snapshot, problem: Problem, failed_at: str) -> Unread:
    """Waits as long again as it had already been failing, which doubles the delay with no counter."""
    since_failure = snapshot.seconds_since(failed_at)
    stalled = snapshot.status.holding("Stalled")
    failing_seconds = snapshot.seconds_since(stalled.last_transition_time) - since_failure if stalled else 0
    delay = min(max(failing_seconds, _SOONEST_RETRY_SECONDS), _LATEST_RETRY_SECONDS)
    return Unread(replace(problem, message=problem.message + _RETRYING), delay - since_failure)


def _earlier_failure(snapshot: Snapshot) -> Problem | None:
    """Keeps the cause in view while the same spec is tried again."""
    stalled = snapshot.status.holding("Stalled")
    is_same_spec = snapshot.status.observed_generation == snapshot.resource["metadata"]["generation"]
    if stalled and is_same_spec and stalled.message.endswith(_RETRYING):
        return Problem(stalled.reason, stalled.message)
    return None
