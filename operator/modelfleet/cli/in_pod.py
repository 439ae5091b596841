"""The commands that the operator runs in an engine's pod."""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer


def fetch(
    repo: Annotated[str, typer.Option(help="A hub id.")],
    revision: Annotated[str, typer.Option(help="A commit.")],
    into: Annotated[Path, typer.Option(help="The folder to fill.")],
    gguf: Annotated[str | None, typer.Option(help="A GGUF file or quantisation, in place of all.")] = None,
    shared: Annotated[bool, typer.Option(help="The folder outlives this pod.")] = False,
) -> None:
    """Download a model's files, unless the folder has them all."""
    from modelfleet.agents.store import Corrupt, Store

    store = Store(into, gguf or "", outlives_pod=shared)
    if store.is_complete():
        print(f"{repo} is already in {into}")
        return

    from modelfleet.agents.download import download
    from modelfleet.model.report import InspectionError

    # A container's first process ignores a signal that it has no handler for, and the store needs no tidying.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    try:
        with store.locked(lambda: print(f"Waiting for another pod's download of {repo}", flush=True)):
            if not store.is_complete():
                download(repo, revision, gguf, store)
    except InspectionError as error:
        sys.exit(error.message)
    except Corrupt as error:
        sys.exit(f"{repo} can't be downloaded: {error}. Check the mirror or the proxy.")
    except OSError as error:
        fix = (
            "the modelCache claim has room, and that user 65532 may write to it"
            if shared
            else "the node's disk"
        )
        sys.exit(f"{into} can't be written: {error.strerror}. Check {'that ' * shared}{fix}.")


def attend(
    port: Annotated[int, typer.Option(help="Where to answer the kubelet.")],
    engine_url: Annotated[str, typer.Option(help="The engine, in this pod.")],
    pause_seconds: Annotated[float, typer.Option(help="How long requests may still come.")],
    drain_seconds: Annotated[float, typer.Option(help="How long they may take to end.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    ollama: Annotated[str | None, typer.Option(help="For Ollama, the model to load, as JSON.")] = None,
) -> None:
    """Keep llama.cpp's or Ollama's model loaded, and let its requests end before it stops."""
    from modelfleet.agents.engines import EngineClient, LlamaCpp, Ollama, Unservable
    from modelfleet.agents.sidecar import Sidecar

    engine: EngineClient = LlamaCpp(engine_url)
    if ollama:
        model = json.loads(ollama)
        engine = Ollama(engine_url, **model | {key: Path(model[key]) for key in ("file", "blobs")})
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    sidecar = Sidecar((host, port), engine, pause_seconds, drain_seconds)
    threading.Thread(target=sidecar.serve_forever, daemon=True).start()
    try:
        sidecar.keep_loaded()
    except Unservable as error:
        sys.exit(str(error))
