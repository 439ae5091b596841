"""The `modelfleet` command, logged in to the tests' cluster."""

import subprocess
import sys
from pathlib import Path

from e2e.cluster.base import Cluster
from e2e.cluster.host import run


def modelfleet(cluster: Cluster, *args: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    command = [str(Path(sys.executable).with_name("modelfleet")), *args]
    result = run(command, check=check, env=cluster.client.environment(), timeout_seconds=1200)
    print("$ modelfleet", *args, f"\n{result.stdout[:4000]}{result.stderr}")
    return result
