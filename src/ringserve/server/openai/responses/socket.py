"""Responses over one WebSocket. All that they leave belongs to it, and is erased when it closes."""

import asyncio
import contextlib
import logging
import re
import secrets
from collections import Counter, deque
from typing import Any

from fastapi import WebSocket

from ringserve.errors import EngineError, OverloadedError, RequestError, RingserveError
from ringserve.protocol.wire import Disconnected
from ringserve.scheduling.prefixes import Scope
from ringserve.server.http import limits
from ringserve.server.http.access import Access
from ringserve.server.http.body import check_fields, parse_json
from ringserve.server.http.budget import Share
from ringserve.server.http.errors import error_body
from ringserve.server.openai.params import Caller
from ringserve.server.openai.response import encode_event
from ringserve.server.openai.responses.events import Event
from ringserve.server.openai.responses.job import ResponseJob
from ringserve.server.openai.schemas import ResponseBody
from ringserve.server.service import Service
from ringserve.server.streams.routes import SocketLink

Lane = str | None  # a `stream_id`, or None for the default lane

_LANE_NAME = re.compile(r"[\w.-]{1,256}", re.ASCII)

logger = logging.getLogger(__name__)


class ResponsesSocket:
    """Each lane runs its requests in order, beside the other lanes."""

    def __init__(self, service: Service, access: Access, socket: WebSocket, share: Share) -> None:
        self._service = service
        self._access = access
        self._link = SocketLink(socket)
        self._share = share  # of the server's budget, for the requests that have not ended
        state = self._state = socket.state
        self._caller = Caller(state.owner, state.request_id, secrets.token_hex(16))
        self._scope = Scope(state.owner, connection=self._caller.connection)
        self._queues: dict[Lane, deque[tuple[dict[str, Any], int]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._running = asyncio.Semaphore(limits.MAX_RUNNING_LANES)
        self._latest: dict[Lane, str] = {}  # the id of each lane's latest response
        state.usage = Counter()

    async def serve(self) -> None:
        try:
            with contextlib.suppress(Disconnected):
                while True:
                    await self._accept(await self._link.receive())
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._service.engine.erase_prefixes(self._scope.owner, None, self._scope.connection)
            self._queues.clear()
            self._service.wiper.wipe_soon(self)

    async def _accept(self, frame: str | bytes) -> None:
        lane = None
        try:
            if not isinstance(frame, str):
                raise RequestError("Send each event as JSON, in a text frame.")
            event = await self._service.off_loop(len(frame), lambda: parse_json(frame.encode()))
            lane = _lane_of(event)
            if event.get("type") != "response.create":
                message = "The only client event that is supported is response.create."
                raise RequestError(message, param="type", code="unsupported")
            if sum(map(len, self._queues.values())) >= limits.MAX_SOCKET_REQUESTS:
                raise OverloadedError(
                    f"This socket has its limit of {limits.MAX_SOCKET_REQUESTS} unfinished "
                    "responses. Wait for one to end.",
                    reason="queue_full",
                )
            self._share.resize(self._share.size + len(frame))
        except RequestError as error:
            await self._refuse(lane, error)
            return
        if lane not in self._queues:
            self._queues[lane] = deque()
            self._tasks.add(task := asyncio.create_task(self._run_lane(lane)))
            task.add_done_callback(self._tasks.discard)
        self._queues[lane].append((event, len(frame)))

    async def _run_lane(self, lane: Lane) -> None:
        queue = self._queues[lane]
        with contextlib.suppress(Disconnected):
            while queue:
                async with self._running:
                    await self._respond(lane, *queue[0])
                self._share.resize(self._share.size - queue.popleft()[1])
            del self._queues[lane]

    async def _respond(self, lane: Lane, event: dict[str, Any], size: int) -> None:
        job = None
        try:
            with self._service.under_way(), self._access.request_of(self._scope.owner):
                job = await self._start(event, size)
                async for events in job.chunks():
                    await self._send(events, lane)
            self._latest[lane] = job.id
            if len(self._latest) > limits.MAX_SOCKET_REQUESTS:
                del self._latest[next(iter(self._latest))]
        except Disconnected:
            raise
        except RingserveError as error:
            await self._fail(lane, event, job, error)
        except Exception:
            logger.exception("Fault %s", self._state.audit_id)
            await self._fail(lane, event, job, EngineError("The server failed."))
        finally:
            if job is not None:
                job.cancel()
                usage = job.usage()
                for name in ("prompt_tokens", "completion_tokens"):
                    self._state.usage[name] += usage[name]

    async def _start(self, event: dict[str, Any], size: int) -> ResponseJob:
        def start() -> ResponseJob:
            return ResponseJob(self._service, check_fields(event, ResponseBody), self._caller)

        self._service.engine.choices.check(self._scope.owner)
        starting = asyncio.create_task(self._service.off_loop(size, start))
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            # The thread cannot be stopped, and its request must not come after the erasure.
            with contextlib.suppress(Exception):
                (await starting).cancel()
            raise

    async def _fail(
        self, lane: Lane, event: dict[str, Any], job: ResponseJob | None, error: RingserveError
    ) -> None:
        """The specification has a failed turn take its lane's previous response with it.

        A request that is only to be retried later takes nothing.
        """
        parent = self._latest.get(lane)
        if parent and parent == event.get("previous_response_id") and not error.reason:
            self._service.responses.remove(self._scope, parent)
        await (self._refuse(lane, error) if job is None else self._send(job.failure(error), lane))

    async def _refuse(self, lane: Lane, error: RingserveError) -> None:
        if error.reason is not None:
            self._service.metrics.count_refusal(error.reason)
        await self._send([{"type": "error", "status": error.status, **error_body(error)}], lane)

    async def _send(self, events: list[Event], lane: Lane) -> None:
        for event in events:
            routed = event if lane is None else event | {"stream_id": lane}
            await self._link.send(encode_event(routed).decode())


def _lane_of(event: Any) -> Lane:
    if not isinstance(event, dict):
        raise RequestError("An event must be a JSON object.")
    lane = event.get("stream_id")
    if lane is not None and not (isinstance(lane, str) and _LANE_NAME.fullmatch(lane)):
        message = "stream_id must be 1 to 256 letters, digits or characters of _-."
        raise RequestError(message, param="stream_id", code="invalid_stream_id")
    return lane
