"""The Job that reads a model's config and sizes, with the user's own token, claims and network."""

from modelfleet.api.base import Json
from modelfleet.api.identity import Owner
from modelfleet.api.source import HubSource
from modelfleet.api.spec import Spec
from modelfleet.manifests import names
from modelfleet.manifests.pod import gpu_toleration, path_of, pod_template
from modelfleet.settings import Settings

CONTAINER = "inspect"
_DEADLINE_SECONDS = 600


def inspection_job(owner: Owner, spec: Spec, refresh: str, commit: str | None, settings: Settings) -> Json:
    """`commit` is what the model's revision has already resolved to, if it has."""
    arguments = ["inspect", f"--model={path_of(spec.source)}", "--report=/dev/termination-log"]
    if isinstance(spec.source, HubSource):
        arguments.append(f"--revision={commit or spec.source.revision}")
    if spec.draft_source:
        arguments.append(f"--draft={path_of(spec.draft_source)}")
    labels = names.labels(owner, "inspect")
    template = pod_template(
        owner,
        spec,
        settings,
        labels=labels,
        container={
            "name": CONTAINER,
            "image": settings.own_image("operator"),
            "args": arguments,
            "resources": {
                "requests": {"cpu": "50m", "memory": "128Mi"},
                "limits": {"cpu": "1", "memory": "512Mi"},
            },
        },
        environment={},
        pod={
            "restartPolicy": "Never",
            # `spec.pod` may confine it to GPU nodes.
            "tolerations": [gpu_toleration("nvidia.com/gpu"), gpu_toleration("amd.com/gpu")],
        },
    )
    # The chart's values stay out of the name, so that an upgrade reads no model again.
    inputs = spec.model_dump(include={"revision", "token_secret_ref", "pod"}, exclude_defaults=True)
    suffix = names.digest([owner.uid, arguments, refresh, inputs])
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": names.metadata(owner, names.child_name(owner.name, f"inspect-{suffix}"), labels),
        "spec": {"backoffLimit": 0, "activeDeadlineSeconds": _DEADLINE_SECONDS, "template": template},
    }
