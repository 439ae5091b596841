"""A node's GPUs, read from the labels of NVIDIA, AMD, GKE or Karpenter."""

import re
from dataclasses import dataclass, replace

from modelfleet.api.base import Json
from modelfleet.api.units import GIB, MIB
from modelfleet.hardware.cards import AMD, MIG_PROFILE, Card, Catalogue, share_of, slice_of

PRODUCT = "nvidia.com/gpu.product"
MEMORY = "nvidia.com/gpu.memory"
AMD_PRODUCT = "amd.com/gpu.product-name"
_AMD_MEMORY = "amd.com/gpu.vram"
_GKE = "cloud.google.com/gke-accelerator"
_GKE_SLICE = "cloud.google.com/gke-gpu-partition-size"
_GKE_SHARERS = "cloud.google.com/gke-max-shared-clients-per-gpu"
_KARPENTER = "karpenter.k8s.aws/instance-gpu-name"
_KARPENTER_MEMORY = "karpenter.k8s.aws/instance-gpu-memory"
# A label past one of these bounds is a mistake, and its figure would not fit the status's integers.
_MOST_MEMORY_BYTES = 16384 * GIB
_MOST_SHARERS = 10_000

GPU_RESOURCE = re.compile(rf"amd\.com/gpu|nvidia\.com/(gpu|mig-{MIG_PROFILE}\S*?)(\.shared)?")


@dataclass(frozen=True)
class NodeCard:
    card: Card
    spellings: tuple[str, ...]
    terms: list[Json]
    """NodeSelectorTerms that find this node and others like it."""


def label_is(key: str, *values: str) -> Json:
    return {"key": key, "operator": "In", "values": list(values)}


def read_card(labels: dict[str, str], resource: str, catalogue: Catalogue) -> NodeCard | None:
    """Identify the card behind one of a node's resources. Return None if its memory is unknown."""
    name_keys = (AMD_PRODUCT, _KARPENTER) if resource == AMD else (PRODUCT, _GKE, _KARPENTER)
    memory_keys = (_AMD_MEMORY if resource == AMD else MEMORY, _KARPENTER_MEMORY)
    name_key = next((key for key in name_keys if labels.get(key)), None)
    memory_key = next((key for key in memory_keys if _memory_bytes(labels, key)), None)
    spelling = labels[name_key] if name_key else ""
    product = re.sub(r"(-MIG-.*|-SHARED)$", "", spelling, flags=re.IGNORECASE)
    memory = _memory_bytes(labels, memory_key)

    prefix = resource.removesuffix(".shared")
    profile, slice_memory = labels.get(_GKE_SLICE, ""), None
    if prefix.startswith("nvidia.com/mig-"):
        profile, slice_memory = prefix.partition("mig-")[2], _memory_bytes(labels, f"{prefix}.memory")
    elif single := re.search(rf"-MIG-({MIG_PROFILE}[^-]*)", spelling, flags=re.IGNORECASE):
        # With one profile on the whole node, the usual labels describe a slice.
        profile, slice_memory, memory = single[1].lower(), _memory_bytes(labels, MEMORY), None
    elif "-MIG-" in spelling:
        return None  # NVIDIA writes MIG-INVALID on a node whose slices can't be used.
    sliced = bool(re.match(MIG_PROFILE, profile))

    known = catalogue.find("A100-40GB" if product == "nvidia-tesla-a100" else product, memory)
    if len(known) == 1:
        # Karpenter's figure is the nominal one, which is more than the driver offers.
        nominal = memory_key == _KARPENTER_MEMORY
        card = known[0] if nominal or not memory else replace(known[0], memory_bytes=memory)
    elif memory or sliced:
        name = re.sub(r"^(nvidia|amd)[-_]", "", product, flags=re.IGNORECASE)
        size = f"GPU-{round((memory or 0) / GIB)}GB"
        card = Card(name or size, int((memory or 0) * (0.93 if memory_key == _KARPENTER_MEMORY else 1)))
    else:
        return None
    major, minor = (labels.get(f"nvidia.com/gpu.compute.{part}", "") for part in ("major", "minor"))
    if major.isdecimal() and minor.isdecimal():
        card = replace(card, compute_capability=float(f"{major}.{minor}"))
    if sliced:
        card = slice_of(card, profile, slice_memory)

    sharers_key = next(
        (key for key in (f"{prefix}.replicas", _GKE_SHARERS) if _sharers(labels, key) > 1), None
    )
    if sharers_key:
        card = share_of(card, _sharers(labels, sharers_key))
    elif spelling.upper().endswith("-SHARED") or resource != prefix:
        card = share_of(card, 2)  # The fewest that sharing can mean.

    named_alone = len(catalogue.find(product)) == 1 or product == "nvidia-tesla-a100"
    keys = [name_key, None if named_alone else memory_key, sharers_key]
    terms = [_term(labels, [key for key in keys if key])]
    if name_key == PRODUCT and not card.whole:
        # A cloud's autoscaler knows only its own labels; NVIDIA's come once the node has started.
        for cloud_keys in ([_GKE], [_KARPENTER, _KARPENTER_MEMORY]):
            if cloud_keys[0] in labels:
                terms.append(_term(labels, cloud_keys, absent=(PRODUCT,)))
    spellings = (*(labels[key] for key in name_keys if key in labels), labels.get(f"{prefix}.product", ""))
    return NodeCard(replace(card, resource=resource), tuple(filter(None, spellings)), terms)


def _term(labels: dict[str, str], keys: list[str], absent: tuple[str, ...] = ()) -> Json:
    if _GKE in keys:
        # GKE gives slices and shares the name of the whole card.
        keys = list(dict.fromkeys([*keys, _GKE_SLICE, _GKE_SHARERS]))
        absent = (*absent, *(key for key in keys if key not in labels))
    expressions = [label_is(key, labels[key]) for key in keys if key in labels]
    expressions += [{"key": key, "operator": "DoesNotExist"} for key in absent]
    return {"matchExpressions": expressions}


def _sharers(labels: dict[str, str], key: str) -> int:
    return min(int(labels[key]), _MOST_SHARERS) if labels.get(key, "").isdecimal() else 0


def _memory_bytes(labels: dict[str, str], key: str | None) -> int | None:
    """Read a memory label, which is in MiB unless it ends in G, as AMD's `192G` does for GiB."""
    found = re.fullmatch(r"(\d+)(Gi?|Mi?)?", labels.get(key or "", ""))
    size_bytes = int(found[1]) * (GIB if (found[2] or "").startswith("G") else MIB) if found else 0
    return size_bytes if 0 < size_bytes <= _MOST_MEMORY_BYTES else None


def product_term(card: Card) -> Json:
    """Return a NodeSelectorTerm for a card by its product label, for when there is no node to read."""
    key = PRODUCT if card.resource != AMD else AMD_PRODUCT
    return {"matchExpressions": [label_is(key, *(card.products or (card.name,)))]}
