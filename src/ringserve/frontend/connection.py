"""Sends commands to the core, and routes each output to whoever waits for its id."""

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ringserve.core import messages
from ringserve.core.client import CoreProcess, CoreThread
from ringserve.core.messages import Command, Failed, Output, Sampled, Started, StepOutputs, Stopped
from ringserve.errors import safe_error

Handler = Callable[[Output, float], None]  # an output, and the time at which the core sent it


class CoreConnection:
    """Any thread may call. Each handler gets exactly one final output, even if the core dies."""

    def __init__(self, core: CoreProcess | CoreThread) -> None:
        self.stats = messages.EngineStats()
        self.failure: str | None = None  # why the core has stopped for good
        self.silent_since: float | None = None  # None while the core is idle
        self._core = core
        self._lock = threading.Lock()
        self._handlers: dict[int, tuple[Handler, int | None]] = {}
        # A stream that moves keeps its ids, so those of two engines must not meet.
        self._next_id = (1 << 51) + secrets.randbits(51)  # within MAX_COUNT
        self._num_sent = 0
        self.ready = core.start(self._receive)

    def new_ids(self, count: int = 1) -> range:
        with self._lock:
            self._next_id += count
            return range(self._next_id - count, self._next_id)

    def awaits(self, id: int) -> bool:
        return id in self._handlers

    def send(self, command: Command, handlers: dict[int, Handler] | None = None) -> None:
        stream = getattr(command, "stream", None)
        with self._lock:
            if self.failure is None:
                self._handlers |= {id: (each, stream) for id, each in (handlers or {}).items()}
                self._num_sent += 1
                self.silent_since = self.silent_since or time.monotonic()
                self._core.send(command)
                return
        for id, handler in (handlers or {}).items():
            handler(Failed(id, self.failure), 0)

    def call(self, command: Command, handlers: dict[int, Handler] | None = None) -> "Future[Any]":
        """The future ends with the command's own final output, and has its `data`."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # whoever waits cannot take the command back

        def answer(output: Output, _now: float) -> None:
            if isinstance(output, Failed):
                future.set_exception(output.error())
            else:
                future.set_result(getattr(output, "data", None))

        self.send(command, {command.id: answer} | (handlers or {}))  # type: ignore[union-attr]
        return future

    def close(self, timeout: float) -> None:
        self._core.close(timeout)
        self._receive(Stopped("The engine has shut down."))

    def _receive(self, message: StepOutputs | Stopped) -> None:
        with self._lock:
            if self.failure is not None:
                return
            handlers = self._handlers
            if isinstance(message, Stopped):
                self.failure = message.reason
                failures: list[Output] = [Failed(id, message.reason) for id in handlers]
                message = StepOutputs(failures, self.stats, 0, None)
            self.stats = message.stats
            self.silent_since = None if message.idle_after == self._num_sent else time.monotonic()
        for output in message.outputs:
            if isinstance(output, Sampled):
                is_final = output.finish_reason is not None
            else:
                is_final = not isinstance(output, Started)
            handler, stream = handlers.pop(output.id) if is_final else handlers[output.id]
            try:
                handler(output, message.time)
            except Exception as error:  # it ends this work alone
                handler(Failed.of(output.id, safe_error(error)), message.time)
                if not is_final:
                    handlers[output.id] = (lambda *_: None, None)
                    self.send(messages.Abort([output.id], stream))
