"""A real API server, and a client that is logged in to it."""

import itertools
from contextlib import ExitStack

import pytest

from e2e.cluster.availability import fail_or_skip_if_unavailable
from e2e.cluster.control_plane import control_plane
from modelfleet.api.kinds import Kind
from modelfleet.kube.client import connect

CONFIG_MAPS = Kind("", "v1", "configmaps")
NAMESPACES = Kind("", "v1", "namespaces")
_numbers = itertools.count()


def config_map(namespace, name, labels=None, **data):
    meta = {"namespace": namespace, "name": name, "labels": labels or {}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, "data": data}


async def new_namespace(kube):
    name = f"client-{next(_numbers)}"
    await kube.create(NAMESPACES, {"metadata": {"namespace": None, "name": name}})
    return name


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        with fail_or_skip_if_unavailable():
            client = stack.enter_context(control_plane(tmp_path_factory.mktemp("cluster")))
        yield client


@pytest.fixture
async def kube(cluster):
    async with connect(cluster.kubeconfig) as kube:
        yield kube


@pytest.fixture
async def namespace(kube):
    return await new_namespace(kube)
