"""What the inspection Job has found so far."""

from dataclasses import dataclass, replace

from pydantic import ValidationError

from modelfleet.api.base import Json
from modelfleet.controller.seen import Seen, true_condition
from modelfleet.controller.trouble import Trouble, last_words, pod_trouble
from modelfleet.inspection.report import Report
from modelfleet.manifests.inspection_job import CONTAINER
from modelfleet.sizing.facts import ModelFacts

_SOONEST_RETRY_SECONDS = 15
_LATEST_RETRY_SECONDS = 900
_RETRYING = " It will be tried again."


@dataclass(frozen=True)
class Unread:
    """The model's facts are not known yet."""

    trouble: Trouble
    retry_in_seconds: float | None = None
    """When to replace a failed Job; 0 or less is now."""


def read_inspection(seen: Seen, job_name: str) -> ModelFacts | Unread:
    job = seen.jobs.get(job_name)
    pods = [
        pod
        for pod in seen.pods
        if job and any(o["uid"] == job["metadata"]["uid"] for o in pod["metadata"].get("ownerReferences", []))
    ]
    # The container's end, not the Job's: a service mesh's sidecar keeps a Job running for ever.
    for pod in pods:
        if ended := _ending(pod):
            found = _read_report(ended, job_name)
            if isinstance(found, ModelFacts):
                return found
            return _failed(seen, found, ended.get("finishedAt") or pod["metadata"]["creationTimestamp"])

    earlier = _earlier_failure(seen)
    if job and (end := true_condition(job, "Failed", "Complete")):
        cause = (
            f"Job {job_name} left no report ({end.get('reason', end['type'])}); see `kubectl describe job`."
        )
        trouble = Trouble("InspectionFailed", cause)
        return _failed(seen, trouble, end.get("lastTransitionTime") or job["metadata"]["creationTimestamp"])
    if stuck := next(filter(None, (pod_trouble(seen, pod) for pod in pods)), None):
        return Unread(stuck)
    return Unread(earlier or Trouble("Inspecting", f"Job {job_name} is reading the model.", is_stalled=False))


def _ending(pod: Json) -> Json | None:
    containers = pod.get("status", {}).get("containerStatuses") or []
    return next((c.get("state", {}).get("terminated") for c in containers if c["name"] == CONTAINER), None)


def _read_report(ended: Json, job_name: str) -> ModelFacts | Trouble:
    try:
        report = Report.model_validate_json(ended.get("message", ""))
    except ValidationError:
        report = None
    if report and report.facts:
        return report.facts
    if report and report.failure:
        return Trouble(report.failure.reason, report.failure.message)
    cause = last_words(ended) or ended.get("reason", "no message")
    return Trouble("InspectionFailed", f"Job {job_name} exited with code {ended.get('exitCode')}: {cause}")


def _failed(seen: Seen, trouble: Trouble, failed_at: str) -> Unread:
    """Waits as long again as it had already been failing, which doubles the delay with no counter."""
    since_failure = seen.seconds_since(failed_at)
    stalled = seen.status.holding("Stalled")
    failing_seconds = seen.seconds_since(stalled.last_transition_time) - since_failure if stalled else 0
    delay = min(max(failing_seconds, _SOONEST_RETRY_SECONDS), _LATEST_RETRY_SECONDS)
    return Unread(replace(trouble, message=trouble.message + _RETRYING), delay - since_failure)


def _earlier_failure(seen: Seen) -> Trouble | None:
    """Keeps the cause in view while the same spec is tried again."""
    stalled = seen.status.holding("Stalled")
    is_same_spec = seen.status.observed_generation == seen.resource["metadata"]["generation"]
    if stalled and is_same_spec and stalled.message.endswith(_RETRYING):
        return Trouble(stalled.reason, stalled.message)
    return None
