"""Prints the table of docs/architecture.md. Linux only. Arguments replace the fleets' sizes."""

import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.fleet.run import Figures, measure
from e2e.cluster.control_plane import control_plane
from e2e.cluster.host import REPOSITORY, say


def measured(services: int) -> Figures:
    say(f"Measuring {services} services")
    with TemporaryDirectory() as directory, control_plane(Path(directory)) as cluster:
        cluster.helm("install", "modelfleet", REPOSITORY / "charts/modelfleet", "--namespace=default")
        cluster.kubectl("wait", "--for=condition=Established", "crd/inferenceservices.modelfleet.dev")
        return asyncio.run(measure(cluster, Path(directory), services))


def column(figures: Figures) -> dict[str, str]:
    return {
        "Converging": f"{figures.converge_seconds:.1f} s",
        "`kubectl apply --server-side` of the same children": f"{figures.kubectl_seconds:.1f} s",
        "Their ratio": f"{figures.converge_seconds / figures.kubectl_seconds:.2f}",
        "The operator's peak memory": f"{figures.peak_bytes / 1e6:.0f} MB",
        "Writes while settled": str(figures.settled_writes),
        "Reads while settled": str(figures.settled_reads),
        "From an edit to its Deployment, p99": f"{figures.edit_p99_seconds:.2f} s",
        "A scrape of the operator's `/metrics`, median": f"{figures.scrape_seconds:.3f} s",
        "From the leader's death to the standby's acting": f"{figures.takeover_seconds:.1f} s",
    }


columns = {size: column(measured(size)) for size in [*map(int, sys.argv[1:])] or [100, 1000]}
print("| Services |", " | ".join(f"{size:,}" for size in columns), "|")
print("|---" * (1 + len(columns)) + "|")
for row in next(iter(columns.values())):
    print(f"| {row} |", " | ".join(cells[row] for cells in columns.values()), "|")
