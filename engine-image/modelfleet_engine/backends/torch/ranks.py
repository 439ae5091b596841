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
from modelfleet_engine.spec.errors import SelfCheckError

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
        self._exit_lock = threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        for rank in range(1, settings.tensor_parallel_size):
            self._start(rank)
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
        with self._exit_lock:
            self._is_stopping = True
        for process in self._processes:
            try:
                process.communicate(timeout=_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
        self._folder.cleanup()

    def _start(self, rank: int) -> None:
        failure_pipe, its_end = os.pipe()
        # It gets its own session, so that Ctrl-C does not reach it while rank 0 drains.
        process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", str(rank), self.store_file, str(its_end)],
            stdin=subprocess.PIPE,
            pass_fds=[its_end],
            start_new_session=True,
        )
        os.close(its_end)
        self._processes.append(process)
        log.info("Rank %d is process %d", rank, process.pid)
        threading.Thread(target=self._watch, args=(rank, process, failure_pipe), daemon=True).start()

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]", failure_pipe: int) -> None:
        """Waits until the rank dies, or writes to the pipe why its self-check failed."""
        with open(failure_pipe) as pipe:
            cause = pipe.read()
        # The main thread's collective may fail now. The lock holds it in `end`, so it reports nothing.
        with self._exit_lock:
            if self._is_stopping:
                return
            if cause:
                self._kill()
                SelfCheckError(cause).exit()
            code = process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            log.error("Rank %d %s. The model can't run without it, so the engine exits.", rank, how)
            os._exit(1)

    def _kill(self) -> None:
        """Kills every rank, so that none writes to the log again."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
