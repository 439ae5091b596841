"""A client that is logged in to the real API server."""

import itertools

import pytest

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


@pytest.fixture
async def kube(cluster):
    async with connect(cluster.kubeconfig) as kube:
        yield kube


@pytest.fixture
async def namespace(kube):
    return await new_namespace(kube)
