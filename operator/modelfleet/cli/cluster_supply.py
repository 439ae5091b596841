"""`--cluster`: the GPUs that the current cluster offers a service, read as the operator reads them."""

import asyncio
import sys

import aiohttp
from kubernetes.aio import config

from modelfleet.api.identity import Owner
from modelfleet.cli.manifest import Service
from modelfleet.controller import kinds
from modelfleet.controller.capacity import CapacityReader
from modelfleet.controller.kube import ApiError, connect, own_namespace
from modelfleet.manifests.names import SERVICE_LABEL, label_value
from modelfleet.settings import Settings
from modelfleet.sizing.supply import Supply, read_supply


def read_cluster_supply(service: Service, settings: Settings) -> Supply:
    """Exits on a fault."""
    try:
        return asyncio.run(_read(service, settings))
    except config.ConfigException as error:
        sys.exit(f"modelfleet: no cluster to log in to ({error}). Set KUBECONFIG, or leave --cluster out.")
    except ApiError as error:
        sys.exit(f"modelfleet: --cluster must list nodes, all pods and the namespace's quotas: {error}")
    except (aiohttp.ClientError, TimeoutError) as error:
        sys.exit(f"modelfleet: the API server does not answer: {str(error) or 'timed out'}")


async def _read(service: Service, settings: Settings) -> Supply:
    owner = Owner(service.namespace or own_namespace(), service.name)
    async with connect() as kube:
        capacity = await CapacityReader(kube, settings.namespaces).read(owner)
        selector = f"{SERVICE_LABEL}={label_value(owner.name)}"
        own = await kube.list(kinds.PODS, owner.namespace, labelSelector=selector)
    return read_supply(service.spec, settings, capacity.nodes, capacity.pods, capacity.quotas, own_pods=own)
