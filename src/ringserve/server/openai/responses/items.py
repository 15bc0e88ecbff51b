"""From the items and tools of the Responses API to those of a chat."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ringserve.errors import RequestError
from ringserve.text.messages import Message
from ringserve.text.tools import Tool

Item = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
# A refusal names only what the specification does, since anything else is the user's text.
_KNOWN_TYPES = {
    *("input_image", "input_file", "input_audio", "input_video", "compaction", "custom"),
    *("custom_tool_call", "custom_tool_call_output", "mcp", "shell", "local_shell", "apply_patch"),
    *("web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11"),
    *("file_search", "code_interpreter", "image_generation", "computer", "computer_use_preview"),
    *("tool_search", "programmatic_tool_calling"),
}
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


def read_items(
    items: Sequence[Item], earlier: Sequence[Message], find_item: Callable[[str], Item | None]
) -> list[Message]:
    """`earlier` and the items as messages. A reply's reasoning, text and calls make one message."""
    messages = list(earlier)
    for index, item in enumerate(items):
        place = f"input[{index}]"
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "item_reference":
            item = find_item(_string(item, "id", place)) or _refuse(
                f"{place} refers to an item that is not stored. Send the item itself."
            )
            kind = item["type"]
        if kind == "message":
            _add_message(messages, item, place)
        elif kind == "reasoning":
            if text := _text(item.get("content") or item.get("summary") or "", place):
                messages.append({"role": "assistant", "reasoning_content": text})
        elif kind == "function_call":
            _add_call(messages, item, place)
        elif kind == "function_call_output":
            _add_result(messages, item, place)
        else:
            _unsupported(place, kind, "Send messages, reasoning, function calls and their outputs.")
    return messages


def _add_message(messages: list[Message], item: Item, place: str) -> None:
    role, content = _string(item, "role", place), _text(item.get("content"), f"{place}.content")
    if role == "assistant" and messages and messages[-1].keys() == {"role", "reasoning_content"}:
        messages[-1] = messages[-1] | {"content": content}
    else:
        messages.append({"role": role, "content": content})


def _add_call(messages: list[Message], item: Item, place: str) -> None:
    name = _full_name(item.get("namespace"), _string(item, "name", place))
    function = {"name": name, "arguments": _string(item, "arguments", place)}
    call = {"id": _string(item, "call_id", place), "type": "function", "function": function}
    # Messages are replaced and never changed, because earlier responses share them.
    reply = messages.pop() if messages and messages[-1]["role"] == "assistant" else {}
    messages.append(
        reply | {"role": "assistant", "tool_calls": [*reply.get("tool_calls", ()), call]}
    )


def _add_result(messages: list[Message], item: Item, place: str) -> None:
    call_id = _string(item, "call_id", place)
    calls = (call for message in reversed(messages) for call in message.get("tool_calls", ()))
    if not any(call["id"] == call_id for call in calls):
        _refuse(f"{place}.call_id matches no earlier function call. Send that call before it.")
    content = _text(item.get("output"), f"{place}.output")
    messages.append({"role": "tool", "content": content, "tool_call_id": call_id})


def with_instructions(instructions: str | None, messages: list[Message]) -> list[Message]:
    """Many templates take one system message only, so the leading ones are joined."""
    count = count_system_messages(messages)
    texts = [instructions] if instructions else []
    texts += [message["content"] for message in messages[:count]]
    system = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
    return system + messages[count:]


def count_system_messages(messages: Sequence[Message]) -> int:
    """Those at the start."""
    others = (at for at, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES)
    return next(others, len(messages))


def read_tools(tools: Sequence[Item]) -> tuple[list[Tool], dict[str, Item]]:
    """The functions as a chat defines them, and how a call names each one that has a namespace."""
    functions, namespaced = [], {}
    for index, tool in enumerate(tools):
        place = f"tools[{index}]"
        namespace = _string(tool, "name", place) if tool.get("type") == "namespace" else None
        members = [tool] if namespace is None else tool.get("tools")
        if not isinstance(members, list) or not all(isinstance(each, dict) for each in members):
            _refuse(f"{place}.tools must be a list of functions.", "tools")
        for member in members:
            if (kind := member.get("type", "function")) != "function":
                _unsupported(place, kind, "Only function tools are served.")
            name = _full_name(namespace, _string(member, "name", place))
            function = {key: member[key] for key in _FUNCTION_FIELDS if member.get(key) is not None}
            functions.append({"type": "function", "function": function | {"name": name}})
            if namespace is not None:
                namespaced[name] = {"namespace": namespace, "name": member["name"]}
    return functions, namespaced


def read_tool_choice(choice: str | Item | None) -> str | Item | None:
    if not isinstance(choice, dict):
        return choice
    if (kind := choice.get("type")) == "function":
        name = _full_name(choice.get("namespace"), _string(choice, "name", "tool_choice"))
        return {"type": "function", "function": {"name": name}}
    if kind != "allowed_tools":
        _unsupported("tool_choice", kind, "Name a function.")
    tools = choice.get("tools")
    is_flat = isinstance(tools, list) and all(isinstance(each, dict) for each in tools)
    allowed = read_tools(tools)[0] if tools and is_flat else None
    return {"type": kind, kind: {"mode": choice.get("mode") or "auto", "tools": allowed}}


def _full_name(namespace: object, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        _refuse(f"{place} must be a string or a list of text parts.")
    for part in content:
        if part.get("type") not in _TEXT_PARTS:
            _unsupported(f"A part of {place}", part.get("type"), "Send text.")
    fields = ("refusal" if part["type"] == "refusal" else "text" for part in content)
    return "\n".join(map(_string, content, fields, [place] * len(content)))


def _string(item: Item, field: str, place: str) -> str:
    if not isinstance(value := item.get(field), str):
        _refuse(f"{place} needs {field}, as a string.", _param(place))
    return value


def _unsupported(place: str, kind: object, remedy: str) -> NoReturn:
    name = f"the type {kind}" if isinstance(kind, str) and kind in _KNOWN_TYPES else "a type"
    message = f"{place} has {name}, which is not supported. {remedy}"
    raise RequestError(message, param=_param(place), code="unsupported")


def _param(place: str) -> str:
    return place.partition("[")[0].split()[-1]


def _refuse(message: str, param: str = "input") -> NoReturn:
    raise RequestError(message, param=param)
