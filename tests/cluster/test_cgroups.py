from pathlib import Path

import pytest

from e2e.cluster.cgroups import ROOT, Hierarchy, find_hierarchies, parent_for_cluster
from e2e.cluster.host import ClusterError

UNIFIED = "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate"
HYBRID = """\
30 23 0:26 / /sys/fs/cgroup ro shared:9 - tmpfs tmpfs ro,mode=755
31 30 0:27 / /sys/fs/cgroup/unified rw shared:10 - cgroup2 cgroup2 rw
32 30 0:28 / /sys/fs/cgroup/systemd rw shared:11 - cgroup cgroup rw,xattr,name=systemd
33 30 0:29 / /sys/fs/cgroup/cpu,cpuacct rw shared:12 - cgroup cgroup rw,cpu,cpuacct
34 30 0:30 /docker/1f /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"""


def test_a_v2_host_has_one_hierarchy():
    assert find_hierarchies(UNIFIED, "0::/user.slice/session-2.scope") == [
        Hierarchy(ROOT, ROOT / "user.slice/session-2.scope", None)
    ]


def test_a_hybrid_host_counts_as_v1_with_its_shared_and_partial_mounts():
    membership = "3:memory:/docker/1f/job\n2:cpu,cpuacct:/\n1:name=systemd:/init.scope\n0::/init.scope"

    assert find_hierarchies(HYBRID, membership) == [
        Hierarchy(ROOT / "systemd", ROOT / "systemd/init.scope", "name=systemd"),
        Hierarchy(ROOT / "cpu,cpuacct", ROOT / "cpu,cpuacct", "cpu,cpuacct"),
        Hierarchy(ROOT / "memory", ROOT / "memory/job", "memory"),
    ]


def v2_tree(mount: Path, root: str, slice_: str) -> Hierarchy:
    for group, controllers in {"": root, "slice": slice_, "slice/scope": ""}.items():
        (mount / group).mkdir(exist_ok=True)
        (mount / group / "cgroup.subtree_control").write_text(controllers)
    return Hierarchy(mount, mount / "slice/scope", None)


@pytest.mark.parametrize(
    ("root", "slice_", "parent"),
    [
        ("cpuset cpu io memory pids", "cpuset cpu memory pids", "slice"),
        ("cpuset cpu io memory pids", "cpu memory pids", ""),
        ("cpu memory pids", "cpu memory pids", "slice"),
        ("cpu memory pids", "memory pids", ""),
    ],
)
def test_on_v2_the_cluster_goes_under_the_nearest_group_with_the_controllers(tmp_path, root, slice_, parent):
    assert parent_for_cluster(v2_tree(tmp_path, root, slice_)) == tmp_path / parent


def test_missing_v2_controllers_are_reported_and_not_turned_on(tmp_path):
    with pytest.raises(ClusterError, match=r"echo \+cpu .*cgroup.subtree_control"):
        parent_for_cluster(v2_tree(tmp_path, "memory pids", "memory pids"))

    assert (tmp_path / "cgroup.subtree_control").read_text() == "memory pids"
