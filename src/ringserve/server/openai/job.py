"""A request that the engine has accepted, and its reply.

A whole reply is the streamed one's pieces joined, so the two cannot differ.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, ClassVar

from ringserve.errors import RequestError, RingserveError
from ringserve.frontend.outputs import Delta
from ringserve.request import Request
from ringserve.server.http.errors import error_body
from ringserve.server.http.limits import MAX_REPLY_ENTRIES
from ringserve.server.openai.schemas import GenerationBody, StreamOptions
from ringserve.server.service import Service
from ringserve.text.replies import ReplyPlan

Piece = dict[str, Any]  # of one choice, as it stands in a chunk's `choices`

_PIECES_PER_TURN = 32
_TEXT_KEYS = ("text", "content", "reasoning", "reasoning_content")
# vLLM sends these as null, and the `openai` client raises on reading one that is absent.
_REPLY_NULLS = dict.fromkeys(("service_tier", "system_fingerprint", "kv_transfer_params"))
_CHOICE_NULLS = dict.fromkeys(("stop_reason", "token_ids"))


@dataclass(frozen=True)
class Caller:
    owner: str
    request_id: str
    connection: str | None = None  # a socket, which has a cache of its own


class Writer(ABC):
    """Turns the deltas of one prompt into pieces."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: Request, repeats: int) -> None:
        """The reply `repeats` the prompt so many times, as text or as ids."""
        self.request = request
        self.repeated_tokens = repeats * len(request.prompt_token_ids)

    @abstractmethod
    def opening(self) -> Iterator[Piece]:
        """The pieces that come before any delta."""

    @abstractmethod
    def pieces(self, delta: Delta) -> Iterator[Piece]: ...

    def chunk(self, envelope: dict[str, Any], piece: Piece) -> dict[str, Any]:
        """The chunk that carries a piece."""
        chunk = envelope.copy()
        chunk["choices"] = (piece,)
        return chunk

    def whole(self, choices: list[Piece]) -> dict[str, Any]:
        """The fields of a whole reply, from each choice's joined pieces."""
        return {"choices": choices}


class Job(ABC):
    """Built off the event loop, since the engine may compile a grammar. Read on the loop."""

    names_events = False  # whether each streamed event has an `event:` line
    is_stored = False  # whether the reply stays in memory after its request has ended
    entries = 0  # the tokens and log-probabilities that are held for a whole reply

    def __init__(
        self, service: Service, requests: Sequence[Request], plan: ReplyPlan, streamed: bool
    ) -> None:
        self.streamed = streamed
        self._warnings = {"warnings": list(plan.warnings)} if plan.warnings else {}
        self._usage = _Usage(sum(len(request.prompt_token_ids) for request in requests))
        self._queue = service.engine.new_queue()
        try:
            for request in requests:
                service.engine.submit(request, plan, self._queue)
        except BaseException:
            self._queue.cancel()
            raise

    def usage(self) -> dict[str, Any]:
        return self._usage.describe()

    def cancel(self) -> None:
        self._queue.cancel()

    @abstractmethod
    def chunks(self) -> AsyncIterator[list[dict[str, Any]]]:
        """The events of a streamed reply. Those that are ready together can share one write."""

    @abstractmethod
    async def whole(self) -> dict[str, Any]: ...

    @abstractmethod
    def failure(self, error: RingserveError) -> list[dict[str, Any]]:
        """The events that end a streamed reply early."""


