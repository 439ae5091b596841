"""Copies what an engine needs of a hub repository into a store."""

import re
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from modelfleet.agents.inspection.gguf_choice import choose_shards
from modelfleet.agents.inspection.hub import HubRepository
from modelfleet.agents.inspection.weights import checkpoint_files, is_only_mistral
from modelfleet.agents.store import Corrupt, Store
from modelfleet.api.units import format_bytes
from modelfleet.model.report import InspectionError

_PARALLEL_FILES = 8
_RETRY_PAUSES_SECONDS = (1.0, 4.0, 15.0, 30.0)
_PROGRESS_SECONDS = 10


def download(
    repo: str,
    revision: str,
    gguf: str | None,
    store: Store,
    projector: str | None = None,
    mistral: bool = False,
) -> None:
    """Download the files that the store lacks, and mark it complete.

    `gguf` selects one GGUF model by its file's name or its quantisation. A quantisation also gets a link
    named `QUANT.gguf`. `projector` is a file to take with it. `mistral` selects Mistral's own format.
    """
    hub = HubRepository(repo, revision)
    files = choose_shards(hub, gguf) if gguf else checkpoint_files(hub, mistral or is_only_mistral(hub))
    if projector and projector not in hub.sizes:
        raise InspectionError("ModelNotFound", f"{repo} has no file {projector}.")
    files += [projector] if projector else []
    if unsafe := next((file for file in files if re.search(r"^/|(^|/)\.\.(/|$)", file)), None):
        raise InspectionError("ModelUnreadable", f"The hub lists {unsafe[:100]!r}, which is outside {repo}.")
    missing = [file for file in files if not store.has(file, hub.sizes[file])]
    total_bytes = sum(hub.sizes[file] or 0 for file in missing)
    needed_bytes = total_bytes - sum(map(store.held_bytes, missing))
    if needed_bytes > (free_bytes := shutil.disk_usage(store.folder).free):
        raise InspectionError(
            "ModelUnreadable",
            f"{repo} needs {format_bytes(needed_bytes)} more, and the volume has {format_bytes(free_bytes)} "
            "free. Make room on it, or name a larger claim in modelCache.",
        )

    print(f"Downloading {len(missing)} files of {repo}", flush=True)
    of_all = f" of {format_bytes(total_bytes)}" if total_bytes else ""  # A mirror may list no sizes.
    copier = _Copier(hub, store)
    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        pending = {pool.submit(copier.copy, file) for file in missing}
        try:
            while pending:
                done, pending = wait(pending, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                for outcome in done:
                    outcome.result()
                held = format_bytes(sum(map(store.held_bytes, missing)))
                print(held + of_all, flush=True)
        finally:
            copier.stopping.set()
    store.finish(files, {f"{gguf}.gguf": files[0]} if gguf and not gguf.endswith(".gguf") else {})


class _Stopped(Exception):
    """This file's download was stopped because another has failed."""


class _Copier:
    def __init__(self, hub: HubRepository, store: Store) -> None:
        self._hub, self._store = hub, store
        self.stopping = threading.Event()

    def copy(self, file: str) -> None:
        """Download one file, with retries. A try that gets further than any before it resets the count."""
        hub, failures, furthest_bytes = self._hub, 0, 0
        while not self.stopping.is_set():
            try:
                self._store.add(file, hub.sizes[file], hub.sha256.get(file), lambda at: self._read(file, at))
                return
            except (Corrupt, InspectionError) as error:
                if isinstance(error, InspectionError) and error.reason != "HubUnreachable":
                    raise
                if (held_bytes := self._store.held_bytes(file)) > furthest_bytes:
                    failures, furthest_bytes = 0, held_bytes
                if failures == len(_RETRY_PAUSES_SECONDS):
                    raise
                print(f"Trying again: {error}", flush=True)
                self.stopping.wait(_RETRY_PAUSES_SECONDS[failures])
                failures += 1

    def _read(self, file: str, start: int) -> Iterator[bytes]:
        for chunk in self._hub.stream(file, start):
            if self.stopping.is_set():
                raise _Stopped
            yield chunk
