"""A request that the engine has accepted, and its reply.

A whole reply is the streamed one's pieces joined, so the two cannot differ.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import chain, islice
from typing import Any, ClassVar

from ringserve.errors import RequestError, RingserveError
from ringserve.frontend.outputs import Delta
from ringserve.request import Request
from ringserve.server.http.errors import error_body
from ringserve.server.http.limits import MAX_REPLY_ENTRIES
from ringserve.server.openai.params import RequestBuilder
from ringserve.server.openai.schemas import StreamOptions
from ringserve.server.service import Service
from ringserve.text.replies import ReplyPlan

Piece = dict[str, Any]  # of one choice, as it stands in a chunk's `choices`

_PIECES_PER_TURN = 32
_TEXT_KEYS = ("text", "content", "reasoning", "reasoning_content")
# vLLM sends these as null, and the `openai` client raises on reading one that is absent.
_REPLY_NULLS = dict.fromkeys(("service_tier", "system_fingerprint", "kv_transfer_params"))
_CHOICE_NULLS = dict.fromkeys(("stop_reason", "token_ids"))


class Job(ABC):
    """Built off the event loop, since the engine may compile a grammar. Read on the loop."""

    names_events = False  # whether each streamed event has an `event:` line
    is_stored = False  # whether the reply stays in memory after its request has ended
    entries = 0  # the tokens and log-probabilities that are held for a whole reply

    def __init__(
        self, service: Service, requests: Sequence[Request], plan: ReplyPlan, streamed: bool
    ) -> None:
        self.streamed = streamed
        # What is said once: beside a whole reply's choices, or in the first chunk.
        self._notes: dict[str, Any] = {"warnings": list(plan.warnings)} if plan.warnings else {}
        self._prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        self._completion_tokens = self._reasoning_tokens = 0
        self._cached: dict[int, int] = {}  # by request
        self._evicted: dict[tuple[int, int], int] = {}  # by request and choice
        self._queue = service.engine.new_queue()
        try:
            for request in requests:
                service.engine.submit(request, plan, self._queue)
        except BaseException:
            self._queue.cancel()
            raise

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "evicted_tokens": sum(self._evicted.values()),
        }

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

    def _count(self, delta: Delta) -> None:
        self._completion_tokens += len(delta.tokens)
        self._reasoning_tokens += delta.reasoning_tokens
        if delta.index == 0:
            self._cached[delta.request] = delta.cached_tokens
        if delta.evicted_tokens:
            self._evicted[delta.request, delta.index] = delta.evicted_tokens


class ChoicesJob(Job):
    """What chat and completions share: a reply with choices, which are streamed in pieces."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    reply_nulls: ClassVar[dict[str, None]] = {}

    def __init__(
        self, builder: RequestBuilder, requests: Sequence[Request], plan: ReplyPlan, repeats: int
    ) -> None:
        """The reply `repeats` each prompt so many times, as text or as ids."""
        service, body = builder.service, builder.body
        if body.stream_options and not body.stream:
            raise RequestError("stream_options needs stream to be true.", param="stream_options")
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs needs stream to be false.", param="prompt_logprobs")
        self.entries = repeats * sum(len(request.prompt_token_ids) for request in requests)
        if not body.stream:
            _check_entries(self.entries + sum(map(_certain_entries, requests)))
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
        self._requests = requests
        self._envelope: dict[str, Any] = {
            "id": f"{self.id_prefix}-{body.request_id or builder.caller.request_id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.settings.model_names[0],
        }
        super().__init__(service, requests, plan, body.stream)

    @abstractmethod
    def opening(self) -> Iterator[Piece]:
        """The pieces that come before any delta."""

    @abstractmethod
    def pieces(self, delta: Delta) -> Iterator[Piece]: ...

    @abstractmethod
    def whole_choice(self, joined: Piece) -> Piece: ...

    def failure(self, error: RingserveError) -> list[dict[str, Any]]:
        return [error_body(error)]

    async def chunks(self) -> AsyncIterator[list[dict[str, Any]]]:
        options, notes = self._options, self._notes
        async for pieces in self._ready_pieces():
            chunks = []
            for piece in pieces:
                chunks.append(chunk := self._envelope.copy())
                chunk["choices"] = (piece,)
                if options.include_usage:
                    chunk["usage"] = self.usage() if options.continuous_usage_stats else None
            if chunks:
                chunks[0] |= notes
                notes = {}
                yield chunks
        if options.include_usage:
            yield [self._envelope | {"choices": [], "usage": self.usage()}]

    async def whole(self) -> dict[str, Any]:
        choices: dict[int, Piece] = {}
        async for pieces in self._ready_pieces():
            for piece in pieces:
                _join(choices.setdefault(piece["index"], {}), piece)
        listed = [self.whole_choice(_CHOICE_NULLS | choices[at]) for at in sorted(choices)]
        fields = self.reply_nulls | self._notes | {"choices": listed, "usage": self.usage()}
        return self._envelope | _REPLY_NULLS | fields

    async def _ready_pieces(self) -> AsyncIterator[Iterator[Piece]]:
        """The pieces that are ready, a few at a time, since a backlog must share the event loop."""
        pieces, batches, turns = self.opening(), self._queue.batches(), 0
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
        self._count(delta)
        if not self.streamed:
            request = self._requests[delta.request]
            self.entries += _entries(request, len(delta.prompt_scores), len(delta.tokens))
            _check_entries(self.entries)
        return self.pieces(delta)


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
