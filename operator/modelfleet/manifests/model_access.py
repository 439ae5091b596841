"""The volumes and variables with which a pod reaches its model."""

from modelfleet.api.base import Json
from modelfleet.api.source import ClaimSource, HubSource, Source
from modelfleet.api.spec import Spec
from modelfleet.manifests.pod import Storage, variables
from modelfleet.settings import Settings

_ROOT = "/var/lib/modelfleet"
_DOWNLOADS = f"{_ROOT}/downloads"


def path_of(source: Source) -> str:
    """What a program in the pod is told to load."""
    if isinstance(source, HubSource):
        return source.repo
    return f"{_ROOT}/claims/{source.claim}/{source.path}".rstrip("/")


def model_storage(spec: Spec) -> Storage:
    volumes: list[Json] = [{"name": "modelfleet-downloads", "emptyDir": {}}]
    mounts: list[Json] = [{"name": "modelfleet-downloads", "mountPath": _DOWNLOADS}]
    claims = sorted({source.claim for source in _sources(spec) if isinstance(source, ClaimSource)})
    for index, claim in enumerate(claims):
        name = f"modelfleet-claim-{index}"
        volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
        mounts.append({"name": name, "mountPath": path_of(ClaimSource(claim, "")), "readOnly": True})
    return Storage(volumes, mounts)


def model_environment(spec: Spec, settings: Settings) -> list[Json]:
    values = {"HF_HOME": _DOWNLOADS, "HF_HUB_DISABLE_TELEMETRY": "1"}
    if all(isinstance(source, ClaimSource) for source in _sources(spec)):
        values["HF_HUB_OFFLINE"] = "1"
    elif settings.hub.endpoint:
        values["HF_ENDPOINT"] = settings.hub.endpoint
    found = variables(values)
    if spec.token_secret_ref:
        found.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": spec.token_secret_ref.to_json()}})
    return found


def _sources(spec: Spec) -> list[Source]:
    return [source for source in (spec.source, spec.draft_source) if source]
