"""What the engine's pods and the inspection pod share: access to the model, and `spec.pod`."""

from collections.abc import Mapping

from modelfleet.api.base import Json
from modelfleet.api.identity import Owner
from modelfleet.api.source import ClaimSource, HubSource, Source
from modelfleet.api.spec import Spec
from modelfleet.manifests.names import NAME_ANNOTATION
from modelfleet.settings import Settings

_USER_ID = 65532
_ROOT = "/var/lib/modelfleet"
_MOUNTS = {"modelfleet-tmp": "/tmp", "modelfleet-downloads": f"{_ROOT}/downloads"}


def path_of(source: Source) -> str:
    """What a program in the pod is told to load."""
    if isinstance(source, HubSource):
        return source.repo
    return f"{_ROOT}/claims/{source.claim}/{source.path}".rstrip("/")


def pod_template(
    owner: Owner,
    spec: Spec,
    settings: Settings,
    *,
    labels: dict[str, str],
    container: Json,
    environment: Mapping[str, str],
    pod: Json,
) -> Json:
    """`container` and `pod`, completed so that they pass the `restricted` Pod Security level."""
    options = spec.pod.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    volumes, mounts = _storage(spec)
    container = container | {
        "env": _merged("name", _environment(spec, settings, environment), options.pop("env", [])),
        "volumeMounts": _merged(
            "mountPath", mounts + container.get("volumeMounts", []), options.pop("volumeMounts", [])
        ),
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    options.pop("resources", None)
    meta = {
        "labels": options.pop("labels", {}) | labels,
        "annotations": options.pop("annotations", {}) | {NAME_ANNOTATION: owner.name},
    }
    completed = {
        "containers": [container],
        "volumes": volumes + pod.get("volumes", []) + options.get("volumes", []),
        "tolerations": pod.get("tolerations", []) + options.get("tolerations", []),
        "automountServiceAccountToken": False,
        # Service links would turn a Service named `vllm` into VLLM_PORT=tcp://...
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER_ID,
            "runAsGroup": _USER_ID,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return {"metadata": meta, "spec": options | pod | completed}


def gpu_toleration(resource: str) -> Json:
    """GPU nodes are tainted with their vendor's main resource, whichever slice a pod asks for."""
    return {"key": f"{resource.partition('/')[0]}/gpu", "operator": "Exists", "effect": "NoSchedule"}


def _sources(spec: Spec) -> list[Source]:
    return [source for source in (spec.source, spec.draft_source) if source]


def _storage(spec: Spec) -> tuple[list[Json], list[Json]]:
    volumes: list[Json] = [{"name": name, "emptyDir": {}} for name in _MOUNTS]
    mounts: list[Json] = [{"name": name, "mountPath": path} for name, path in _MOUNTS.items()]
    claims = sorted({source.claim for source in _sources(spec) if isinstance(source, ClaimSource)})
    for index, claim in enumerate(claims):
        name = f"modelfleet-claim-{index}"
        volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
        mounts.append({"name": name, "mountPath": path_of(ClaimSource(claim, "")), "readOnly": True})
    return volumes, mounts


def _environment(spec: Spec, settings: Settings, extra: Mapping[str, str]) -> list[Json]:
    values = {
        # The user id has no entry in the image's password file, which torch would look up.
        "USER": "modelfleet",
        "HOME": "/tmp",
        "HF_HOME": _MOUNTS["modelfleet-downloads"],
        "HF_HUB_DISABLE_TELEMETRY": "1",
        **extra,
    }
    if all(isinstance(source, ClaimSource) for source in _sources(spec)):
        values["HF_HUB_OFFLINE"] = "1"
    elif settings.hub.endpoint:
        values["HF_ENDPOINT"] = settings.hub.endpoint
    variables: list[Json] = [{"name": name, "value": value} for name, value in values.items()]
    if spec.token_secret_ref:
        variables.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": spec.token_secret_ref.to_json()}})
    return variables


def _merged(key: str, ours: list[Json], users: list[Json]) -> list[Json]:
    return list({item[key]: item for item in ours + users}.values())
