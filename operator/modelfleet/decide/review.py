"""Reviews each revision's progress: whether it is ready, passes the gate, survives probation or is undone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from modelfleet.api.settings import Settings
from modelfleet.decide.jobs import JobReader, NoReport
from modelfleet.decide.revision_problems import own_restarts, revision_problem
from modelfleet.decide.snapshot import DesiredState, Workloads, timestamp, true_condition
from modelfleet.decide.target import waits_for_room
from modelfleet.decide.trial import follow_trial
from modelfleet.rollout.gate import Verdict
from modelfleet.rollout.probation import MOST_RESTARTS, PROBATION_SECONDS, fails_too_often
from modelfleet.rollout.revision import StoredRevision
from modelfleet.scaling.load import RequestCounts

_EXTENDED_RECHECK_SECONDS = 60


@dataclass(frozen=True)
class Review:
    revisions: list[StoredRevision]
    """Every revision as it should now be stored, newest first."""
    active: StoredRevision
    """The revision that should end up with every replica: the newest, unless that is on trial or undone."""
    trial: NoReport | None = None
    """What the quality gate is waiting for, while the newest revision is on trial."""
    verdict: Verdict | None = None
    """The quality gate's verdict, only in the reconcile that reads it."""


def review_revisions(
    desired: DesiredState,
    revisions: list[StoredRevision],
    jobs: JobReader,
    requests: Mapping[str, RequestCounts],
    settings: Settings,
) -> Review:
    """Bring each revision's marks up to date, and choose the active one. `revisions` is newest first."""
    workloads, revisions = jobs.workloads, list(revisions)
    for index, revision in reversed(list(enumerate(revisions))):
        has_way_back = any(other.is_good for other in revisions if other is not revision)
        counts = requests.get(revision.name, RequestCounts())
        revisions[index] = _follow_probation(revision, has_way_back, workloads, counts)

    newest, *rest = revisions
    good = [revision for revision in rest if revision.is_good]
    fallback = next(iter([r for r in good if r.name in workloads.deployments] or good), None)
    if newest.was_ready or newest.undone or not fallback:
        newest = newest if fallback else replace(newest, on_trial=False)
        return Review([newest, *rest], fallback if fallback and newest.undone else newest)

    newest = replace(newest, on_trial=desired.spec.quality_gate is not None)
    problem = revision_problem(workloads, newest)
    if problem and problem.is_fatal and not (problem.lacks_room and waits_for_room(desired.spec)):
        return Review([replace(newest, undone=f"It never became ready. {problem.message}"), *rest], fallback)
    if not newest.on_trial:
        return Review([newest, *rest], newest)

    found = follow_trial(desired, newest, fallback, jobs, settings)
    if isinstance(found, NoReport):
        return Review([newest, *rest], fallback, trial=found)
    if not found.passed:
        return Review(
            [replace(newest, undone=f"It failed the quality gate. {found.message}"), *rest], fallback
        )
    passed = replace(newest, on_trial=False, was_ready=True, probation_since=timestamp(workloads.now))
    return Review([passed, *rest], passed, verdict=found)


def probation_seconds_left(revision: StoredRevision, workloads: Workloads) -> float | None:
    """Return the time until a revision's probation may end, or None if it is not running one."""
    if not revision.probation_since or revision.name not in workloads.deployments:
        return None
    seconds = PROBATION_SECONDS - workloads.seconds_since(revision.probation_since)
    return seconds if seconds > 0 else _EXTENDED_RECHECK_SECONDS


def _follow_probation(
    revision: StoredRevision, has_way_back: bool, workloads: Workloads, requests: RequestCounts
) -> StoredRevision:
    """Start a revision's probation when it is first ready, and later pass it or undo it."""
    name = revision.name
    if revision.on_trial or revision.undone or name not in workloads.deployments:
        return revision
    is_ready = workloads.ready_replicas(name) > 0
    since = revision.probation_since
    # A revision that was retired on probation, and has been brought back, serves it again.
    is_back = since is not None and workloads.seconds_since(since) > workloads.age_seconds(name)
    if is_ready and (is_back or not revision.was_ready):
        since = _first_ready_at(workloads, name)
        revision = replace(revision, was_ready=True, probation_since=since)
    if not since or not has_way_back:
        return replace(revision, probation_since=None)

    restarts = own_restarts(workloads, name)
    if failure := _probation_failure(revision, workloads, restarts, requests):
        return replace(revision, probation_since=None, undone=f"It failed its probation. {failure}")
    if restarts:
        # A large model reloads too slowly to crash three times in ten minutes, so a pod must last that long.
        since = max(since, _first_ready_at(workloads, name))
    is_over = workloads.seconds_since(since) >= PROBATION_SECONDS
    is_well = is_ready or not workloads.wanted_replicas(name)
    return replace(revision, probation_since=None) if is_over and is_well else revision


def _first_ready_at(workloads: Workloads, revision: str) -> str:
    conditions = filter(None, (true_condition(pod, "Ready") for pod in workloads.pods_of(revision)))
    times = filter(None, (condition.get("lastTransitionTime") for condition in conditions))
    return min([timestamp(workloads.now), *times])


def _probation_failure(
    revision: StoredRevision, workloads: Workloads, restarts: int, requests: RequestCounts
) -> str | None:
    if restarts >= MOST_RESTARTS:
        problem = revision_problem(workloads, revision)
        return f"Its engines restarted {restarts} times. {problem.message if problem else ''}".rstrip()
    if fails_too_often(requests):
        return f"Its replicas failed {requests.failures:.0f} of {requests.attempts:.0f} requests."
    return None
