"""One completion request, from its body to the last byte of its reply."""

import asyncio
import codecs
import json
from collections.abc import Callable
from json.encoder import encode_basestring_ascii
from typing import Any, Generic

from fastapi import Request, Response
from msgspec.json import encode as _fast_json
from starlette.types import Receive, Scope, Send

from ringserve.errors import EngineError, RingserveError
from ringserve.server.http.body import Schema, parse_body, read_body
from ringserve.server.http.budget import Share
from ringserve.server.openai.job import Job
from ringserve.server.openai.params import Caller
from ringserve.server.service import Service, shutting_down

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_BYTES_PER_ENTRY = 64  # roughly, in a reply's JSON
# ASCII only: some clients split events at U+2028 and other line breaks beyond ASCII.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def _escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return encode_basestring_ascii(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error("json_escape", _escape)


def json_bytes(value: Any) -> bytes:
    """Encode in small pieces, between which the event loop's thread can take the GIL."""
    encoded = bytearray()
    for piece in _ENCODER.iterencode(value):
        encoded += piece.encode()
    return bytes(encoded)


def encode_event(event: dict[str, Any]) -> bytes:
    return _as_ascii(_fast_json(event))


def _as_ascii(encoded: bytes) -> bytes:
    return encoded if encoded.isascii() else encoded.decode().encode("ascii", "json_escape")


class CompletionResponse(Response, Generic[Schema]):
    """A response that does all of its request's work, so that one `finally` frees the blocks."""

    def __init__(
        self,
        service: Service,
        schema: type[Schema],
        start: Callable[[Service, Schema, Caller], Job],
    ) -> None:
        super().__init__()
        self._service = service
        self._schema = schema
        self._start = start
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.under_way() as share:
            job = await self._begin(Request(scope, receive), share)
            reply = asyncio.create_task(
                self._stream(job, send) if job.streamed else self._whole(job, scope, receive, send)
            )
            left = asyncio.create_task(_until_disconnect(receive))
            stopping = asyncio.create_task(self._service.stopping.wait())
            try:
                await asyncio.wait([reply, left, stopping], return_when=asyncio.FIRST_COMPLETED)
                if reply.done():
                    reply.result()
                elif not left.done():
                    raise shutting_down()
            except Exception as error:
                if self._streaming:  # the status of 200 no longer tells the audit log
                    scope["state"]["outcome"] = "failed"
                await self._fail(error, job, reply, send)
            finally:
                scope["state"]["usage"] = job.usage()
                if job.is_stored:
                    scope["state"]["kept_as"] = "response_stored"
                job.cancel()
                for task in (reply, left, stopping):
                    task.cancel()

    async def _begin(self, request: Request, share: Share) -> Job:
        # A full server spends nothing on the body.
        self._service.engine.choices.check(request.state.owner)
        body = await read_body(request, share)
        if self._service.engine.config.enable_prefix_caching:  # even a refused prompt may be kept
            request.state.kept_as = "prefix_cached"
        caller = Caller(request.state.owner, request.state.request_id)
        return await self._service.off_loop(
            len(body), lambda: self._start(self._service, parse_body(body, self._schema), caller)
        )

    async def _whole(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        reply = await job.whole()
        content = await self._service.off_loop(
            job.entries * _BYTES_PER_ENTRY, lambda: json_bytes(reply)
        )
        await Response(content, media_type="application/json")(scope, receive, send)

    async def _stream(self, job: Job, send: Send) -> None:
        self._streaming = True
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        async for chunks in job.chunks():
            await _send_events(send, chunks, job.names_events)
        await _end_events(send)

    async def _fail(
        self, error: Exception, job: Job, reply: asyncio.Task[None], send: Send
    ) -> None:
        """Once the status is sent, only an event can tell a client that its reply is cut short."""
        job.cancel()
        reply.cancel()
        if not self._streaming:
            raise error
        known = error if isinstance(error, RingserveError) else EngineError("The server failed.")
        await _send_events(send, job.failure(known), job.names_events)
        await _end_events(send)
        if known is not error:
            raise error


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _send_events(send: Send, events: list[dict[str, Any]], named: bool) -> None:
    if named:
        lines = (b"event: %b\ndata: %b\n\n" % (e["type"].encode(), _fast_json(e)) for e in events)
        body = _as_ascii(b"".join(lines))
    else:
        body = _as_ascii(b"data: %b\n\n" % b"\n\ndata: ".join(map(_fast_json, events)))
    await send({"type": "http.response.body", "body": body, "more_body": True})


async def _end_events(send: Send) -> None:
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
