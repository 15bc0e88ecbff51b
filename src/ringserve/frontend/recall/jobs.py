"""Runs one stream's jobs in order, on threads that all streams share."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor

Job = Iterator[None]  # it yields after every few milliseconds of work, and raises nothing


class JobQueue:
    """After each part of a job, the stream goes behind the others that wait for a thread."""

    def __init__(self, threads: Executor) -> None:
        self._threads = threads
        self._lock = threading.Lock()
        self._jobs: deque[Job] = deque()  # the first is under way

    def add(self, job: Job) -> None:
        with self._lock:
            self._jobs.append(job)
            if len(self._jobs) > 1:
                return
        self._schedule()

    def _schedule(self) -> None:
        try:
            self._threads.submit(self._run)
        except RuntimeError:  # Python is exiting, and an engine closes its streams
            self._run()

    def _run(self) -> None:
        if next(self._jobs[0], self) is self:
            with self._lock:
                self._jobs.popleft()
                if not self._jobs:
                    return
        self._schedule()
