"""From the text of a frame to a checked frame. No error repeats what the client sent."""

import asyncio
import contextlib
import difflib
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ringserve.errors import RequestError, RingserveError
from ringserve.protocol import wire
from ringserve.protocol.frames import FRAMES, BadFrame, ClientFrame, Id
from ringserve.protocol.json_checks import expectations, json_fault, read_json
from ringserve.protocol.limits import MAX_FRAME_BYTES
from ringserve.protocol.sampling import PARAM_NAMES
from ringserve.protocol.wire import CommandId

INLINE_BYTES = 2048  # larger frames are parsed and tokenised off the event loop

_Error = TypeVar("_Error", bound=RingserveError)
_ID: TypeAdapter[CommandId] = TypeAdapter(Id)
_KNOWN_NAMES = PARAM_NAMES.union(*(model.model_fields for model in FRAMES.values()))


def error_reply(error: RingserveError, command_id: CommandId = None) -> wire.Frame:
    reply = {"type": "error", "code": error.code or "engine_error", "message": str(error)}
    optional = {"id": command_id, "param": error.param, "retry_after": error.retry_after}
    return reply | {name: value for name, value in optional.items() if value is not None}


def detached(error: _Error) -> _Error:
    """An error that can be queued without keeping alive the text in its traceback."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)


async def read_frame(link: wire.Link) -> tuple[ClientFrame, int]:
    data = await link.receive()
    return parse(data) if len(data) <= INLINE_BYTES else await asyncio.to_thread(parse, data)


def parse(data: str | bytes) -> tuple[ClientFrame, int]:
    """The frame, and what it counts toward MAX_QUEUED_BYTES."""
    fields: dict[str, Any] = {}
    size = 0
    try:
        fields, size = _decode(data)
        frame = _validate(fields)
    except RequestError as error:
        frame = BadFrame(error=detached(error))
        if isinstance(kind := fields.get("type"), str) and kind in FRAMES:
            frame.type = kind
        if isinstance(key := fields.get("api_key"), str):
            frame.api_key = key
        with contextlib.suppress(ValidationError):
            frame.id = _ID.validate_python(fields.get("id"), strict=True)
    return frame, wire.queue_cost(fields, size)


def _decode(data: str | bytes) -> tuple[dict[str, Any], int]:
    if isinstance(data, bytes):
        raise RequestError("Send JSON in text frames, not binary ones.", code="invalid_frame")
    if (size := wire.utf8_size(data)) > MAX_FRAME_BYTES:
        raise RequestError(
            f"The frame has {size} bytes and the limit is {MAX_FRAME_BYTES}; send it in parts.",
            code="frame_too_large",
        )
    fields = read_json(data, "frame", code="invalid_frame")
    if not isinstance(fields, dict):
        raise RequestError("A frame must be a JSON object with a type.", code="invalid_frame")
    return fields, size


def _validate(fields: dict[str, Any]) -> ClientFrame:
    if not isinstance(kind := fields.get("type"), str) or kind not in FRAMES:
        raise RequestError(f"type must be one of {', '.join(FRAMES)}.", param="type")
    model = FRAMES[kind]
    for name in fields:
        if name not in model.model_fields:
            raise _unknown_field(kind, name)
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        if fault := json_fault([value], depth=1):
            raise RequestError(f"{name} {fault}", param=name)
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False, include_context=False)
    name = str(problems[0]["loc"][0])  # deeper parts of a location can be the client's own keys
    expected = expectations(problem for problem in problems if problem["loc"][0] == name)
    raise RequestError(f"{name}: {expected}.", param=name)


def _unknown_field(kind: str, name: str) -> RequestError:
    fields = [field for field in FRAMES[kind].model_fields if field != "type"]
    remedy = f"Its fields are {', '.join(fields)}."
    if name in _KNOWN_NAMES:  # any other name might be the user's text
        return RequestError(f"{kind} has no field {name}. {remedy}", param=name)
    if similar := difflib.get_close_matches(name[:64], fields, n=1):
        remedy = f"Did you mean {similar[0]}?"
    return RequestError(f"{kind} has an unknown field. {remedy}")
