"""Kubernetes in a container, by kind. Needs a Docker engine."""

import json
import shutil
from pathlib import Path

from e2e.cluster.base import GATEWAY_NODE_PORT, Cluster, Image
from e2e.cluster.client import Manifest
from e2e.cluster.host import ClusterError, free_ports, run, run_aloud, say
from e2e.cluster.mirror import mirror_directory
from e2e.cluster.tools import tool

# Published with kind 0.31.0, and of the same Kubernetes as the binaries.
_NODE_IMAGE = "kindest/node:v1.34.3@sha256:08497ee19eace7b4b5348db5c6a1591d7752b164530a36f855cb0f2bdcbadd48"
# The user's environment may name Podman, which would not find the images that Docker built.
_ON_DOCKER = {"KIND_EXPERIMENTAL_PROVIDER": "docker"}


def docker_answers() -> bool:
    if not shutil.which("docker"):
        return False
    try:
        version = run(["docker", "version", "--format={{.Server.Version}}"], check=False, timeout_seconds=20)
    except ClusterError:
        return False
    return version.returncode == 0


def kind_config(gateway_port: int, mirror: Path) -> Manifest:
    node = {
        "role": "control-plane",
        "image": _NODE_IMAGE,
        "extraPortMappings": [
            {"listenAddress": "127.0.0.1", "hostPort": gateway_port, "containerPort": GATEWAY_NODE_PORT}
        ],
        "extraMounts": [{"hostPath": str(mirror), "containerPath": str(mirror), "readOnly": True}],
    }
    return {"apiVersion": "kind.x-k8s.io/v1alpha4", "kind": "Cluster", "nodes": [node]}


class KindCluster(Cluster):
    pods_reach_the_internet = True

    def prepare(self) -> None:
        tool("kind")

    def is_running(self) -> bool:
        return self.name in run([tool("kind"), "get", "clusters"], env=_ON_DOCKER).stdout.split() and (
            (self.directory / "gateway-port").exists() and self.client.answers()
        )

    def start(self, *, outlives_caller: bool) -> None:
        """Docker owns the node, so it outlives any caller that is killed; the next start removes it."""
        say(f"Starting Kubernetes with kind, as {self.name}")
        (gateway_port,) = free_ports(1)
        config = self.directory / "kind.json"
        config.write_text(json.dumps(kind_config(gateway_port, mirror_directory())))
        run_aloud(self._kind("create", "cluster", f"--config={config}", "--wait=5m"), env=self._environment())
        (self.directory / "gateway-port").write_text(str(gateway_port))

    def stop(self) -> None:
        run(self._kind("delete", "cluster"), env=self._environment())

    def provide(self, image: Image, context: Path) -> None:
        node = f"{self.name}-control-plane"
        if run(["docker", "exec", node, "crictl", "inspecti", image.name], check=False).returncode == 0:
            return
        if run(["docker", "image", "inspect", image.name], check=False).returncode:
            say(f"Building {image.name}")
            run_aloud(["docker", "build", *image.build_options(context)], show=r"#\d+ \[|Step ")
        say(f"Loading {image.name} into the node")
        run(self._kind("load", "docker-image", image.name), env=self._environment())

    def _kind(self, *args: str) -> list[str | Path]:
        return [tool("kind"), *args, f"--name={self.name}"]

    def _environment(self) -> dict[str, str]:
        return _ON_DOCKER | self.client.environment()
