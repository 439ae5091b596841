"""The template of a replica's pod."""

import math

from modelfleet.api.base import Json
from modelfleet.api.identity import Owner
from modelfleet.api.source import HubSource, Source
from modelfleet.api.spec import Spec
from modelfleet.manifests import names
from modelfleet.manifests.model_access import model_environment, model_storage, path_of
from modelfleet.manifests.pod import gpu_toleration, pod_template, variables
from modelfleet.runtimes.base import DRAIN_SECONDS, PORT, Launch, ModelLocation, Runtime
from modelfleet.settings import Settings
from modelfleet.sizing.facts import ModelFacts
from modelfleet.sizing.shape import GpuShape, PodShape

# Proxies learn of a pod's removal after the kubelet does, and send it requests until then.
_UNPUBLISH_SECONDS = 5
_EXIT_SECONDS = 15
_START_SECONDS = 900
_SLOWEST_LOAD_BYTES_PER_SECOND = 5_000_000
_START_PROBE_SECONDS = 2


def engine_template(
    owner: Owner, spec: Spec, facts: ModelFacts, shape: PodShape, runtime: Runtime, settings: Settings
) -> Json:
    draft = _location(spec.draft_source, facts.draft) if spec.draft_source and facts.draft else None
    launch = Launch(owner.name, _location(spec.source, facts), draft, spec.engine, shape)
    labels = names.labels(owner, "engine")
    storage = model_storage(spec)
    container: Json = {
        "name": "engine",
        "image": runtime.image(spec, settings),
        "args": runtime.arguments(launch) + spec.engine.extra_args,
        "env": model_environment(spec, settings) + variables(runtime.environment),
        "volumeMounts": storage.mounts,
        "ports": [{"name": "http", "containerPort": PORT, "protocol": "TCP"}],
        "resources": _resources(spec, shape),
        "lifecycle": {"preStop": {"sleep": {"seconds": _UNPUBLISH_SECONDS}}},
        **_probes(runtime.health_path, shape.download_bytes),
    }
    if runtime.command:
        container["command"] = list(runtime.command)
    pod: Json = {
        "volumes": storage.volumes,
        "terminationGracePeriodSeconds": _UNPUBLISH_SECONDS + DRAIN_SECONDS + _EXIT_SECONDS,
        "topologySpreadConstraints": [
            {
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": labels},
            }
        ],
    }
    if shape.gpu:
        # NCCL and vLLM's workers need more than the 64 MB that a container gets.
        container["volumeMounts"] += [{"name": "modelfleet-shm", "mountPath": "/dev/shm"}]
        pod["volumes"] += [{"name": "modelfleet-shm", "emptyDir": {"medium": "Memory"}}]
        pod["tolerations"] = [gpu_toleration(shape.gpu.resource)]
        if shape.gpu.node_terms:
            pod["affinity"] = _on_nodes_with(shape.gpu, spec.pod.affinity or {})
    return pod_template(owner, spec, labels, container, pod)


def _location(source: Source, facts: ModelFacts) -> ModelLocation:
    return ModelLocation(path_of(source), facts.commit if isinstance(source, HubSource) else None)


def _resources(spec: Spec, shape: PodShape) -> Json:
    requests: Json = {
        "cpu": f"{round(shape.cpu_cores * 1000)}m",
        "memory": _mebibytes(shape.host_memory_bytes),
    }
    if isinstance(spec.source, HubSource):
        requests["ephemeral-storage"] = _mebibytes(shape.download_bytes * 1.1)
    limits: Json = {shape.gpu.resource: str(shape.gpu.count)} if shape.gpu else {"memory": requests["memory"]}
    requests |= limits
    if given := spec.pod.resources:
        # A planned figure beside one that the user gave could put a request above its limit.
        requests = {name: v for name, v in requests.items() if name not in given.limits} | given.requests
        limits = {name: v for name, v in limits.items() if name not in given.requests} | given.limits
    return {"requests": requests, "limits": limits}


def _mebibytes(size_bytes: float) -> str:
    return f"{math.ceil(size_bytes / 2**20)}Mi"


def _probes(path: str, download_bytes: int) -> Json:
    def probe(period_seconds: int, timeout_seconds: int, failures: int) -> Json:
        return {
            "httpGet": {"path": path, "port": "http"},
            "periodSeconds": period_seconds,
            "timeoutSeconds": timeout_seconds,
            "failureThreshold": failures,
        }

    start_seconds = _START_SECONDS + download_bytes / _SLOWEST_LOAD_BYTES_PER_SECOND
    return {
        "startupProbe": probe(_START_PROBE_SECONDS, 2, math.ceil(start_seconds / _START_PROBE_SECONDS)),
        "readinessProbe": probe(5, 5, 3),
        # Patient, because restarting an overloaded engine only moves its load to the others.
        "livenessProbe": probe(15, 10, 8),
    }


def _on_nodes_with(gpu: GpuShape, affinity: Json) -> Json:
    """The user's affinity and the card's. Terms are alternatives, so both holding is their product."""
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    node_affinity = affinity.get("nodeAffinity") or {}
    users_terms = (node_affinity.get(required) or {}).get("nodeSelectorTerms") or [{}]
    terms = [
        {key: theirs.get(key, []) + ours.get(key, []) for key in theirs | ours}
        for theirs in users_terms
        for ours in gpu.node_terms
    ]
    return affinity | {"nodeAffinity": node_affinity | {required: {"nodeSelectorTerms": terms}}}
