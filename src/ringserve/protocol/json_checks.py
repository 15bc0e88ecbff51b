"""Reads and checks users' JSON, for stream frames and HTTP bodies alike."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ringserve.errors import RequestError
from ringserve.protocol.limits import MAX_JSON_DEPTH
from ringserve.protocol.wire import utf8_size

_TOO_DEEP = f"nests more than {MAX_JSON_DEPTH} deep. Flatten it."


def read_json(data: str | bytes | bytearray, name: str, code: str = "invalid_request") -> Any:
    """Not with pydantic's parser, which keeps the strings that it has seen in a cache."""
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        fault = f"is not valid JSON at line {error.lineno}, column {error.colno}."
    except RecursionError:
        fault = _TOO_DEEP
    except ValueError:
        fault = "is not UTF-8, or holds a number too long to read."
    raise RequestError(f"The {name} {fault}", code=code)


def json_fault(values: Iterable[Any], depth: int) -> str | None:
    """Describe what Python's JSON reader accepts but tokenizers and other readers do not."""
    if depth > MAX_JSON_DEPTH:
        return _TOO_DEEP
    for value in values:
        if isinstance(value, int):
            continue
        if isinstance(value, str):
            try:
                utf8_size(value)
            except UnicodeEncodeError:
                return "holds half of a surrogate pair. Send whole Unicode characters."
        elif isinstance(value, list | dict):
            inner = [*value, *value.values()] if isinstance(value, dict) else value
            if fault := json_fault(inner, depth + 1):
                return fault
        elif isinstance(value, float) and not math.isfinite(value):
            return "holds NaN or an infinite number. Send finite numbers."
    return None


def expectations(problems: Iterable[Mapping[str, Any]]) -> str:
    """pydantic's problems with one field, which has one for each form that it may take."""
    messages = (
        "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        for problem in problems
    )
    return ", or ".join(dict.fromkeys(messages))
