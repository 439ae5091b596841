"""Downloads a model from a MinIO on loopback with `modelfleet fetch` and with `rclone copy`. It needs Linux.

Writes its table into docs/tasks/use-s3-or-a-registry.md when it runs at the full size.
It fails if `fetch` takes over 1.25 times as long as rclone, or 256 MiB of memory.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from e2e.cluster.tools import tool
from e2e.stores import aws_variables, minio

PAGE = Path(__file__).parents[1] / "docs/tasks/use-s3-or-a-registry.md"
HEADER = "| Files | Program | Seconds | Processor seconds | Peak memory, MiB | Time / rclone's |"
FULL_MEGABYTES = 2000
MOST_RATIO, MOST_MEBIBYTES = 1.25, 256


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    mebibytes: float


def cost_of(command, environment):
    began = time.monotonic()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return Cost(time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def write_model(folder, megabytes, count):
    folder.mkdir()
    for index in range(count):
        with (folder / f"model-{index + 1:05}-of-{count:05}.safetensors").open("wb") as file:
            for _ in range(megabytes // count):
                file.write(os.urandom(1_000_000))


def compare(scratch, address, megabytes, count, rounds):
    """Upload a model with rclone, so that both programs have an MD5 to check. Return their median costs."""
    environment = aws_variables(address) | {
        "HOME": str(scratch),
        "RCLONE_CONFIG": os.devnull,
        "RCLONE_S3_PROVIDER": "Minio",
        "RCLONE_S3_ENV_AUTH": "true",
        "RCLONE_S3_ENDPOINT": f"http://{address}",
    }
    folder, path = scratch / "model", f"models/in-{count}"
    write_model(folder, megabytes, count)
    cost_of([tool("rclone"), "copy", folder, f":s3:{path}"], environment)
    modelfleet = Path(sys.executable).with_name("modelfleet")
    commands = {
        "rclone copy": [tool("rclone"), "copy", f":s3:{path}", folder],
        "modelfleet fetch": [modelfleet, "fetch", f"--repo=s3://{path}", "--revision=", f"--into={folder}"],
    }
    costs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            shutil.rmtree(folder)
            os.sync()
            costs[name].append(cost_of(command, environment))
            assert (
                sum(file.stat().st_size for file in folder.glob("model-*"))
                == megabytes // count * count * 10**6
            )
    shutil.rmtree(folder)
    return {
        name: Cost(*map(statistics.median, zip(*runs, strict=True)))._replace(
            mebibytes=max(r.mebibytes for r in runs)
        )
        for name, runs in costs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=FULL_MEGABYTES)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows, has_passed = [HEADER, "|---|---|---|---|---|---|"], True
    with tempfile.TemporaryDirectory() as scratch, minio(Path(scratch)) as address:
        for count in (1, 8):
            costs = compare(Path(scratch), address, options.megabytes, count, options.rounds)
            for name, cost in costs.items():
                ratio = cost.seconds / costs["rclone copy"].seconds
                figures = (
                    f"{cost.seconds:.1f} | {cost.processor_seconds:.1f} | {cost.mebibytes:.0f} | {ratio:.2f}"
                )
                rows.append(f"| {count} | `{name}` | {figures} |")
            ours, theirs = costs["modelfleet fetch"], costs["rclone copy"]
            has_passed &= ours.seconds <= MOST_RATIO * theirs.seconds and ours.mebibytes < MOST_MEBIBYTES
    print(table := "\n".join(rows))
    if options.megabytes == FULL_MEGABYTES:
        PAGE.write_text(re.sub(rf"{re.escape(HEADER)}(\n\|.*)*", table, PAGE.read_text()))
    sys.exit(
        0 if has_passed else f"The limits are {MOST_RATIO} times rclone's time, and {MOST_MEBIBYTES} MiB."
    )


if __name__ == "__main__":
    main()
