"""From the text of a frame to a checked frame. No error repeats what the client sent."""

import asyncio
import contextlib
import dataclasses
import difflib
import json
import math
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ringserve.errors import OverloadedError, RequestError, RingserveError
from ringserve.protocol import wire
from ringserve.protocol.frames import FRAMES, ClientFrame, Id
from ringserve.protocol.limits import MAX_FRAME_BYTES, MAX_JSON_DEPTH
from ringserve.protocol.wire import CommandId
from ringserve.request import SamplingParams

INLINE_BYTES = 2048  # larger frames are parsed and tokenised off the event loop

_Error = TypeVar("_Error", bound=RingserveError)
_ID: TypeAdapter[CommandId] = TypeAdapter(Id)
_KNOWN_NAMES = frozenset(
    [field.name for field in dataclasses.fields(SamplingParams)]
    + [name for model in FRAMES.values() for name in model.model_fields]
)


@dataclasses.dataclass(slots=True)
class Received:
    """A frame or the reason why it is none, and what could be read of it either way."""

    content: ClientFrame | RequestError
    type: str | None = None
    id: CommandId = None
    api_key: str | None = None
    cost: int = 0  # toward MAX_QUEUED_BYTES


def error_reply(error: RingserveError, command_id: CommandId = None) -> wire.Frame:
    reply: wire.Frame = {"type": "error", "code": "engine_error", "message": str(error)}
    if command_id is not None:
        reply["id"] = command_id
    if isinstance(error, RequestError):
        reply |= {"code": error.code} | ({"param": error.param} if error.param else {})
    if isinstance(error, OverloadedError):
        reply["retry_after"] = error.retry_after
    return reply


def detached(error: _Error) -> _Error:
    """An error that can be queued without keeping alive the text in its traceback."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)


async def read_frame(link: wire.Link) -> Received:
    data = await link.receive()
    return parse(data) if len(data) <= INLINE_BYTES else await asyncio.to_thread(parse, data)


def parse(data: str | bytes) -> Received:
    try:
        fields, size = _decode(data)
    except RequestError as error:
        return Received(detached(error))
    kind, key = fields.get("type"), fields.get("api_key")
    kind = kind if isinstance(kind, str) and kind in FRAMES else None
    command_id = None
    with contextlib.suppress(ValidationError):
        if "id" in fields:
            command_id = _ID.validate_python(fields["id"], strict=True)
    content: ClientFrame | RequestError
    try:
        content = _validate(kind, fields)
    except RequestError as error:
        content = detached(error)
    key = key if isinstance(key, str) else None
    return Received(content, kind, command_id, key, wire.queue_cost(fields, size))


def _decode(data: str | bytes) -> tuple[dict[str, Any], int]:
    if isinstance(data, bytes):
        raise RequestError("Send JSON in text frames, not binary ones.", code="invalid_frame")
    if (size := wire.utf8_size(data)) > MAX_FRAME_BYTES:
        raise RequestError(
            f"The frame has {size} bytes and the limit is {MAX_FRAME_BYTES}; send it in parts.",
            code="frame_too_large",
        )
    try:
        fields = json.loads(data)
    except json.JSONDecodeError as error:
        message = f"The frame is not JSON; look at character {error.pos}."
        raise RequestError(message, code="invalid_frame") from None
    except (ValueError, RecursionError):
        message = "The frame nests too deeply, or has a number with thousands of digits."
        raise RequestError(message, code="invalid_frame") from None
    if not isinstance(fields, dict):
        raise RequestError("A frame must be a JSON object with a type.", code="invalid_frame")
    return fields, size


def _validate(kind: str | None, fields: dict[str, Any]) -> ClientFrame:
    if kind is None:
        raise RequestError(f"type must be one of {', '.join(FRAMES)}.", param="type")
    model = FRAMES[kind]
    for name in fields:
        if name not in model.model_fields:
            raise _unknown_field(kind, name)
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        _check_json(name, value, depth=1)
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False, include_context=False)
    # Deeper parts of a location can be the client's own keys. A union fails once for each form.
    name = str(problems[0]["loc"][0])
    messages = dict.fromkeys(
        "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        for problem in problems
        if problem["loc"][0] == name
    )
    raise RequestError(f"{name}: {', or '.join(messages)}.", param=name)


def _unknown_field(kind: str, name: str) -> RequestError:
    fields = [field for field in FRAMES[kind].model_fields if field != "type"]
    remedy = f"Its fields are {', '.join(fields)}."
    if name in _KNOWN_NAMES:  # any other name might be the user's text
        return RequestError(f"{kind} has no field {name}. {remedy}", param=name)
    if similar := difflib.get_close_matches(name[:64], fields, n=1):
        remedy = f"Did you mean {similar[0]}?"
    return RequestError(f"{kind} has an unknown field. {remedy}")


def _check_json(name: str, value: object, depth: int) -> None:
    """Refuse what Python's JSON reader accepts but tokenizers and other readers do not."""
    if isinstance(value, str):
        try:
            wire.utf8_size(value)
        except UnicodeEncodeError:
            message = f"{name} has a lone surrogate; send whole characters."
            raise RequestError(message, param=name) from None
    elif isinstance(value, float) and not math.isfinite(value):
        raise RequestError(f"{name} has a number that is not finite.", param=name)
    elif isinstance(value, list | dict):
        if depth >= MAX_JSON_DEPTH:
            raise RequestError(f"{name} nests deeper than {MAX_JSON_DEPTH} levels.", param=name)
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            if type(item) is not int:
                _check_json(name, item, depth + 1)
