"""The rules of the scheduler and of ResourceQuotas that a plan must take into account."""

import re
from collections import Counter
from collections.abc import Sequence

from modelfleet.api.base import Json
from modelfleet.api.pod import PodOptions, Toleration

_SUFFIXES = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0}
_SUFFIXES |= {unit: 1000.0**power for power, unit in enumerate("kMGTPE", 1)}
_SUFFIXES |= {f"{unit}i": 1024.0**power for power, unit in enumerate("KMGTPE", 1)}
_QUANTITY = re.compile(r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)([a-zA-Z]*)")
_INT64_MAX = 2**63 - 1


def quantity(value: object) -> float:
    """Read a Kubernetes quantity, such as `500m` or `4Gi`. One that is malformed or negative counts as 0."""
    found = _QUANTITY.fullmatch(str(value))
    if not found or found[2] not in _SUFFIXES:
        return 0
    return min(max(0, float(found[1]) * _SUFFIXES[found[2]]), _INT64_MAX)


def pod_requests(pod: Json) -> dict[str, float]:
    """Return what the scheduler reserves for a pod, by resource.

    That is the sum of its containers and sidecars, or the peak among its init containers if that is more.
    """

    def asked(container: Json) -> dict[str, float]:
        resources = container.get("resources") or {}
        amounts = {**(resources.get("limits") or {}), **(resources.get("requests") or {})}
        return {name: quantity(amount) for name, amount in amounts.items()}

    spec = pod.get("spec") or {}
    running: dict[str, float] = {}
    peak: dict[str, float] = {}
    for container in spec.get("initContainers") or ():
        for name, amount in asked(container).items():
            peak[name] = max(peak.get(name, 0), running.get(name, 0) + amount)
            if container.get("restartPolicy") == "Always":
                running[name] = running.get(name, 0) + amount
    for container in spec.get("containers") or ():
        for name, amount in asked(container).items():
            running[name] = running.get(name, 0) + amount
    return {name: max(running.get(name, 0), peak.get(name, 0)) for name in {*running, *peak}}


def requests_by_node(pods: Sequence[Json]) -> Counter[tuple[str, str]]:
    """Count the whole devices that pods hold, by node and resource."""
    used: Counter[tuple[str, str]] = Counter()
    for pod in pods:
        node = (pod.get("spec") or {}).get("nodeName")
        if node and (pod.get("status") or {}).get("phase") not in ("Succeeded", "Failed"):
            used.update({(node, name): int(amount) for name, amount in pod_requests(pod).items()})
    return used


def _matches(expression: Json, labels: dict[str, str]) -> bool:
    value, values = labels.get(expression.get("key", "")), expression.get("values") or []
    match expression.get("operator"):
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator if len(values) == 1:
            number, bound = _int64(value), _int64(values[0])
            if number is not None and bound is not None:
                return number > bound if operator == "Gt" else number < bound
    return False


def _int64(text: object) -> int | None:
    """Read a whole number as the scheduler does for Gt and Lt: `550.54` and `80Gi` are not numbers."""
    found = re.fullmatch(r"([+-]?)0*([0-9]{1,19})", str(text))
    number = int(found[1] + found[2]) if found else None
    return number if number is not None and -_INT64_MAX - 1 <= number <= _INT64_MAX else None


def is_selected(pod: PodOptions, name: str, labels: dict[str, str]) -> bool:
    """Return True if a node meets the pod's nodeSelector and required node affinity.

    An empty term matches here, though not in Kubernetes, because the pod's template adds the card to it.
    """
    if any(labels.get(key) != value for key, value in pod.node_selector.items()):
        return False
    try:
        required = (pod.affinity or {})["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        return any(
            all(_matches(each, labels) for each in term.get("matchExpressions") or ())
            and all(_matches(each, {"metadata.name": name}) for each in term.get("matchFields") or ())
            for term in required["nodeSelectorTerms"]
        )
    except (AttributeError, KeyError, TypeError):
        return True  # None is required, or it is malformed, which the API server will explain.


def untolerated(pod: PodOptions, taints: Sequence[Json], resource: str) -> list[str]:
    """Return the keys of the taints that keep the pod off a node. A GPU's own taint is always tolerated."""
    own = (resource, f"{resource.partition('/')[0]}/gpu")
    return [
        taint["key"]
        for taint in taints
        if taint.get("effect") != "PreferNoSchedule"
        and taint["key"] not in own
        and not any(_tolerates(toleration, taint) for toleration in pod.tolerations)
    ]


def _tolerates(toleration: Toleration, taint: Json) -> bool:
    return (
        toleration.effect in (None, "", taint.get("effect"))
        and toleration.key in (None, "", taint["key"])
        and (toleration.operator == "Exists" or (toleration.value or "") == taint.get("value", ""))
    )


def quota_room(pod: PodOptions, quotas: Sequence[Json], own_pods: Sequence[Json]) -> dict[str, float]:
    """Return what the namespace's quotas leave for this service, by resource. Its own pods count as free."""
    own = [pod_requests(each) for each in own_pods]
    room: dict[str, float] = {}
    for quota in quotas:
        spec, status = quota.get("spec") or {}, quota.get("status") or {}
        if not _in_scope(spec, pod):
            continue
        for key, hard in (spec.get("hard") or status.get("hard") or {}).items():
            if key.startswith("limits.") and key != "limits.memory":
                continue  # Devices are counted by their requests alone, and cores have no limit.
            resource = key.removeprefix("requests.").removeprefix("limits.")
            used = quantity((status.get("used") or {}).get(key, 0))
            others = max(0, used - sum(requests.get(resource, 0) for requests in own))
            left = max(0, quantity(hard) - others)
            room[resource] = min(room.get(resource, left), left)
    return room


def _in_scope(quota_spec: Json, pod: PodOptions) -> bool:
    scopes = {"NotTerminating": "", "NotBestEffort": ""}
    if pod.priority_class_name:
        scopes["PriorityClass"] = pod.priority_class_name
    expressions = [{"scopeName": name, "operator": "Exists"} for name in quota_spec.get("scopes") or ()]
    expressions += (quota_spec.get("scopeSelector") or {}).get("matchExpressions") or []
    return all(_matches({**each, "key": each["scopeName"]}, scopes) for each in expressions)
