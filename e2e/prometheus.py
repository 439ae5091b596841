"""A real Prometheus in a pod, and a stand-in for NVIDIA's DCGM exporter."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from e2e.cluster.client import Client, Manifest
from e2e.cluster.host import REPOSITORY, free_ports, locked, wait_for
from e2e.cluster.loopback import answers
from e2e.cluster.mirror import mirror_directory
from e2e.cluster.tools import tool

NAMESPACE = "monitoring"
_POD = "__meta_kubernetes_pod"
_DCGM_LABELS = {"app": "nvidia-dcgm-exporter"}
_DCGM_MONITOR = {
    "metadata": {"name": "dcgm", "namespace": NAMESPACE},
    "spec": {
        "selector": {"matchLabels": _DCGM_LABELS},
        "podMetricsEndpoints": [{"port": "metrics", "interval": "2s"}],
    },
}


def scrape_job(monitor: Manifest) -> Manifest:
    """Stands in for the Prometheus Operator, for the fields of a PodMonitor that the chart uses."""
    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    where = spec.get("namespaceSelector", {"matchNames": [monitor["metadata"]["namespace"]]})

    def label(kind: str, name: str) -> str:
        return f"{_POD}_{kind}_{re.sub(r'[^a-zA-Z0-9]', '_', name)}"

    wanted = {f"{_POD}_container_port_name": endpoint["port"]}
    wanted |= {label("label", name): value for name, value in spec["selector"]["matchLabels"].items()}
    for expression in spec["selector"].get("matchExpressions", []):
        wanted[label("labelpresent", expression["key"])] = {"Exists": "true"}[expression["operator"]]
    copied = {"__meta_kubernetes_namespace": "namespace", f"{_POD}_name": "pod"}
    return {
        "job_name": monitor["metadata"]["name"],
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [{"role": "pod", "namespaces": {"names": where.get("matchNames", [])}}],
        "relabel_configs": [
            *({"action": "keep", "source_labels": [name], "regex": value} for name, value in wanted.items()),
            *({"source_labels": [name], "target_label": target} for name, target in copied.items()),
            *(
                {re.sub(r"[A-Z]", lambda upper: f"_{upper[0].lower()}", key): v for key, v in rule.items()}
                for rule in endpoint.get("relabelings", [])
            ),
        ],
    }


@contextmanager
def prometheus(client: Client, image: str, monitors: Iterable[Manifest]) -> Iterator[str]:
    """Its URL on loopback. The program is static, so any image will do to run it."""
    programs = mirror_directory() / ".programs"  # The one folder of the host that every kind of node has.
    with locked("hub"):
        programs.mkdir(exist_ok=True)
        programs.chmod(0o755)
        shutil.copy(tool("prometheus"), programs / "new")
        (programs / "new").replace(programs / "prometheus")
    config = {
        "global": {"evaluation_interval": "2s"},
        "rule_files": ["alerts.yaml"],
        "scrape_configs": [scrape_job(monitor) for monitor in (*monitors, _DCGM_MONITOR)],
    }
    files = {
        "config.yaml": json.dumps(config),
        "alerts.yaml": (REPOSITORY / "charts/modelfleet/files/alerts.yaml").read_text(),
    }
    command = ["/programs/prometheus", "--config.file=/files/config.yaml", "--storage.tsdb.path=/tmp/data"]
    config_map, pod = _pod("prometheus", image, command, 9090, files)
    pod["spec"]["volumes"].append({"name": "programs", "hostPath": {"path": str(programs)}})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": "programs", "mountPath": "/programs"})
    pod["spec"]["serviceAccountName"] = "prometheus"
    client.kubectl("create", "namespace", NAMESPACE)
    try:
        client.kubectl("create", "serviceaccount", "--namespace", NAMESPACE, "prometheus")
        account = f"--serviceaccount={NAMESPACE}:prometheus"
        client.kubectl("create", "clusterrolebinding", "prometheus", "--clusterrole=view", account)
        _start(client, config_map, pod)
        with _forwarded(client, "prometheus", 9090) as url:
            wait_for("Prometheus to answer", lambda: answers(f"{url}/-/ready"))
            yield url
    finally:
        client.kubectl("delete", "clusterrolebinding", "prometheus", "--ignore-not-found")
        client.kubectl("delete", "namespace", NAMESPACE, "--wait=false")


def start_dcgm_stand_in(
    client: Client, image: str, holder: Manifest, busy_percent: int, used_mib: int
) -> None:
    """Made-up series in the exporter's format: one GPU that the pod holds, and one that no pod does."""
    held = f'container="engine",namespace="{holder["namespace"]}",pod="{holder["name"]}"'
    free = 'container="",namespace="",pod=""'
    gauges = {"DCGM_FI_DEV_GPU_UTIL": (busy_percent, 0), "DCGM_FI_DEV_FB_USED": (used_mib, 22000)}
    text = "".join(
        f"# HELP {name} A stand-in.\n# TYPE {name} gauge\n"
        + "".join(
            f'{name}{{gpu="{n}",UUID="GPU-stand-in-{n}",device="nvidia{n}",'
            f'modelName="NVIDIA L4",Hostname="node",{labels}}} {values[n]}\n'
            for n, labels in enumerate((held, free))
        )
        for name, values in gauges.items()
    )
    command = ["python", "-m", "http.server", "--directory=/files", "9400"]
    config_map, pod = _pod("dcgm-stand-in", image, command, 9400, {"metrics": text})
    pod["metadata"]["labels"] = _DCGM_LABELS
    _start(client, config_map, pod)


def _pod(
    name: str, image: str, command: list[str], port: int, files: dict[str, str]
) -> tuple[Manifest, Manifest]:
    metadata = {"name": name, "namespace": NAMESPACE}
    container = {
        "name": name,
        "image": image,
        "command": command,
        "ports": [{"name": "metrics", "containerPort": port}],
        "volumeMounts": [{"name": "files", "mountPath": "/files"}],
        "resources": {"requests": {"cpu": "50m"}},
        "startupProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": 240},
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "files", "configMap": {"name": name}}],
        "terminationGracePeriodSeconds": 1,
    }
    return (
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": files},
        {"apiVersion": "v1", "kind": "Pod", "metadata": dict(metadata), "spec": spec},
    )


def _start(client: Client, config_map: Manifest, pod: Manifest) -> None:
    client.apply(config_map, pod)
    name = f"pod/{pod['metadata']['name']}"
    client.kubectl("wait", "--namespace", NAMESPACE, name, "--for=condition=Ready", "--timeout=240s")


@contextmanager
def _forwarded(client: Client, pod: str, port: int) -> Iterator[str]:
    (local,) = free_ports(1)
    forward = ["port-forward", "--namespace", NAMESPACE, "--address=127.0.0.1", pod, f"{local}:{port}"]
    with subprocess.Popen(
        [tool("kubectl"), *forward], env=client.environment(), stdout=subprocess.DEVNULL
    ) as process:
        try:
            yield f"http://127.0.0.1:{local}"
        finally:
            process.terminate()
