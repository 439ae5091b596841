"""Reads the GPUs that the current cluster offers a service, as the operator does, for `--cluster`."""

import asyncio
import sys

from modelfleet.api import kinds
from modelfleet.api.identity import Owner
from modelfleet.api.names import SERVICE_LABEL, label_value
from modelfleet.api.settings import Settings
from modelfleet.cli.manifest import ServiceManifest
from modelfleet.controller.capacity import CapacityReader
from modelfleet.hardware.supply import Supply, read_supply
from modelfleet.kube.client import UNREACHABLE, ApiError, cause_of, connect
from modelfleet.kube.login import LoginError, own_namespace


def read_cluster_supply(service: ServiceManifest, settings: Settings) -> Supply:
    """Return the cluster's supply, or exit with a message if it cannot be read."""
    try:
        return asyncio.run(_read(service, settings))
    except LoginError as error:
        sys.exit(f"modelfleet: {error} To plan without a cluster, leave --cluster out.")
    except ApiError as error:
        sys.exit(f"modelfleet: --cluster must list nodes, all pods and the namespace's quotas: {error}")
    except UNREACHABLE as error:
        sys.exit(f"modelfleet: the API server does not answer: {cause_of(error)}")


async def _read(service: ServiceManifest, settings: Settings) -> Supply:
    async with connect() as kube:
        owner = Owner(service.namespace or own_namespace(), service.name)
        capacity = await CapacityReader(kube, settings.namespaces).read(owner)
        selector = f"{SERVICE_LABEL}={label_value(owner.name)}"
        own = await kube.list(kinds.PODS, owner.namespace, labelSelector=selector)
    return read_supply(service.spec, settings, capacity.nodes, capacity.pods, capacity.quotas, own_pods=own)
