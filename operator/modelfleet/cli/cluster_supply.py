"""`--cluster`: the GPUs that the current cluster offers a service, read as the operator reads them."""

import asyncio
import sys

import aiohttp
from kubernetes.aio import config

from modelfleet.api import kinds
from modelfleet.api.identity import Owner
from modelfleet.api.names import SERVICE_LABEL, label_value
from modelfleet.api.settings import Settings
from modelfleet.cli.manifest import ServiceManifest
from modelfleet.controller.capacity import CapacityReader
from modelfleet.hardware.supply import Supply, read_supply
from modelfleet.kube.client import ApiError, connect, own_namespace


def read_cluster_supply(service: ServiceManifest, settings: Settings) -> Supply:
    """Exits on a fault."""
    try:
        return asyncio.run(_read(service, settings))
    except config.ConfigException as error:
        sys.exit(f"modelfleet: no cluster to log in to ({error}). Set KUBECONFIG, or leave --cluster out.")
    except ApiError as error:
        sys.exit(f"modelfleet: --cluster must list nodes, all pods and the namespace's quotas: {error}")
    except (aiohttp.ClientError, TimeoutError) as error:
        sys.exit(f"modelfleet: the API server does not answer: {str(error) or 'timed out'}")


async def _read(service: ServiceManifest, settings: Settings) -> Supply:
    owner = Owner(service.namespace or own_namespace(), service.name)
    async with connect() as kube:
        capacity = await CapacityReader(kube, settings.namespaces).read(owner)
        selector = f"{SERVICE_LABEL}={label_value(owner.name)}"
        own = await kube.list(kinds.PODS, owner.namespace, labelSelector=selector)
    return read_supply(service.spec, settings, capacity.nodes, capacity.pods, capacity.quotas, own_pods=own)
