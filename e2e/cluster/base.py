"""What the demo and the tests need of a cluster, however it is run."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from e2e.cluster.client import Client

# The one way in from the host: a loopback port leads to this port of the node.
GATEWAY_NODE_PORT = 30080


@dataclass(frozen=True)
class Image:
    name: str
    dockerfile: str  # Relative to the build context.
    build_arguments: Mapping[str, str] = field(default_factory=dict)

    def build_options(self, context: Path) -> list[str | Path]:
        arguments = [f"--build-arg={name}={value}" for name, value in self.build_arguments.items()]
        return ["--file", context / self.dockerfile, "--tag", self.name, *arguments, context]


class Cluster(ABC):
    pods_reach_the_internet: bool

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.client = Client(directory / "kubeconfig")
        # The same for every run in this folder, and for no other folder.
        self.name = f"modelfleet-{directory.name}-{hashlib.sha256(bytes(directory)).hexdigest()[:8]}"

    @abstractmethod
    def prepare(self) -> None:
        """Install the programs that the other methods run."""

    @abstractmethod
    def is_running(self) -> bool: ...

    @abstractmethod
    def start(self, *, outlives_caller: bool) -> None:
        """Start in an empty folder, and return once pods can be created."""

    @abstractmethod
    def stop(self) -> None:
        """End whatever is left of the cluster, in any state."""

    @abstractmethod
    def provide(self, image: Image, context: Path) -> None:
        """Put an image on the node. A name stands for its content, so a known one isn't built again."""

    def base_url(self, namespace: str) -> str:
        """A namespace's OpenAI base URL, as the host reaches it."""
        return f"{self.gateway_url()}/{namespace}/v1"

    def gateway_url(self) -> str:
        return f"http://127.0.0.1:{(self.directory / 'gateway-port').read_text()}"
