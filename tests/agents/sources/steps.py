"""What a service goes through, with the real commands: it is inspected, rendered, and downloaded by a pod."""

import json
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import numpy as np
from safetensors.numpy import load, save
from typer.testing import CliRunner

from modelfleet.agents.inspection.model import inspect_model
from modelfleet.cli.main import app
from tests.agents.inspection.checkpoints import checkpoint
from tests.runtimes.rendering import Rendered

WEIGHTS = "model-00001-of-00002.safetensors"


def model_files(seed=0):
    """A tiny checkpoint whose weights don't compress."""
    files, random = checkpoint(), np.random.default_rng(seed)
    for name in [name for name in files if name.endswith(".safetensors")]:
        shapes = {key: tensor.shape for key, tensor in load(files[name]).items()}
        files[name] = save({key: random.random(shape).astype(np.float16) for key, shape in shapes.items()})
    return files | {"tokenizer.json": json.dumps({"seed": seed}).encode()}


class Planned:
    def __init__(self, model, folder, runtime="vllm"):
        report = inspect_model(model)
        assert report.facts, report.failure
        self.facts, self.folder = report.facts, folder / "download"
        self.pod = Rendered(runtime, report.facts, model=model)

    def download(self):
        """Run the pod's download, and return its last line if it fails."""
        arguments = [*self.pod.containers["download"]["args"], f"--into={self.folder}"]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        self.log = result.output
        return result.output.splitlines()[-1] if result.exit_code else None

    def held(self):
        files = (path for path in self.folder.rglob("[!.]*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in files}


def failure_of(model):
    failure = inspect_model(model).failure
    return f"{failure.reason}: {failure.message}"


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a loopback server. It counts what comes back, and may cut or spoil it."""

    daemon_threads = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _RelayHandler)
        self.address, self.upstream_port = f"127.0.0.1:{self.server_address[1]}", int(upstream.split(":")[1])
        self.sent_bytes, self.cut_after_bytes, self.spoiled = 0, None, None


class _RelayHandler(socketserver.BaseRequestHandler):
    def handle(self):
        relay, sent_bytes = self.server, 0
        with socket.create_connection(("127.0.0.1", relay.upstream_port)) as upstream, suppress(OSError):
            threading.Thread(target=self._ask, args=(upstream,), daemon=True).start()
            while chunk := upstream.recv(1 << 16):
                relay.sent_bytes += len(chunk)
                sent_bytes += len(chunk)
                self.request.sendall(chunk.replace(*relay.spoiled) if relay.spoiled else chunk)
                if relay.cut_after_bytes and sent_bytes > relay.cut_after_bytes:
                    return

    def _ask(self, upstream):
        with suppress(OSError):
            while chunk := self.request.recv(1 << 16):
                upstream.sendall(chunk)
            upstream.shutdown(socket.SHUT_RDWR)


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
