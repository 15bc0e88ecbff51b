"""From the bytes of a request to its checked fields."""

import asyncio
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from ringserve.errors import RequestError
from ringserve.protocol.json_checks import json_fault, read_json
from ringserve.server.http import limits
from ringserve.server.http.budget import Share
from ringserve.server.http.errors import HttpError, invalid_field
from ringserve.server.openai.schemas import FIELD_NAMES

Schema = TypeVar("Schema", bound=BaseModel)

_SEND_LESS = "Send less, or append it in parts to a stream on /v1/streams."


async def read_body(request: Request, share: Share) -> bytearray:
    # A stated length is checked but not charged, or clients that send nothing could use it all.
    _check_size(stated := int(request.headers.get("content-length", 0)))
    share.check(stated)
    if request.headers.get("content-encoding", "identity") != "identity":
        raise RequestError("Compressed bodies are not supported. Send plain JSON.")
    body, clock = bytearray(), asyncio.get_running_loop().time
    began = clock()
    try:
        async with asyncio.timeout(limits.BODY_TIMEOUT) as timeout:
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk))
                share.resize(len(body) + len(chunk))
                body += chunk
                earned = began + len(body) / limits.MIN_BODY_RATE
                timeout.reschedule(min(clock(), earned) + limits.BODY_TIMEOUT)
    except (TimeoutError, ClientDisconnect):
        message = (
            f"The body stopped arriving for {limits.BODY_TIMEOUT:.0f} seconds, or came at under "
            f"{limits.MIN_BODY_RATE} bytes a second. Send it again."
        )
        raise HttpError(408, message, code="body_timeout") from None
    return body


def parse_body(body: bytearray, schema: type[Schema]) -> Schema:
    return check_fields(parse_json(body), schema)


def parse_json(body: bytes | bytearray) -> Any:
    _check_counts(body)
    value = read_json(body, "body")
    if fault := json_fault([value], depth=0):
        raise RequestError(f"The body {fault}")
    return value


def check_fields(value: Any, schema: type[Schema]) -> Schema:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        problems = error.errors(include_input=False, include_url=False)
        for problem in problems:
            if isinstance(refusal := problem.get("ctx", {}).get("error"), RequestError):
                raise refusal from None
        raise invalid_field(problems, FIELD_NAMES) from None


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        message = f"The body is larger than {limits.MAX_BODY_BYTES} bytes. {_SEND_LESS}"
        raise HttpError(413, message, code="body_too_large")


def _check_counts(body: bytes | bytearray) -> None:
    quotes = body.count(b'"') - body.count(b'\\"')
    for name, count, most in (
        ("opening brackets", body.count(b"[") + body.count(b"{"), limits.MAX_JSON_BRACKETS),
        ("strings", quotes // 2, limits.MAX_JSON_STRINGS),
        ("commas", body.count(b","), limits.MAX_JSON_COMMAS),
    ):
        if count > most:
            raise RequestError(f"The body has more than {most} {name}. {_SEND_LESS}")
