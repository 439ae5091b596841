"""Starts and supervises the processes of ranks 1 and up. `worker.py` is what they run."""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading

from modelfleet_engine.model.decoder import DecoderWeights
from modelfleet_engine.settings import EngineSettings
from modelfleet_engine.spec.config import ModelConfig

log = logging.getLogger(__name__)

_EXIT_SECONDS = 10


class Workers:
    """Starts the other ranks' processes, and sends them steps.

    If one dies, this process exits at once, since it could otherwise be stuck in a collective for ever.
    """

    def __init__(self, config: ModelConfig, weights: DecoderWeights, settings: EngineSettings) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="modelfleet-ranks-")
        self.store_file = os.path.join(self._folder.name, "store")
        self._is_stopping = False
        # Each gets its own session, so that Ctrl-C does not reach it while rank 0 drains.
        self._processes = [
            subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker", str(rank), self.store_file],
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            for rank in range(1, settings.tensor_parallel_size)
        ]
        for rank, process in enumerate(self._processes, 1):
            log.info("Rank %d is process %d", rank, process.pid)
            threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()
        self.send((config, weights, settings))

    def send(self, message: object) -> None:
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for process in self._processes:
            assert process.stdin
            # If the rank has died, `_watch` reports that.
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(payload)
                process.stdin.flush()

    def ask_to_stop(self) -> None:
        self._is_stopping = True
        self.send(None)

    def end(self) -> None:
        """Waits for the ranks to exit, and kills any that takes too long."""
        self._is_stopping = True
        for process in self._processes:
            try:
                process.communicate(timeout=_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
        self._folder.cleanup()

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        code = process.wait()
        if not self._is_stopping:
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            log.error("Rank %d %s. The model can't run without it, so the engine exits.", rank, how)
            os._exit(1)
