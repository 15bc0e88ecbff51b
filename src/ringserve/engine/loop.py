"""The engine's thread. It alone touches the scheduler and the runner."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import TypeVar

from ringserve.engine.flight import Flight, Task, safe_error
from ringserve.errors import EngineError
from ringserve.execution.runner import Runner
from ringserve.privacy.residue import wipe_stack
from ringserve.scheduling.pacing import Pacer
from ringserve.scheduling.scheduler import Scheduler
from ringserve.scheduling.sequence import Sequence
from ringserve.step import Step

T = TypeVar("T")
WIPE_INTERVAL = 0.1  # seconds; a busy engine wipes what ended sequences left this often


@dataclass(slots=True)
class Counters:
    prompt_tokens: int = 0
    generation_tokens: int = 0
    evicted_tokens: int = 0


class Loop:
    def __init__(self, scheduler: Scheduler, runner: Runner, pacer: Pacer | None) -> None:
        self.scheduler = scheduler
        self.counters = Counters()
        self.tasks: dict[Sequence, Task] = {}
        self.stopped: EngineError | None = None  # why it takes no more work
        self.step_began = 0.0
        self.busy_since: float | None = None  # the start of the step or call under way
        self._runner = runner
        self._pacer = pacer
        self._flights: deque[Flight] = deque()  # submitted, and not yet delivered
        self._inbox: SimpleQueue[tuple[Callable[[], object], Future[object]]] = SimpleQueue()
        self._door = threading.Lock()  # nothing enters the inbox after its last reading
        self._scratch_is_stale = False  # it may hold something of a sequence that has ended
        self._wiped = 0.0
        self._thread = threading.Thread(target=self._run, name="ringserve-engine", daemon=True)
        self._thread.start()

    def call(self, action: Callable[[], T]) -> "Future[T]":
        """Run `action` on the engine's thread between two steps, in the order of the calls."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # whoever waits cannot take it back
        with self._door:
            if self.stopped is None:
                self._inbox.put((action, future))  # type: ignore[arg-type]
                return future
        future.set_exception(self.stopped)
        return future

    def fail(self, reason: str) -> None:
        """Refuse work at once, and end what is under way as soon as the thread is free."""
        self._refuse_work(EngineError(reason))
        self._inbox.put((lambda: None, Future()))  # wakes the thread

    def stop(self, timeout: float) -> None:
        self.call(lambda: self._refuse_work(EngineError("The engine has shut down.")))
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def release(self, sequence: Sequence) -> None:
        if self.tasks.pop(sequence, None) is not None:
            self.scheduler.remove(sequence)
            self._scratch_is_stale = True

    def zero_now(self) -> None:
        """Zero the freed blocks and the scratch memory without waiting for the next step."""
        if self._runner.failure is not None:  # the ranks and their memory are gone
            return
        if edits := self.scheduler.pool.take_edits():
            self._runner.execute(Step(edits))
        if self._scratch_is_stale:
            self._runner.wipe_scratch()
            wipe_stack()
            self._scratch_is_stale, self._wiped = False, time.monotonic()

    def guard(self, task: Task, action: Callable[[], object]) -> None:
        """Let one task's exception end that task alone."""
        try:
            action()
        except Exception as error:
            task.fail(safe_error(error))

    def _run(self) -> None:
        try:
            timeout: float | None = None
            while True:
                self._read_inbox(timeout)
                if self.stopped is not None:
                    break
                if self._step():
                    timeout = 0
                    if self._scratch_is_stale and time.monotonic() > self._wiped + WIPE_INTERVAL:
                        self.zero_now()
                else:
                    self.zero_now()
                    prefixes = self.scheduler.pool.prefixes
                    timeout = prefixes.seconds_to_expiry() if prefixes else None
        except Exception as error:
            self._refuse_work(EngineError(f"The engine has failed: {safe_error(error)}"))
        self._end_all()

    def _read_inbox(self, timeout: float | None) -> None:
        """Wait up to `timeout` for a call, then run those that are there, but no later ones."""
        if timeout == 0 and self._inbox.empty():
            return
        self.busy_since = None
        try:
            calls = [self._inbox.get(timeout=timeout and min(timeout, threading.TIMEOUT_MAX))]
        except Empty:
            return
        self.busy_since = time.monotonic()
        calls += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for action, future in calls:
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(safe_error(error))

    def _step(self) -> bool:
        """Submit a step if the runner has room for one; otherwise finish the oldest."""
        flights = self._flights
        self.busy_since = time.monotonic()
        carried: dict[Sequence, int] | None = {}
        if len(flights) >= self._runner.depth:
            runs_ahead = self._runner.overlaps and len(flights) == 1
            carried = flights[0].carried() if runs_ahead else None
        if carried is not None and (slices := self.scheduler.schedule(carried)):
            flights.append(Flight(slices, self.tasks, self.scheduler))
            self._runner.submit(flights[-1].step)
            if self._runner.overlaps or len(flights) < self._runner.depth:
                return True
        if not flights:
            return False
        flight = flights.popleft()
        result = self._runner.collect()
        self.step_began = flight.began
        if self._pacer is not None:
            now = time.monotonic()
            self._pacer.observe(flight.slices, now - flight.began)
            if flights and self._runner.overlaps:  # the next step has only waited so far
                flights[0].began = now
        flight.deliver(result)
        return True

    def _refuse_work(self, reason: EngineError) -> None:
        with self._door:
            self.stopped = self.stopped or reason

    def _end_all(self) -> None:
        assert self.stopped is not None
        self._read_inbox(0)
        for sequence, task in list(self.tasks.items()):
            if sequence in self.tasks:
                task.fail(self.stopped)
            self.release(sequence)
        while self._flights and self._runner.overlaps:  # a step holds its tokens until collected
            self._flights.popleft()
            with contextlib.suppress(Exception):
                self._runner.collect()
        self._flights.clear()
        pool = self.scheduler.pool
        if pool.prefixes is not None:
            pool.free(pool.prefixes.erase(None))
        with contextlib.closing(self._runner):
            self.zero_now()
