"""A folder of an S3 bucket. A bucket has no commits, so the version is a digest of the objects' ETags."""

import base64
import hashlib
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from mmap import mmap
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, CredentialRetrievalError, PartialCredentialsError
from botocore.session import Session
from urllib3.exceptions import HTTPError

from modelfleet.agents.sources.checksum import Checksum
from modelfleet.agents.sources.remote import Archive, connection_cause, resumed
from modelfleet.api.base import Json
from modelfleet.api.source import RemoteSource
from modelfleet.model.report import InspectionError

# One connection gets a small share of what a store can send, so ranges are read ahead side by side.
_RANGE_BYTES = 8 << 20
_RANGES_AHEAD = 8
_DIRECT_RANGE_BYTES = 64 << 20
_CHUNK_BYTES = 256 << 10
_MOST_PAGES = 100
_TRIES = 3
_VERSION = re.compile(r"[0-9a-f]{24}-(\d+)")
# Only what an engine may read counts towards the version, so a README or a log may change.
_MODEL_FILE = re.compile(
    r"((additional_chat_templates|\d+_\w+)/)?[^/]+\.(json|txt|model(\.v\d+)?|jinja|tiktoken|py|safetensors|bin)"
    r"|.+\.gguf"
)
_WRONG_KEY = (
    *("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken", "InvalidTokenId"),
    *("InvalidIdentityToken", "AuthorizationHeaderMalformed"),
)


class _Object(NamedTuple):
    size_bytes: int
    etag: str
    version_id: str | None


