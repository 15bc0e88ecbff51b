"""One step on its way: its logits requests, and the results handed back to its tasks."""

import logging
import time
import traceback
from array import array
from collections import abc
from dataclasses import dataclass
from typing import Protocol

from ringserve.errors import EngineError, RingserveError
from ringserve.scheduling.scheduler import Scheduler
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.slices import Slice
from ringserve.step import LogitsRequest, SamplingMetadata, ScoredToken, Step, StepResult

logger = logging.getLogger("ringserve")


class Sampler(Protocol):
    """Says how the tokens of one choice, generate or ask are drawn."""

    @property
    def can_be_carried(self) -> bool:
        """Whether the draw after the next is wanted, and does not depend on the next token."""

    def logits_requests(
        self, row: int, draft: abc.Sequence[int], carried: bool
    ) -> list[LogitsRequest]:
        """One for the next token, and one after each token of the draft that could be drawn."""

    def draft(self) -> "array[int]":
        """A guess at the next tokens."""


class Task(Protocol):
    """The owner of a sequence: one choice of a request, a stream, or an ask."""

    score_alternatives: int  # how many likeliest tokens go with each score of a known token

    @property
    def sampler(self) -> Sampler | None: ...

    def update(self, piece: Slice, scores: list[ScoredToken], token: ScoredToken | None) -> None:
        """Take the results of a step; once more for each token that a draft gained."""

    def fail(self, error: RingserveError) -> None:
        """End with an error, and release the sequence."""


@dataclass(slots=True)
class _Share:
    """A slice's logits requests: scores from `first`, and draws from `drawn` up to `last`."""

    piece: Slice
    task: Task
    first: int
    drawn: int
    last: int = 0
    failure: RingserveError | None = None


class Flight:
    def __init__(
        self, slices: list[Slice], tasks: abc.Mapping[Sequence, Task], scheduler: Scheduler
    ) -> None:
        self.began = time.monotonic()
        self.slices = slices
        self.step = Step(scheduler.pool.take_edits())
        self._tasks = tasks
        self._scheduler = scheduler
        self._shares: list[_Share] = []
        row = 0
        for piece in slices:
            self._add(piece, tasks[piece.sequence], row)
            row += piece.end - piece.start + len(piece.draft)

    def carried(self) -> dict[Sequence, int] | None:
        """The request that samples each sequence's token, if the next step need wait for none."""
        places = {}
        for share in self._shares:
            piece, sampler = share.piece, share.task.sampler
            if piece.is_void:
                continue
            if not piece.samples or share.failure or sampler is None or not sampler.can_be_carried:
                return None
            if piece.draft:  # which of its draws is the last is not known yet
                return None
            places[piece.sequence] = share.drawn
        return places

    def deliver(self, result: StepResult) -> None:
        shares = [share for share in self._shares if not share.piece.is_void]
        self._scheduler.commit(self.slices, result.attention)
        for share in shares:
            if share.piece.sequence not in self._tasks:  # it ended with another of this step
                continue
            try:
                self._update(share, result.tokens)
            except Exception as error:
                share.task.fail(safe_error(error))

    def _add(self, piece: Slice, task: Task, row: int) -> None:
        logits_requests, scored = self.step.logits_requests, piece.scored
        share = _Share(piece, task, len(logits_requests), len(logits_requests) + len(scored))
        if scored:
            targets = piece.sequence.tokens(scored.start + 1, scored.stop + 1)
            for place, target in enumerate(targets, row + scored.start - piece.start):
                logits_requests.append(LogitsRequest(place, None, target, task.score_alternatives))
        if piece.samples:
            row += piece.end - piece.start - 1
            try:
                assert task.sampler is not None
                logits_requests += task.sampler.logits_requests(row, piece.draft, piece.carried)
            except Exception as error:  # it is in the step already, so it ends after the step
                share.failure = safe_error(error)
                logits_requests.append(LogitsRequest(row, SamplingMetadata()))
        share.last = len(logits_requests)
        self.step.chunks += piece.chunks
        self._shares.append(share)

    def _update(self, share: _Share, tokens: list[ScoredToken]) -> None:
        """A token counts only if each before it is the one that the draft put in its place."""
        piece, task, sampler = share.piece, share.task, share.task.sampler
        if share.failure is not None:
            raise share.failure
        scores = [_checked(score) for score in tokens[share.first : share.drawn]]
        if not piece.samples:
            task.update(piece, scores, None)
            return
        assert sampler is not None
        for index, token in enumerate(tokens[share.drawn : share.last]):
            if index:
                if tokens[share.drawn + index - 1].token_id != piece.draft[index - 1]:
                    break
                self._scheduler.keep_drafted_token(piece.sequence)
            task.update(piece, [] if index else scores, _checked(token))
            if piece.is_void:
                return
        piece.sequence.draft = sampler.draft()


def _checked(token: ScoredToken) -> ScoredToken:
    if token.token_id < 0:
        raise EngineError(
            "No token could be chosen: the model's output was not finite, or the sampling "
            "parameters rule out every token. Change them and try again."
        )
    return token


def safe_error(error: Exception) -> RingserveError:
    """Log where an unexpected exception arose, but not its message, which may hold users' text."""
    if isinstance(error, RingserveError):
        return error
    name = type(error).__name__
    logger.error("%s in the engine:\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
    return EngineError(f"An internal error ({name}) ended this work; the server's log has more.")
