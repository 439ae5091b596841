"""Build the product's images from the checkout, under a tag that stands for their inputs."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from e2e.cluster.base import Cluster, Image
from e2e.cluster.host import REPOSITORY

REGISTRY = "localhost"

_INPUTS = ("constraints.txt", "setup.py", "engine-image", "operator")
_BUILD_PRODUCTS = ("__pycache__", "*.egg-info", "*.so", ".*")
_DOCKERFILES = {"operator": "operator/Dockerfile", "engine": "engine-image/Dockerfile"}


def image_name(component: str, tag: str) -> str:
    return f"{REGISTRY}/modelfleet-{component}:{tag}"


def provide_product_images(cluster: Cluster) -> str:
    """Put both images on the node, and return their tag."""
    with tempfile.TemporaryDirectory() as scratch:
        # Built from a copy, so an edit made meanwhile can't end up under the wrong tag.
        context = Path(scratch)
        copy_inputs(REPOSITORY, context)
        tag = content_tag(context)
        for component, dockerfile in _DOCKERFILES.items():
            cluster.provide(Image(image_name(component, tag), dockerfile), context)
    return tag


def copy_inputs(repository: Path, context: Path) -> None:
    for name in _INPUTS:
        if (repository / name).is_dir():
            shutil.copytree(
                repository / name, context / name, ignore=shutil.ignore_patterns(*_BUILD_PRODUCTS)
            )
        else:
            shutil.copy(repository / name, context)


def content_tag(context: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(context.rglob("*")):
        if file.is_file():
            digest.update(bytes(file.relative_to(context)) + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:12]
