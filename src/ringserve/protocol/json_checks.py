"""Checks of users' JSON that stream frames and HTTP bodies share."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ringserve.protocol.limits import MAX_JSON_DEPTH
from ringserve.protocol.wire import utf8_size

Fault = Literal["depth", "surrogate", "number"]


def json_fault(values: Iterable[Any], depth: int) -> Fault | None:
    """Find what Python's JSON reader accepts but tokenizers and other readers do not."""
    if depth > MAX_JSON_DEPTH:
        return "depth"
    for value in values:
        if isinstance(value, int):
            continue
        if isinstance(value, str):
            try:
                utf8_size(value)
            except UnicodeEncodeError:
                return "surrogate"
        elif isinstance(value, list | dict):
            inner = [*value, *value.values()] if isinstance(value, dict) else value
            if fault := json_fault(inner, depth + 1):
                return fault
        elif isinstance(value, float) and not math.isfinite(value):
            return "number"
    return None


def expectations(problems: Iterable[Mapping[str, Any]]) -> str:
    """pydantic's problems with one field, which has one for each form that it may take."""
    messages = (
        "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        for problem in problems
    )
    return ", or ".join(dict.fromkeys(messages))
