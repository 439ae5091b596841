"""Makes room on a cache claim by deleting downloads that nothing uses any more.

Only the operator knows what the namespace's services and pods use. It lists that in an annotation on this
pod, which the kubelet writes to a file. Without a current list, nothing is deleted.
"""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from modelfleet.agents.store import LOCK, MARK, RECEIPT_PREFIX
from modelfleet.api.cache_use import CacheUse
from modelfleet.api.units import format_bytes

_WAIT_SECONDS = 90  # At its slowest, the kubelet takes a minute to update the file.
_START_SECONDS = 30  # How long before this process its container may have started.
_MOST_DEPTH = 16


@dataclass(frozen=True)
class Pruner:
    root: Path
    in_use_file: Path
    started: float = field(default_factory=time.time)

    def make_room(self, needed_bytes: int, for_folder: Path) -> None:
        """Delete unused folders, least recently used first, until `needed_bytes` are free.

        Nothing is deleted if all of them together would not be enough.
        """
        marked = sorted((folder for folder in self._marked() if folder != for_folder), key=_last_use)
        if not marked or not (use := self._current_use()):
            return
        use = use.model_copy(update={"paths": use.paths + self._link_targets(use.paths)})
        unused = {
            folder: _folder_bytes(folder)
            for folder in marked
            if not use.covers(str(folder.relative_to(self.root)))
            and _last_use(folder) < use.since.timestamp()
        }
        if self._free_bytes() + sum(unused.values()) < needed_bytes:
            return
        for folder, size_bytes in unused.items():
            if self._free_bytes() >= needed_bytes:
                return
            if _delete(folder, use.since.timestamp()):
                print(
                    f"Pruned {folder.relative_to(self.root)}, {format_bytes(size_bytes)} unused", flush=True
                )

    def _link_targets(self, paths: list[str]) -> list[str]:
        """List where these paths and their files lead, since a `pvc://` model may be made of links."""
        root, named = self.root.resolve(), [self.root / path for path in paths]
        targets = (Path(os.path.realpath(each)) for path in named for each in (path, *path.glob("*")))
        return [str(target.relative_to(root)) for target in targets if root in target.parents]

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self.root).free

    def _marked(self) -> list[Path]:
        found = []
        for folder, subfolders, files in os.walk(self.root):
            if MARK in files and Path(folder) != self.root:
                found.append(Path(folder))
            if MARK in files or len(Path(folder).relative_to(self.root).parts) >= _MOST_DEPTH:
                subfolders.clear()
        return found

    def _current_use(self) -> CacheUse | None:
        """Wait for a list that the operator made after this container had started."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            with suppress(OSError, ValueError):
                use = CacheUse.model_validate_json(self.in_use_file.read_bytes())
                if use.since.timestamp() >= self.started - _START_SECONDS:
                    return use
            if time.monotonic() >= deadline:
                print("The operator has not said which folders are in use, so none is pruned", flush=True)
                return None
            time.sleep(0.5)


def _delete(folder: Path, unused_since: float) -> bool:
    """Delete a folder unless a pod is filling it, or has started on it since the list was made."""
    try:
        with (folder / LOCK).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                pass  # The volume has no locks. A pod that fills the folder is in the list all the same.
            # A starting pod touches the mark and then looks for a receipt. With the opposite order here,
            # either it finds none and waits for the lock, or its touch is seen.
            for receipt in folder.glob(f"{RECEIPT_PREFIX}*"):
                receipt.unlink()
            if _last_use(folder) >= unused_since:
                return False
            # The mark goes last, so that a pruning which is cut short can be finished.
            for entry in sorted(folder.iterdir(), key=lambda entry: (entry.name == LOCK, entry.name == MARK)):
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
            with suppress(OSError):  # NFS keeps a hidden name for the open lock.
                folder.rmdir()
    except OSError:
        return False
    return True


def _last_use(folder: Path) -> float:
    try:
        return (folder / MARK).stat().st_mtime
    except FileNotFoundError:  # Another pod has pruned it.
        return float("inf")


def _folder_bytes(folder: Path) -> int:
    total_bytes = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total_bytes += file.lstat().st_size
    return total_bytes
