"""Checks OpenAI-shaped messages."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ringserve.errors import RequestError

Message = dict[str, Any]

MAX_MESSAGES = 10_000
ROLES = ("system", "user", "assistant", "tool")  # which every template is given a way to show
_ROLE = re.compile(r"[\w -]{1,64}")
_MEDIA_PARTS = (
    "image_url",
    "image",
    "input_image",
    "input_audio",
    "audio_url",
    "video_url",
    "file",
)
# For each type of part, the field that holds its text.
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}


def read_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Messages as templates expect them: content as one string, arguments as an object."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
        raise RequestError(
            f"messages must be a list of 1 to {MAX_MESSAGES} messages.", param="messages"
        )
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _read_message(message: Any, place: str) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or not _ROLE.fullmatch(role):
        _refuse(f"{place} needs a role: {', '.join(ROLES)}, or another name of 1 to 64 letters.")
    if message.get("content") is None and role != "assistant":
        _refuse(f"{place} needs content.")
    parts = _read_content(message.get("content"), place)
    thoughts = [text for kind, text in parts if kind == "thinking" and role == "assistant"]
    said = [text for kind, text in parts if kind != "thinking" or role != "assistant"]
    result: Message = {"role": role, "content": "\n".join(said)}
    reasoning = (message.get(name) for name in ("reasoning_content", "reasoning", "thinking"))
    optional = {
        "name": message.get("name"),
        "tool_call_id": message.get("tool_call_id"),
        "reasoning_content": next(filter(None, reasoning), "\n".join(thoughts) or None),
    }
    for name, value in optional.items():
        if isinstance(value, str):
            result[name] = value
        elif value is not None:
            _refuse(f"{place}.{name} must be a string.")
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple) or role != "assistant":
            _refuse(f"{place}.tool_calls must be a list, in an assistant's message.")
        result["tool_calls"] = [_read_call(call, place) for call in calls]
    return result


def _read_content(content: Any, place: str) -> list[tuple[str, str]]:
    """The type and the text of each part."""
    if content is None or isinstance(content, str):
        return [("text", content or "")]
    if not isinstance(content, list | tuple):
        _refuse(f"{place}.content must be a string or a list of text parts.")
    return [_read_part(part, place) for part in content]


def _read_part(part: Any, place: str, nested: bool = False) -> tuple[str, str]:
    if isinstance(part, str):
        return "text", part
    kind = str(part.get("type")) if isinstance(part, Mapping) else ""
    if kind in _MEDIA_PARTS:
        _refuse(f"{place} has a part of type {kind}. Images, audio and files are not supported.")
    text = part.get(_TEXT_FIELDS[kind]) if kind in _TEXT_FIELDS else None
    if kind == "thinking" and isinstance(text, list) and not nested:  # as Mistral's API has it
        text = "".join(_read_part(each, place, nested=True)[1] for each in text)
    if not isinstance(text, str):
        _refuse(f'Each part of {place}.content must be {{"type": "text", "text": "..."}}.')
    return kind, text


def _read_call(call: Any, place: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        _refuse(f"Each of {place}.tool_calls needs function.name.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _read_arguments(arguments)
    if not isinstance(arguments, Mapping):
        _refuse(f"In {place}.tool_calls, function.arguments must hold a JSON object.")
    result = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return result if call.get("id") is None else {"id": call["id"], **result}


def _read_arguments(text: str) -> dict[str, Any]:
    """A call that was blank or cut short stays in a client's history, so it must not be refused."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _refuse(message: str) -> NoReturn:
    raise RequestError(message, param="messages")
