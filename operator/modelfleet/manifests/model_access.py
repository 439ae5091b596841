"""How a model's files reach a pod: the volumes, the variables, and the containers that download."""

from dataclasses import dataclass
from posixpath import dirname
from urllib.parse import quote

from modelfleet.api.base import Json
from modelfleet.api.settings import Settings
from modelfleet.api.source import DEFAULT_QUANT, ClaimSource, HubSource, Source
from modelfleet.api.spec import Spec
from modelfleet.manifests.pod import USER_ID, Storage, literal, variables
from modelfleet.model.facts import ModelFacts

DOWNLOAD_CONTAINER = "download"
_ROOT = "/var/lib/modelfleet"
_DOWNLOADS = f"{_ROOT}/models"
_DOWNLOADS_VOLUME = "modelfleet-models"
_NEVER_PROXIED = "localhost,127.0.0.1,::1,.svc,.cluster.local"


@dataclass(frozen=True)
class PlacedModels:
    path: str
    draft_path: str | None
    storage: Storage
    """The volumes, with the engine's read-only mounts."""
    downloads: list[Json]
    """The init containers that download. The caller adds their resources."""
    own_disk_bytes: int
    security_context: Json


def place_models(spec: Spec, facts: ModelFacts, reads_gguf: bool, settings: Settings) -> PlacedModels:
    models = [(DOWNLOAD_CONTAINER, spec.source, facts)]
    if spec.draft_source and facts.draft:
        models.append((f"{DOWNLOAD_CONTAINER}-draft", spec.draft_source, facts.draft))
    from_hub = [(name, source, model) for name, source, model in models if isinstance(source, HubSource)]
    cache = spec.model_cache.claim_name if spec.model_cache and from_hub else None
    volumes, mounts = claim_storage(spec, cache)
    writable = {"name": _DOWNLOADS_VOLUME, "mountPath": _DOWNLOADS}
    if from_hub:
        backing = {"persistentVolumeClaim": {"claimName": cache}} if cache else {"emptyDir": {}}
        volumes.append({"name": _DOWNLOADS_VOLUME, **backing})
        mounts.append(writable | {"readOnly": True})
    downloads = [
        {
            "name": name,
            "image": settings.own_image("operator"),
            "args": literal(_fetch_arguments(source, model, reads_gguf, is_shared=bool(cache))),
            "env": hub_environment(spec, settings),
            "volumeMounts": [writable],
        }
        for name, source, model in from_hub
    ]
    path, *draft = (_engine_path(source, model, reads_gguf) for _, source, model in models)
    return PlacedModels(
        path=path,
        draft_path=next(iter(draft), None),
        storage=Storage(volumes, mounts),
        downloads=downloads,
        own_disk_bytes=0 if cache else sum(model.download_bytes for _, _, model in from_hub),
        # A new disk belongs to root. The policy spares a full one a walk over all its files at each start.
        security_context={"fsGroup": USER_ID, "fsGroupChangePolicy": "OnRootMismatch"} if cache else {},
    )


def path_of(source: Source) -> str:
    """Return the hub id, or the path in the pod, by which the inspection reads a model."""
    if isinstance(source, HubSource):
        return source.repo
    return f"{_ROOT}/claims/{source.claim}/{source.path}".rstrip("/")


def claim_storage(spec: Spec, cache: str | None = None) -> Storage:
    """Mount the claims of `pvc://` models, read-only.

    A pod that lists one claim twice never starts, so the `cache` claim reuses the downloads' volume.
    """
    storage = Storage([], [])
    claims = sorted({source.claim for source in _sources(spec) if isinstance(source, ClaimSource)})
    for index, claim in enumerate(claims):
        name = _DOWNLOADS_VOLUME if claim == cache else f"modelfleet-claim-{index}"
        if claim != cache:
            storage.volumes.append(
                {"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
            )
        storage.mounts.append({"name": name, "mountPath": path_of(ClaimSource(claim, "")), "readOnly": True})
    return storage


def model_environment(spec: Spec, settings: Settings) -> list[Json]:
    """Return the variables for reaching the hub.

    An engine gets them too, for what it fetches by itself, such as an adapter that `extraArgs` names.
    """
    values, hub = {"HF_HOME": "/tmp/huggingface", "HF_HUB_DISABLE_TELEMETRY": "1"}, settings.hub
    if all(isinstance(source, ClaimSource) for source in _sources(spec)):
        values["HF_HUB_OFFLINE"] = "1"
    else:
        if hub.endpoint:
            values["HF_ENDPOINT"] = hub.endpoint
        if hub.proxy:
            direct = f"{_NEVER_PROXIED},{hub.no_proxy}".rstrip(",")
            values |= {"HTTPS_PROXY": hub.proxy, "HTTP_PROXY": hub.proxy, "NO_PROXY": direct}
    found = variables(values)
    if spec.token_secret_ref:
        found.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": spec.token_secret_ref.to_json()}})
    return found


def hub_environment(spec: Spec, settings: Settings) -> list[Json]:
    """Return the hub's variables for the operator's own programs.

    These take the private CA from a variable, and so need no ConfigMap.
    """
    authority = {"MODELFLEET_CA_BUNDLE": settings.hub.ca_bundle} if settings.hub.ca_bundle else {}
    return model_environment(spec, settings) + variables(authority)


def _fetch_arguments(source: HubSource, model: ModelFacts, reads_gguf: bool, is_shared: bool) -> list[str]:
    repo, _, quant = source.repo.partition(":")
    return [
        *("fetch", f"--repo={repo}", f"--revision={model.commit or source.revision}"),
        f"--into={_folder(source, model)}",
        *([f"--gguf={model.gguf_file or quant or DEFAULT_QUANT}"] if reads_gguf else []),
        *([f"--projector={model.projector_file}"] if model.projector_file else []),
        *(["--mistral"] if model.file_format == "mistral" else []),
        *(["--shared"] if is_shared else []),
    ]


def _folder(source: HubSource, model: ModelFacts) -> str:
    """Return the download folder, which is named for the commit so that its files never change.

    A plan made from a config alone has no commit, and uses the revision's name.
    """
    version = model.commit or f"at-{quote(source.revision, safe='')}"
    if model.file_format == "mistral":
        version += "-mistral"  # An engine that saw these files beside the others would switch to them.
    return f"{_DOWNLOADS}/{source.repo.partition(':')[0]}/{version}"


def _engine_path(source: Source, model: ModelFacts, reads_gguf: bool) -> str:
    if isinstance(source, ClaimSource):
        path = path_of(source)
        folder = dirname(path) if path.endswith(".gguf") else path
        return f"{folder}/{model.gguf_file}" if model.gguf_file else path
    if not reads_gguf:
        return _folder(source, model)
    quant = source.repo.partition(":")[2] or DEFAULT_QUANT
    return f"{_folder(source, model)}/{model.gguf_file or quant.removesuffix('.gguf') + '.gguf'}"


def _sources(spec: Spec) -> list[Source]:
    return [source for source in (spec.source, spec.draft_source) if source]
