"""One stream's index, behind a queue. Calls return at once, and take effect in their order."""

from array import array
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import TypeVar

from msgspec.structs import replace

from ringserve.errors import EngineError, RingserveError, safe_error
from ringserve.frontend.recall.index import Passage, PassageIndex
from ringserve.frontend.recall.jobs import Job, JobQueue
from ringserve.frontend.recall.search import search
from ringserve.frontend.recall.selection import Selection, View, select
from ringserve.frontend.recall.service import RecallService
from ringserve.frontend.recall.state import IndexState
from ringserve.protocol.parsing import detached

MAX_WAITING_TOKENS = 1 << 15
_BATCH_TOKENS = 2048  # about 2 ms of work, after which another stream has its turn
_BATCH_PASSAGES = 128

State = TypeVar("State")


class RecallStore:
    """Its caller makes one call at a time. `progressed` is called on a thread after each job."""

    def __init__(
        self, service: RecallService, num_tokens: int, progressed: Callable[[], None]
    ) -> None:
        self._splitter = service.splitter
        self._encode = partial(service.tokenizer.encode, continues=True)
        service.reserve(num_tokens)
        self._release = partial(service.release, num_tokens)
        self._index = PassageIndex(num_tokens)
        self._jobs = JobQueue(service.threads)
        self._progressed = progressed
        self._tokens_queued = self._tokens_indexed = 0  # each is written by one side alone
        self._failure: RingserveError | None = None
        self._closed: Future[None] | None = None

    @property
    def is_behind(self) -> bool:
        return self._tokens_queued - self._tokens_indexed > MAX_WAITING_TOKENS

    @property
    def is_closed(self) -> bool:
        return self._closed is not None

    def add(self, token_ids: "array[int]", source: Passage) -> None:
        """Index the tokens, in passages that take their other fields from `source`."""
        self._tokens_queued += len(token_ids)
        self._jobs.add(self._add(token_ids, source))

    def recall(
        self, question: "array[int]", before: int | None, view: View, budget: int
    ) -> "Future[Selection | RingserveError]":
        result: Future[Selection | RingserveError] = Future()
        self._jobs.add(self._recall(result, question, before, view, budget))
        return result

    def export(self, wrap: Callable[[IndexState], State]) -> "Future[State]":
        """The index as it stands after the calls so far, passed through `wrap`."""
        result: Future[State] = Future()
        result.set_running_or_notify_cancel()
        self._jobs.add(self._export(result, wrap))
        return result

    def restore(self, state: IndexState) -> None:
        """Fill a new store. Appends are not held back meanwhile; only searches wait."""
        self._jobs.add(self._restore(state))

    def close(self) -> "Future[None]":
        """Drop the jobs that wait. The future is done once the index is freed."""
        if self._closed is None:
            self._closed = Future()
            self._jobs.add(self._close(self._closed))
        return self._closed

    def _add(self, token_ids: "array[int]", source: Passage) -> Job:
        done = 0
        while done < len(token_ids) and not (self.is_closed or self._failure):
            if done:
                yield
            batch = token_ids[done : done + _BATCH_TOKENS]
            passages = []
            for span in self._splitter.split(batch, done + len(batch) == len(token_ids)):
                if text := self._splitter.text(span).strip():
                    at = None if source.position is None else source.position + done
                    passages.append(replace(source, text=text, num_tokens=len(span), position=at))
                done += len(span)
            self._index_passages(passages)
        self._tokens_indexed += len(token_ids)
        self._progressed()

    def _index_passages(self, passages: list[Passage]) -> None:
        try:
            self._index.add(passages)
        except Exception as error:  # a search must not pass over the gap in silence
            self._failure = detached(safe_error(error))

    def _export(self, result: "Future[State]", wrap: Callable[[IndexState], State]) -> Job:
        passages: list[Passage] = []
        remaining = iter(self._index)
        while batch := list(islice(remaining, 16 * _BATCH_PASSAGES)):
            passages += batch
            yield
        if self.is_closed:
            result.set_exception(EngineError("The stream ended while its recall was exported."))
        else:
            has_failed = self._failure is not None
            result.set_result(wrap(IndexState(passages, self._index.num_expired, has_failed)))

    def _restore(self, state: IndexState) -> Job:
        self._index.num_expired = state.num_expired
        if state.has_failed:
            self._failure = EngineError("The stream's recall lost text on an earlier replica.")
        remaining = iter(state.passages)
        while not self.is_closed and (batch := list(islice(remaining, _BATCH_PASSAGES))):
            self._index_passages(batch)
            yield

    def _recall(
        self,
        result: "Future[Selection | RingserveError]",
        question: "array[int]",
        before: int | None,
        view: View,
        budget: int,
    ) -> Job:
        try:
            hits = search(self._index, self._splitter.text(question), before)
            yield
            result.set_result(self._failure or select(hits, view, budget, self._encode))
        except Exception as error:
            result.set_result(detached(safe_error(error)))
        self._progressed()

    def _close(self, closed: "Future[None]") -> Job:
        self._index.close()
        self._release()
        yield  # the thread wipes its stack in between
        closed.set_result(None)
        self._progressed()
        self._progressed = lambda: None  # a cycle would keep the stream, and its pins' names
