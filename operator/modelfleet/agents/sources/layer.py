"""A layer of an image or an artifact that is a tar archive, plain or compressed."""

import gzip
import io
import os
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from posixpath import normpath
from typing import Any

import zstandard

from modelfleet.agents.sources.checksum import Corrupt, Verifier, digest_checksum
from modelfleet.agents.sources.registry import RegistryClient

_CHUNK_BYTES = 1 << 20
_HEADER_READ_BYTES = 64 << 10
# How much of a file an inspection is likely to read, by its name's ending.
_HEAD_BYTES = {".json": 32 << 20, ".jinja": 1 << 20, ".safetensors": 1 << 20, ".gguf": 16 << 20}
_END_MARK_BYTES = 2 * tarfile.BLOCKSIZE


class TarLayer:
    def __init__(self, client: RegistryClient, digest: str, size_bytes: int, only_file: str | None) -> None:
        """Describe a layer. `only_file` is the path that its manifest says it holds, if any."""
        self._client, self._digest, self._size_bytes, self._only_file = client, digest, size_bytes, only_file
        magic = self._range(0, 4)
        self._compression = "gzip" if magic[:2] == b"\x1f\x8b" else "zstd" if magic == b"(\xb5/\xfd" else None
        self._heads: dict[int, tuple[int, int]] = {}
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self.files: dict[str, tarfile.TarInfo] = {}
        """The members that belong to the model, by the names under which they are downloaded."""

    def members(self) -> list[tarfile.TarInfo]:
        """List the members. A plain archive is read by ranges; a compressed one has to be read through."""
        with self._intact():
            if not self._compression:
                reader = io.BufferedReader(_Seeker(self._range), _HEADER_READ_BYTES)
                with tarfile.open(fileobj=reader, mode="r:") as archive:
                    return archive.getmembers()
            found = []
            # gzip ends with the content's size, modulo 4 GiB.
            total_bytes = int.from_bytes(self._range(self._size_bytes - 4, 4), "little")
            with self._opened() as archive:
                for member in archive:
                    found.append(member)
                    self._keep_head(archive, member)
                    if member.isfile() and self._is_last(member, total_bytes):
                        break
            return found

    def read(self, file: str, start: int, count: int) -> bytes:
        member = self.files[file]
        count = max(0, min(count, member.size - start))
        if not self._compression:
            return self._range(member.offset_data + start, count)
        at, held_bytes = self._heads.get(member.offset_data, (0, 0))
        if start + count <= held_bytes:
            return os.pread(self._spool.fileno(), count, at + start)
        with self._intact(), self._decompressed(self._chunks()) as content:
            content.seek(member.offset_data + start)
            return bytes(content.read(count))

    def unpack(self, wanted: Collection[str]) -> Iterator[tuple[str, Iterator[bytes]]]:
        names = {self.files[file].offset_data: file for file in wanted}
        verifier = Verifier(digest_checksum(self._digest))
        chunks = self._chunks(verifier)
        with self._intact(), self._opened(chunks) as archive:
            for member in archive:
                if member.isfile() and member.offset_data in names:
                    yield names.pop(member.offset_data), self._content(archive, member)
            for _ in chunks:  # The digest covers the padding too.
                pass
        if names or not verifier.matches():
            raise Corrupt(f"layer {self._digest[:19]} does not match its digest")

    def _is_last(self, member: tarfile.TarInfo, total_bytes: int) -> bool:
        """Say whether nothing follows a member, which spares reading through a layer's one large file."""
        if clean_path(member.name) == self._only_file:
            return True
        end = member.offset_data + member.size + -member.size % tarfile.BLOCKSIZE + _END_MARK_BYTES
        # Room for anything more than the end mark may hold a small file.
        return self._compression == "gzip" and end % 2**32 == total_bytes and self._size_bytes < end * 1.01

    def _keep_head(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        head_bytes = _HEAD_BYTES.get(os.path.splitext(member.name)[1])
        if head_bytes and member.isfile() and (content := archive.extractfile(member)):
            self._heads[member.offset_data] = self._spool.tell(), self._spool.write(content.read(head_bytes))
            self._spool.flush()

    def _content(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
        content = archive.extractfile(member)
        assert content
        with self._intact():
            yield from iter(partial(content.read, _CHUNK_BYTES), b"")

    @contextmanager
    def _opened(self, chunks: Iterable[bytes] | None = None) -> Iterator[tarfile.TarFile]:
        with (
            self._decompressed(chunks or self._chunks()) as content,
            tarfile.open(fileobj=content, mode="r|", bufsize=_HEADER_READ_BYTES) as archive,
        ):
            yield archive

    def _decompressed(self, chunks: Iterable[bytes]) -> Any:
        raw = io.BufferedReader(_Joiner(iter(chunks)), _CHUNK_BYTES)
        if self._compression == "zstd":
            return zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True)
        return gzip.GzipFile(fileobj=raw) if self._compression else raw

    def _chunks(self, verifier: Verifier | None = None) -> Iterator[bytes]:
        for chunk in self._client.blob(self._digest, 0, self._size_bytes):
            if verifier:
                verifier.update(chunk)
            yield chunk

    def _range(self, start: int, count: int) -> bytes:
        return b"".join(self._client.blob(self._digest, start, min(start + count, self._size_bytes)))

    @contextmanager
    def _intact(self) -> Iterator[None]:
        try:
            yield
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError, EOFError) as error:
            raise Corrupt(f"layer {self._digest[:19]} is not a sound archive") from error


def clean_path(name: str) -> str:
    """Return a member's path from the root. No `..` can lead above that."""
    return normpath(f"/{name.lstrip('/')}").lstrip("/")


class _Joiner(io.RawIOBase):
    """Makes a file of a run of chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


class _Seeker(io.RawIOBase):
    """Makes a file of a blob, in which each read is a request for a range."""

    def __init__(self, read_range: Callable[[int, int], bytes]) -> None:
        self._read_range, self._position = read_range, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._read_range(self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
