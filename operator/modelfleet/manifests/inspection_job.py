"""The Job that reads a model's config and sizes, with the user's own token, claims and network."""

from modelfleet.api.base import Json
from modelfleet.api.identity import Owner
from modelfleet.api.settings import Settings
from modelfleet.api.source import HubSource
from modelfleet.api.spec import Spec
from modelfleet.manifests.job import REPORT_ARGUMENT, reporting_job
from modelfleet.manifests.model_access import claim_storage, hub_environment, path_of

_DEADLINE_SECONDS = 600


def inspection_job(owner: Owner, spec: Spec, refresh: str, commit: str | None, settings: Settings) -> Json:
    """Build the inspection Job. Pass `commit` if the model's revision has already been resolved."""
    arguments = ["inspect", f"--model={path_of(spec.source)}", REPORT_ARGUMENT]
    if isinstance(spec.source, HubSource):
        arguments.append(f"--revision={commit or spec.source.revision}")
    if spec.draft_source:
        arguments.append(f"--draft={path_of(spec.draft_source)}")
    access = spec.model_dump(include={"revision", "token_secret_ref", "pod"}, exclude_defaults=True)
    return reporting_job(
        owner,
        spec,
        settings,
        arguments,
        [arguments, refresh, access],
        claim_storage(spec),
        hub_environment(spec, settings),
        _DEADLINE_SECONDS,
    )
