"""kubectl and Helm, pointed at one cluster and never at the user's own."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from e2e.cluster.host import run
from e2e.cluster.tools import tool

Manifest = dict[str, Any]


@dataclass(frozen=True)
class Client:
    kubeconfig: Path

    def kubectl(
        self, *args: str | Path, stdin: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        return run([tool("kubectl"), *args], stdin=stdin, check=check, env=self.environment())

    def helm(self, *args: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
        return run([tool("helm"), *args], check=check, env=self.environment())

    def apply(self, *manifests: Manifest) -> None:
        self.kubectl("apply", "-f", "-", stdin="\n".join(json.dumps(manifest) for manifest in manifests))

    def get(self, *args: str) -> Manifest:
        found: Manifest = json.loads(self.kubectl("get", *args, "-o", "json").stdout)
        return found

    def succeeds(self, *args: str) -> bool:
        return self.kubectl(*args, check=False).returncode == 0

    def answers(self) -> bool:
        return self.succeeds("get", "--raw", "/readyz", "--request-timeout=20s")

    def environment(self) -> dict[str, str]:
        return {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(self.kubeconfig.parent / "discovery")}