class CompletionJob(Job):
    def __init__(
        self,
        service: Service,
        body: GenerationBody,
        caller: Caller,
        writers: Sequence[Writer],
        plan: ReplyPlan,
    ) -> None:
        if body.stream_options and not body.stream:
            raise RequestError("stream_options needs stream to be true.", param="stream_options")
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs needs stream to be false.", param="prompt_logprobs")
        self.entries = sum(writer.repeated_tokens for writer in writers)
        if not body.stream:
            certain = sum(_certain_entries(writer.request) for writer in writers)
            _check_entries(self.entries + certain)
        elif body.return_token_ids and self.entries > MAX_REPLY_ENTRIES:
            raise RequestError(  # they go in one event, which is encoded on the loop
                f"return_token_ids may repeat {MAX_REPLY_ENTRIES} of the prompt's tokens. "
                "Leave it out, and use /tokenize.",
                param="return_token_ids",
                code="reply_too_large",
            )
        self._options = body.stream_options or StreamOptions()
        if service.settings.forces_usage:
            self._options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        self._writers = writers
        self._envelope = {
            "id": f"{writers[0].id_prefix}-{body.request_id or caller.request_id}",
            "object": writers[0].chunk_object if body.stream else writers[0].whole_object,
            "created": int(time.time()),
            "model": service.settings.model_names[0],
        }
        super().__init__(service, [writer.request for writer in writers], plan, body.stream)

    def failure(self, error: RingserveError) -> list[dict[str, Any]]:
        return [error_body(error)]

    async def chunks(self) -> AsyncIterator[list[dict[str, Any]]]:
        options, warnings, writer = self._options, self._warnings, self._writers[0]
        async for pieces in self._pieces():
            chunks = []
            for piece in pieces:
                chunks.append(chunk := writer.chunk(self._envelope, piece))
                if options.include_usage:
                    chunk["usage"] = self.usage() if options.continuous_usage_stats else None
            if chunks:
                chunks[0] |= warnings
                warnings = {}
                yield chunks
        if options.include_usage:
            yield [self._envelope | {"choices": [], "usage": self.usage()}]

    async def whole(self) -> dict[str, Any]:
        choices: dict[int, Piece] = {}
        async for pieces in self._pieces():
            for piece in pieces:
                _join(choices.setdefault(piece["index"], {}), piece)
        fields = self._writers[0].whole([_CHOICE_NULLS | choices[at] for at in sorted(choices)])
        return self._envelope | _REPLY_NULLS | fields | self._warnings | {"usage": self.usage()}

    async def _pieces(self) -> AsyncIterator[Iterator[Piece]]:
        """The pieces that are ready, a few at a time, since a backlog must share the event loop."""
        pieces: Iterator[Piece] = chain.from_iterable(each.opening() for each in self._writers)
        batches, turns = self._queue.batches(), 0
        while True:
            for first in pieces:
                if turns:
                    await asyncio.sleep(0)
                yield chain([first], islice(pieces, _PIECES_PER_TURN - 1))
                turns += 1
            if (deltas := await anext(batches, None)) is None:
                return
            pieces = chain.from_iterable(map(self._write, deltas))
            turns = len(deltas) >= _PIECES_PER_TURN  # a full batch has more behind it

    def _write(self, delta: Delta) -> Iterator[Piece]:
        writer = self._writers[delta.request]
        self._usage.add(delta)
        if not self.streamed:
            self.entries += _entries(writer.request, len(delta.prompt_scores), len(delta.tokens))
            _check_entries(self.entries)
        return writer.pieces(delta)


class _Usage:
    def __init__(self, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self._cached: dict[int, int] = {}
        self._evicted: dict[tuple[int, int], int] = {}

    def add(self, delta: Delta) -> None:
        self._completion_tokens += len(delta.tokens)
        self._reasoning_tokens += delta.reasoning_tokens
        if delta.index == 0:
            self._cached[delta.request] = delta.cached_tokens
        if delta.evicted_tokens:
            self._evicted[delta.request, delta.index] = delta.evicted_tokens

    def describe(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "evicted_tokens": sum(self._evicted.values()),
        }


def _join(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    for key, value in piece.items():
        if value is None:
            whole.setdefault(key, None)
            continue
        if whole.get(key) is None:
            whole[key] = type(value)()
        if isinstance(value, dict):
            _join(whole[key], value)
        elif isinstance(value, list) or key in _TEXT_KEYS:
            whole[key] += value
        else:
            whole[key] = value


def _entries(request: Request, scores: int, tokens: int) -> int:
    """Each choice repeats the prompt's scores."""
    params = request.params
    per_score = params.n * (1 + (params.prompt_logprobs or 0))
    return scores * per_score + tokens * (1 + (params.logprobs or 0))


def _certain_entries(request: Request) -> int:
    """What a reply will hold whatever the model writes, so that it can be refused at once."""
    params = request.params
    endless = params.ignore_eos and not (
        params.stop or params.stop_token_ids or params.structured_outputs
    )
    tokens = params.max_tokens if endless and params.max_tokens else params.min_tokens
    scores = 0 if params.prompt_logprobs is None else len(request.prompt_token_ids)
    return _entries(request, scores, tokens * params.n)


def _check_entries(entries: int) -> None:
    if entries > MAX_REPLY_ENTRIES:
        raise RequestError(
            f"A reply that is not streamed may hold {MAX_REPLY_ENTRIES} tokens and "
            "log-probabilities. Set stream to true, or ask for less.",
            param="stream",
            code="reply_too_large",
        )
