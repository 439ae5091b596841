"""The thread that schedules, runs and accounts. Other threads only send it messages."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from modelfleet_engine.backends.protocol import Backend
from modelfleet_engine.scheduling.request import Request
from modelfleet_engine.scheduling.scheduler import Load, Scheduler
from modelfleet_engine.scheduling.step import Output, StepPlan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepReport:
    plan: StepPlan
    outputs: list[Output]


class ModelLoop:
    """Both callbacks are called on the loop's own thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        backend: Backend,
        on_step: Callable[[StepReport], object],
        on_failure: Callable[[Exception], object],
    ) -> None:
        self._scheduler = scheduler
        self._backend = backend
        self._on_step = on_step
        self._on_failure = on_failure
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="model-loop", daemon=True)
        self.load: Load = scheduler.load  # Replaced whole, so any thread may read it.

    def start(self) -> None:
        self._thread.start()

    def add(self, request: Request) -> None:
        self._inbox.put(partial(self._scheduler.add, request))

    def abort(self, request: Request) -> None:
        self._inbox.put(partial(self._scheduler.abort, request))

    def stop(self, timeout_seconds: float) -> None:
        """Ends the loop after its current step, and closes the backend."""
        self._inbox.put(None)
        self._thread.join(timeout_seconds)

    def _run(self) -> None:
        try:
            while self._read_inbox():
                self._step()
        except Exception as error:
            log.exception("The model loop failed")
            self._on_failure(error)
        finally:
            self._backend.close()

    def _read_inbox(self) -> bool:
        """Waits until there is work. False means stop."""
        while not (self._scheduler.has_work and self._inbox.empty()):
            message = self._inbox.get()
            if message is None:
                return False
            message()
            self.load = self._scheduler.load
        return True

    def _step(self) -> None:
        plan = self._scheduler.plan()
        self.load = self._scheduler.load
        outputs = self._scheduler.account(plan, self._backend.step(plan.chunks))
        self.load = self._scheduler.load
        self._on_step(StepReport(plan, outputs))
