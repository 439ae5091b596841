"""A folder of one model's files. Several pods may fill it at once, and any of them may die midway.

A file gets its final name only when it is whole and checked, and a receipt is written when all are. Pods of
every release share these folders, so the layout must not change.
"""

import fcntl
import glob
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

_READ_BYTES = 1 << 20


class Corrupt(Exception):
    """A downloaded file does not match the size or the checksum that the hub lists."""


class Store:
    def __init__(self, folder: Path, selection: str, outlives_pod: bool) -> None:
        """Open a store. `selection` names the set of files, as two GGUF quantisations may share a folder."""
        self.folder = folder
        self._receipt = folder / f".complete-{hashlib.sha256(selection.encode()).hexdigest()[:16]}"
        self._outlives_pod = outlives_pod

    def is_complete(self) -> bool:
        try:
            sizes = json.loads(self._receipt.read_bytes())["sizes"]
            return all(self.has(file, size) for file, size in sizes.items())
        except (OSError, ValueError, LookupError):
            return False

    def has(self, file: str, size_bytes: int | None) -> bool:
        path = self.folder / file
        return path.is_file() and size_bytes in (None, path.stat().st_size)

    def held_bytes(self, file: str) -> int:
        return max(map(_size, (self.folder / file, *self._parts(file))))

    @contextmanager
    def locked(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Hold the folder's lock, calling `on_wait` first if another pod has it.

        The kernel frees the lock of a pod that dies, so it is never stale.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / ".lock").open("a") as lock:
            # Some volumes have no locks. Pods then download side by side, which is wasteful but safe.
            with suppress(OSError):
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    on_wait()
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def add(
        self,
        file: str,
        size_bytes: int | None,
        sha256: str | None,
        read_from: Callable[[int], Iterable[bytes]],
    ) -> None:
        """Download one file. It resumes an earlier try if there is a checksum to verify what that left."""
        target = self.folder / file
        target.parent.mkdir(parents=True, exist_ok=True)
        while not self.has(file, size_bytes):
            # Under a name of its own, so that without locks no pod publishes what another has only begun.
            part = target.with_name(f".{target.name}.part-{uuid4().hex}")
            with suppress(FileNotFoundError):
                if earlier := self._parts(file):
                    max(earlier, key=_size).rename(part)
            self._fill(part, file, size_bytes, sha256, read_from)
            with suppress(FileNotFoundError):  # Another pod has taken it over.
                part.replace(target)
        for leftover in self._parts(file):
            leftover.unlink(missing_ok=True)

    def _fill(
        self,
        part: Path,
        file: str,
        size_bytes: int | None,
        sha256: str | None,
        read_from: Callable[[int], Iterable[bytes]],
    ) -> None:
        digest = hashlib.sha256()
        with open(os.open(part, os.O_RDWR | os.O_CREAT, 0o664), "r+b") as written:
            while sha256 and (chunk := written.read(_READ_BYTES)):
                digest.update(chunk)
            if size_bytes is None or written.tell() < size_bytes:
                for chunk in read_from(written.tell()):
                    digest.update(chunk)
                    written.write(chunk)
            got_bytes = written.tell()
            if size_bytes is not None and got_bytes < size_bytes:
                raise Corrupt(f"{file} ended after {got_bytes} of {size_bytes} bytes")
            written.truncate()
            if self._outlives_pod:
                os.fsync(written.fileno())
        if size_bytes not in (None, got_bytes) or sha256 not in (None, digest.hexdigest()):
            part.unlink(missing_ok=True)
            raise Corrupt(f"{file} does not match the size and checksum that the hub lists")

    def finish(self, files: Iterable[str], aliases: Mapping[str, str]) -> None:
        for alias, file in aliases.items():
            with suppress(FileExistsError):
                (self.folder / alias).symlink_to(file)
        sizes = {file: (self.folder / file).stat().st_size for file in (*files, *aliases)}
        draft = self.folder / f".receipt-{uuid4().hex}"
        draft.write_text(json.dumps({"version": 1, "sizes": sizes}))
        draft.replace(self._receipt)

    def _parts(self, file: str) -> list[Path]:
        path = self.folder / file
        return list(path.parent.glob(f".{glob.escape(path.name)}.part-*"))


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
