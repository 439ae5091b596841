"""GPUs that the node only advertises, and the images that run on the CPU in their place."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from e2e.cluster.base import Cluster, Image
from e2e.cluster.images import content_tag, image_name

GPU = "nvidia.com/gpu"
# A real GPU node has the cores, memory and disk that the plan asks for; this one may not.
SMALL_REQUESTS = {"resources": {"requests": {"cpu": "100m", "memory": "256Mi", "ephemeral-storage": "1Mi"}}}

_MEMORY_MIB = {"NVIDIA-L4": 23034, "NVIDIA-L40S": 46068}


def provide_stand_in_image(
    cluster: Cluster, image_tag: str, variant: Literal["failing", "vllm"] | None = None
) -> str:
    """Put a stand-in on the node: for the GPU engine, for one whose self-check fails, or for vLLM."""
    context = Path(__file__).parent / "gpu_stand_in_image"
    name = image_name(
        f"gpu-stand-in-{variant}" if variant else "gpu-stand-in", f"{image_tag}-{content_tag(context)}"
    )
    dockerfile = f"{variant}.Dockerfile" if variant else "Dockerfile"
    cluster.provide(Image(name, dockerfile, {"ENGINE": image_name("engine", image_tag)}), context)
    return name


@contextmanager
def advertising(cluster: Cluster) -> Iterator[Callable[[int, str], str]]:
    """Do what NVIDIA's device plugin and feature discovery would."""
    kubectl = cluster.client.kubectl
    (node,) = (str(node["metadata"]["name"]) for node in cluster.client.get("nodes")["items"])

    def set_count(count: str | None) -> None:
        status = {"status": {"capacity": {GPU: count}, "allocatable": {GPU: count}}}
        kubectl("patch", "node", node, "--subresource=status", "--type=merge", "--patch", json.dumps(status))

    def advertise(count: int, product: str) -> str:
        labels = {"product": product, "memory": _MEMORY_MIB[product], "count": count}
        kubectl("label", "node", node, "--overwrite", *(f"{GPU}.{key}={v}" for key, v in labels.items()))
        set_count(str(count))
        return node

    try:
        yield advertise
    finally:
        set_count(None)
        kubectl("label", "node", node, f"{GPU}.product-", f"{GPU}.memory-", f"{GPU}.count-")
