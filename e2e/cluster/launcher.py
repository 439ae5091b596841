"""Choose how to run a cluster on this machine, and bring it up or down from any state."""

import os
import shutil
from pathlib import Path

from e2e.cluster.base import Cluster
from e2e.cluster.binaries import BinaryCluster
from e2e.cluster.host import REPOSITORY, ClusterError, is_linux_x86_64, say
from e2e.cluster.kind import KindCluster, docker_answers

STATE = REPOSITORY / ".cluster"


def why_no_cluster(*, has_docker: bool, is_supported_linux: bool, is_root: bool) -> str | None:
    if has_docker or (is_supported_linux and is_root):
        return None
    missing = "A local cluster needs a Docker engine, and none answers `docker version`. Start one"
    if is_supported_linux:
        return f"{missing}, or run this as root to start Kubernetes from its binaries."
    return f"{missing}: Kubernetes from its binaries runs only on Linux x86_64."


def choose(directory: Path) -> Cluster:
    if (directory / "cgroups").exists():
        return BinaryCluster(directory)
    has_docker = docker_answers()
    reason = why_no_cluster(
        has_docker=has_docker, is_supported_linux=is_linux_x86_64(), is_root=os.geteuid() == 0
    )
    if reason:
        raise ClusterError(reason)
    return KindCluster(directory) if has_docker else BinaryCluster(directory)


def bring_up(cluster: Cluster, *, outlives_caller: bool) -> None:
    cluster.prepare()
    started = cluster.directory / "started"
    if outlives_caller and started.exists() and cluster.is_running():
        say("Reusing the running cluster")
        return
    bring_down(cluster)
    cluster.directory.mkdir(parents=True, mode=0o700)
    try:
        cluster.start(outlives_caller=outlives_caller)
    except BaseException:
        cluster.stop()  # The folder stays, for its logs.
        raise
    started.touch()


def bring_down(cluster: Cluster) -> None:
    cluster.stop()
    if cluster.directory.exists():
        shutil.rmtree(cluster.directory)


def left_in(directory: Path) -> Cluster:
    """The cluster that was started in a folder, whatever would be chosen today."""
    return KindCluster(directory) if (directory / "kind.json").exists() else BinaryCluster(directory)
