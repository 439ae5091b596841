"""A control group for each cluster, so that its kubelet sees and changes no one else's."""

import errno
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.host import ClusterError, run, wait_for

ROOT = Path("/sys/fs/cgroup")

_NEEDED = {"cpu", "memory", "pids"}


@dataclass(frozen=True)
class Hierarchy:
    mount: Path
    own_group: Path
    v1_options: str | None  # None for cgroup v2.


def find_hierarchies(mountinfo: str, membership: str) -> list[Hierarchy]:
    """Read /proc/self/mountinfo and /proc/self/cgroup. A hybrid host counts as v1."""
    groups = dict(line.split(":", 2)[1:] for line in membership.splitlines())
    found = {}
    for line in mountinfo.splitlines():
        left, right = (half.split() for half in line.split(" - ", 1))
        mounted_group, mount, filesystem, options = Path(left[3]), Path(left[4]), right[0], right[-1]
        for controllers, group in groups.items():
            is_v2 = filesystem == "cgroup2" and mount == ROOT and not controllers
            is_v1 = filesystem == "cgroup" and set(controllers.split(",")) <= set(options.split(","))
            if (is_v2 or (is_v1 and mount.parent == ROOT)) and Path(group).is_relative_to(mounted_group):
                own_group = mount / Path(group).relative_to(mounted_group)
                found[mount] = Hierarchy(mount, own_group, controllers or None)
    return list(found.values())


def current_hierarchies() -> list[Hierarchy]:
    found = find_hierarchies(Path("/proc/self/mountinfo").read_text(), Path("/proc/self/cgroup").read_text())
    if not found:
        raise ClusterError(f"No control groups are mounted at {ROOT}, and a kubelet needs them")
    return found


def parent_for_cluster(hierarchy: Hierarchy) -> Path:
    if hierarchy.v1_options:
        return hierarchy.own_group
    # In v2 a group that holds processes can't pass controllers on, so look upwards for one that does.
    own = hierarchy.own_group
    passed_on = {
        group: set((group / "cgroup.subtree_control").read_text().split())
        for group in (own, *own.parents)
        if group.is_relative_to(hierarchy.mount)
    }
    for wanted in (_NEEDED | {"cpuset"}, _NEEDED):
        for group, controllers in passed_on.items():
            if wanted <= controllers:
                return group
    raise ClusterError(
        "No control group passes on the cpu, memory and pids controllers, and a kubelet needs them. "
        f"To turn them on: echo +cpu +cpuset +memory +pids > {hierarchy.mount}/cgroup.subtree_control"
    )


def enter(group: Path) -> None:
    """Make the group and move this process into it."""
    group.mkdir(exist_ok=True)
    if (group / "tasks").exists():  # A v1 cpuset starts with no CPUs, and then takes no process.
        for setting in (group / "cpuset.cpus", group / "cpuset.mems"):
            if setting.exists():
                setting.write_text((group.parent / setting.name).read_text())
    (group / "cgroup.procs").write_text("0")


def mount_as_root(hierarchies: list[Hierarchy]) -> None:
    """In new mount and cgroup namespaces, show this process's groups as the whole tree."""
    if not hierarchies[0].v1_options:
        run(["mount", "-t", "cgroup2", "cgroup2", ROOT])
        enter(ROOT / "system")
        available = (ROOT / "cgroup.controllers").read_text().split()
        (ROOT / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in available))
        return
    run(["mount", "-t", "tmpfs", "tmpfs", ROOT])
    for hierarchy in hierarchies:
        hierarchy.mount.mkdir()
        options = str(hierarchy.v1_options)
        options = f"none,{options}" if options.startswith("name=") else options
        run(["mount", "-t", "cgroup", "-o", options, "cgroup", hierarchy.mount])


def remove(group: Path) -> None:
    """Remove a group and those under it, once their processes have gone."""
    wait_for(f"the processes in {group} to end", lambda: _remove_if_empty(group), 60, 0.1)


def _remove_if_empty(group: Path) -> bool:
    try:
        if all(_remove_if_empty(child) for child in group.iterdir() if child.is_dir()):
            group.rmdir()
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOENT):
            raise
    return not group.exists()