class BucketFolder:
    def __init__(self, source: RemoteSource) -> None:
        self.name, self.subfolder = source.repo, ""
        self.archives: Mapping[str, Archive] = {}
        self._bucket, _, folder = source.repo.removeprefix("s3://").partition("/")
        self._prefix = f"{folder}/" if folder else ""
        self._host, self._is_signed = "its endpoint", True
        self._readers, self._streams = ThreadPoolExecutor(_RANGES_AHEAD), set[str]()
        # Reused, since fresh memory for each range costs more than reading it.
        self._buffers = [mmap(-1, _RANGE_BYTES) for _ in range(_RANGES_AHEAD)]
        with self._explained():
            self._client = self._connect()
            current = self._listing("list_objects_v2", "Contents")
            if _VERSION.fullmatch(source.revision):
                self._objects = self._pinned(source.revision, current)
            else:
                self._objects = {entry["file"]: _object(entry) for entry in current}
        if not self._objects:
            message = f"{self.name} holds no model's files. Check the path, and that the upload has ended."
            raise InspectionError("ModelNotFound", message)
        self.commit: str | None = _version_of(self._objects)
        self.sizes: Mapping[str, int | None] = {file: each.size_bytes for file, each in self._objects.items()}

    def read(self, file: str, start: int, count: int) -> bytes:
        return b"".join(self._range(file, start, start + count))

    def stream(self, file: str, start: int) -> Iterator[bytes | memoryview]:
        """Yield a file's bytes. The files in progress share the buffers that ranges are read ahead into."""
        ahead: deque[tuple[Future[memoryview], mmap]] = deque()
        size_bytes = self._objects[file].size_bytes
        self._streams.add(file)
        try:
            while ahead or start < size_bytes:
                while start < size_bytes and (buffer := self._buffer_for(len(ahead))):
                    ahead.append((self._readers.submit(self._read_into, buffer, file, start), buffer))
                    start += _RANGE_BYTES
                if ahead:
                    yield ahead[0][0].result()
                    self._buffers.append(ahead.popleft()[1])
                else:  # Other files keep enough connections busy.
                    yield from self._range(file, start, start + _DIRECT_RANGE_BYTES)
                    start += _DIRECT_RANGE_BYTES
        finally:
            self._streams.discard(file)
            wait([reading for reading, _ in ahead])
            self._buffers.extend(buffer for _, buffer in ahead)

    def _buffer_for(self, held: int) -> mmap | None:
        """Take a free buffer for a file that holds some, if that is within its share. One is no gain."""
        share = _RANGES_AHEAD // len(self._streams)
        with suppress(IndexError):
            return self._buffers.pop() if share > max(held, 1) else None
        return None

    def _read_into(self, buffer: mmap, file: str, start: int) -> memoryview:
        buffer.seek(0)
        for chunk in self._range(file, start, start + _RANGE_BYTES):
            buffer.write(chunk)
        return memoryview(buffer)[: buffer.tell()]

    def checksum(self, file: str) -> Checksum | None:
        """Return the checksum that the object was uploaded with, or else its ETag if that is an MD5."""
        if self._client.meta.config.response_checksum_validation != "when_supported":
            return None
        with self._explained(file):
            head = self._client.head_object(**self._naming(file), ChecksumMode="ENABLED")
            for algorithm in ("crc32", "sha256", "sha1"):
                if listed := head.get(f"Checksum{algorithm.upper()}"):
                    value, _, parts = listed.partition("-")
                    return self._in_parts(file, Checksum(algorithm, base64.b64decode(value).hex()), parts)
            md5 = re.fullmatch(r"([0-9a-f]{32})(?:-(\d+))?", self._objects[file].etag.strip('"'))
            if not md5 or head.get("ServerSideEncryption", "").startswith("aws:kms"):
                return None
            return self._in_parts(file, Checksum("md5", md5[1]), md5[2])

    def _in_parts(self, file: str, checksum: Checksum, parts: str | None) -> Checksum | None:
        """Add the size of the upload's parts. Return None if they differ in size, or the store won't say."""
        if not parts:
            return checksum
        try:
            first, last = self._part_bytes(file, 1), self._part_bytes(file, int(parts))
        except ClientError as error:
            if _status(error) not in (400, 416, 501):
                raise
            return None
        is_even = last <= first and first * (int(parts) - 1) + last == self._objects[file].size_bytes
        return Checksum(checksum.algorithm, checksum.hex, first) if is_even else None

    def _part_bytes(self, file: str, number: int) -> int:
        reply = self._client.head_object(**self._naming(file), PartNumber=number)
        if reply["ContentLength"] == self._objects[file].size_bytes:  # SeaweedFS tells only a GET.
            reply = self._client.get_object(**self._naming(file), PartNumber=number)
            reply["Body"].close()
        return int(reply["ContentLength"])

    def _connect(self) -> Any:
        """Sign with the keys or the identity that the AWS chain finds. With neither, sign nothing."""
        session = Session()
        self._is_signed = session.get_credentials() is not None
        config = Config(
            signature_version=None if self._is_signed else UNSIGNED,
            connect_timeout=10,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": _TRIES},
            max_pool_connections=2 * _RANGES_AHEAD,
        )
        client = session.create_client("s3", region_name=os.environ.get("AWS_REGION") or None, config=config)
        self._host = urlsplit(client.meta.endpoint_url).netloc.rpartition("@")[2]
        return client

    def _listing(self, operation: str, *kinds: str) -> list[Json]:
        """List the entries for the model's files, oldest first, each with its name under `file`."""
        entries = []
        pages = self._client.get_paginator(operation).paginate(Bucket=self._bucket, Prefix=self._prefix)
        for number, page in enumerate(pages):
            if number == _MOST_PAGES:
                message = f"{self.name} holds too many objects to list. Name the model's own folder."
                raise InspectionError("ModelUnreadable", message)
            for entry in (entry for kind in kinds for entry in page.get(kind, [])):
                if _MODEL_FILE.fullmatch(file := entry["Key"].removeprefix(self._prefix)):
                    entries.append(entry | {"file": file})
        entries.reverse()  # An object's versions are listed newest first, and may share a second.
        return sorted(entries, key=lambda entry: entry["LastModified"])

    def _pinned(self, version: str, current: list[Json]) -> dict[str, _Object]:
        """Find the objects as they were at `version`: among the current ones, or in the bucket's history."""
        if found := _replayed(current, version):
            return found
        try:
            history = self._listing("list_object_versions", "Versions", "DeleteMarkers")
        except ClientError as error:
            if _status(error) not in (400, 403, 405, 501):
                raise
            history = []
        if found := _replayed(history, version):
            return found
        if lost := max(0, int(version.partition("-")[2]) - len(current)):
            message = f"{self.name} has lost {lost} of the files that it was planned with. Put them back."
            raise InspectionError("ModelNotFound", message)
        raise self._changed(f"{self.name} (last in {current[-1]['file'][:100]})")

    def _range(self, file: str, start: int, end: int) -> Iterator[bytes]:
        end = min(end, self._objects[file].size_bytes)
        return resumed(lambda at: self._range_once(file, at, end), start)

    def _range_once(self, file: str, start: int, end: int) -> Iterator[bytes]:
        if start >= end:
            return
        with self._explained(file):
            reply = self._client.get_object(**self._naming(file), Range=f"bytes={start}-{end - 1}")
            with closing(reply["Body"]) as body:
                if reply["ContentLength"] != end - start:
                    raise self._unreachable("it does not serve ranges of objects")
                yield from body.iter_chunks(_CHUNK_BYTES)

    def _naming(self, file: str) -> Json:
        """Name an object so that the store refuses to send any other version of it."""
        found = self._objects[file]
        version = {"VersionId": found.version_id} if found.version_id else {}
        return {"Bucket": self._bucket, "Key": self._prefix + file, "IfMatch": found.etag, **version}

    @contextmanager
    def _explained(self, file: str = "") -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            raise self._refusal(error, f"{self.name}/{file}".rstrip("/")) from None
        except (PartialCredentialsError, CredentialRetrievalError) as error:
            message = (
                f"The credentials for {self.name} are incomplete ({type(error).__name__}). The Secret of "
                "sourceSecretRef needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
            raise InspectionError("ModelAccessDenied", message) from None
        except (BotoCoreError, HTTPError, OSError, ValueError) as error:
            raise self._unreachable(connection_cause(error)) from None

    def _refusal(self, error: ClientError, what: str) -> InspectionError:
        status, code = _status(error), str(error.response.get("Error", {}).get("Code"))[:40]
        if status == 412:
            return self._changed(what)
        if status == 404:
            what = f"bucket {self._bucket}" if code == "NoSuchBucket" else f"object {what}"
            return InspectionError("ModelNotFound", f"The store at {self._host} has no {what}.")
        if code in _WRONG_KEY:
            fix = "Check the keys and the region in the Secret of sourceSecretRef, or the pod's identity"
            return InspectionError(
                "ModelAccessDenied", f"The store refused the key for {what} ({code}). {fix}."
            )
        if status in (401, 403):
            fix = (
                "Grant the key or the pod's identity s3:ListBucket and s3:GetObject"
                if self._is_signed
                else "Set sourceSecretRef (offline, the AWS_* variables), or give the pod an identity"
            )
            return InspectionError("ModelAccessDenied", f"{what} may not be read ({code}). {fix}.")
        return self._unreachable(f"it answered {status} ({code})")

    def _changed(self, what: str) -> InspectionError:
        return InspectionError(
            "ModelChanged",
            f"{what} has changed since it was planned. Change `revision` to serve the new files, or put the "
            "old ones back. A bucket with versioning keeps them readable.",
        )

    def _unreachable(self, cause: str) -> InspectionError:
        return InspectionError(
            "SourceUnreachable",
            f"{self.name} can't be read from {self._host}: {cause}. Check the route to it, and "
            "AWS_ENDPOINT_URL in the Secret of sourceSecretRef.",
        )


def _object(entry: Json) -> _Object:
    return _Object(entry["Size"], entry["ETag"], entry.get("VersionId"))


def _version_of(objects: Mapping[str, _Object]) -> str:
    """Name a set of objects by a digest and their count, which tells a lost object from a changed one."""
    listed = sorted((file, each.size_bytes, each.etag.strip('"')) for file, each in objects.items())
    text = "".join(f"{file}\0{size_bytes}\0{etag}\0" for file, size_bytes, etag in listed)
    return f"{hashlib.sha256(text.encode()).hexdigest()[:24]}-{len(objects)}"


def _replayed(entries: Iterable[Json], version: str) -> dict[str, _Object] | None:
    """Apply uploads and deletions in order, and stop when the folder is as it was at `version`."""
    objects: dict[str, _Object] = {}
    for entry in entries:
        if "ETag" in entry:
            objects[entry["file"]] = _object(entry)
        else:
            objects.pop(entry["file"], None)
        if version.endswith(f"-{len(objects)}") and _version_of(objects) == version:
            return objects
    return None


def _status(error: ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
