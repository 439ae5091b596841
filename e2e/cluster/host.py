"""What the launcher needs of the machine: a cache, locks, ports, programs and patience."""

import fcntl
import os
import platform
import re
import shlex
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Command = Sequence[str | Path]

REPOSITORY = Path(__file__).resolve().parents[2]


class ClusterError(Exception):
    """A failure whose message tells the user the cause and the fix."""


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def is_linux_x86_64() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64"


def cache_directory() -> Path:
    """Where programs and image layers stay, for every checkout on this machine."""
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "modelfleet"
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Exclude other processes. The kernel frees the lock of one that dies."""
    directory = cache_directory() / "locks"
    directory.mkdir(exist_ok=True)
    with (directory / name).open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another process that is working on {name}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def peak_resident_bytes(pid: int) -> int:
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) * 1024


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def run(
    command: Command,
    *,
    stdin: str | None = None,
    check: bool = True,
    env: Mapping[str, str] | None = None,
    timeout_seconds: float = 300,
) -> subprocess.CompletedProcess[str]:
    """Run a program for its output. `env` adds to the environment."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words,
            input=stdin or "",
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, **(env or {})},
            timeout=timeout_seconds,
        )
    except subprocess.TimeoutExpired:
        raise ClusterError(f"`{shlex.join(words)}` did not finish in {timeout_seconds:.0f} s") from None
    if check and result.returncode:
        output = (result.stdout[-2000:] + result.stderr[-4000:]).strip()
        raise ClusterError(f"`{shlex.join(words)}` failed:\n{output}")
    return result


def run_aloud(command: Command, *, show: str = "", env: Mapping[str, str] | None = None) -> None:
    """Run a slow program, showing the lines that start with the pattern `show` as its progress."""
    words = [str(word) for word in command]
    recent: deque[str] = deque(maxlen=40)
    with subprocess.Popen(
        words,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env={**os.environ, **(env or {})},
    ) as process:
        for line in process.stdout or ():
            recent.append(line)
            if re.match(show, line):
                print(f"    {line.rstrip()[:110]}", file=sys.stderr, flush=True)
    if process.returncode:
        raise ClusterError(f"`{shlex.join(words)}` failed:\n{''.join(recent)}")


def wait_for(
    what: str, probe: Callable[[], T | None], timeout_seconds: float = 120, interval_seconds: float = 0.1
) -> T:
    """Return the probe's first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise ClusterError(f"Gave up after {timeout_seconds:.0f} s of waiting for {what}")
        time.sleep(interval_seconds)
    return value


def last_lines(log: Path, count: int = 15) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-count:]) if log.exists() else ""


def supports_overlay(directory: Path) -> bool:
    """Whether image layers can be stacked here. If not, as in a container, each is a full copy."""
    filesystem = run(["stat", "--file-system", "--format=%T", directory]).stdout.strip()
    return filesystem in ("btrfs", "ext2/ext3", "f2fs", "tmpfs", "xfs")
