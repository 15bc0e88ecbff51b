"""Rewrites checked messages into what a chat template can express."""

import hashlib
import json
import re
from typing import Any

from ringserve.text.formats import CallFormat
from ringserve.text.messages import Message
from ringserve.text.tools import Tool

# The fields in which templates look for an assistant's reasoning. In `content`, it is a part.
REASONING_PLACES = ("reasoning_content", "reasoning", "thinking", "content")

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_TOOLS_PROMPT = """\
You can call the functions that are described between <tools> and </tools>:
<tools>
{tools}
</tools>

To call one, reply with its name and arguments as JSON, in this form:
{call}"""


def with_usual_role(message: Message) -> Message:
    """A developer speaks as the system, and anyone else as a user who is named."""
    if message["role"] == "developer":
        return message | {"role": "system"}
    return message | {"role": "user", "content": f"{message['role']}: {message['content']}"}


def with_reasoning_in(place: str, message: Message) -> Message:
    result = dict(message)
    reasoning = result.pop("reasoning_content")
    if place == "content":
        parts = [{"type": "thinking", "thinking": reasoning}]
        return result | {"content": [*parts, {"type": "text", "text": message["content"]}]}
    # gpt-oss's template shows the content beside a call as its reasoning, and refuses both.
    is_taken = place == "thinking" and message["content"] and "tool_calls" in message
    return result if is_taken else result | {place: reasoning}


def with_system_as_user(messages: list[Message]) -> list[Message]:
    """Put the system prompt at the head of the first user turn."""
    system, *rest = messages
    if system["role"] != "system":
        return messages
    if not rest or rest[0]["role"] != "user":
        return [system | {"role": "user"}, *rest]
    return [rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]


def with_tools_described(
    messages: list[Message], tools: list[Tool], form: CallFormat
) -> list[Message]:
    """Describe the tools, and how to call them, in the system prompt."""
    name = "<function name>"
    call = form.write([(name, "<JSON object>")]).replace(f'"{name}"', name)
    prompt = _TOOLS_PROMPT.format(tools="\n".join(map(_to_json, tools)), call=call)
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": prompt}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{prompt}"}, *messages[1:]]


def with_tools_in_system_field(messages: list[Message], tools: list[Tool]) -> list[Message]:
    if messages[0]["role"] != "system":
        system = {"role": "system", "content": "You are a helpful assistant with some tools."}
        messages = [system, *messages]
    return [messages[0] | {"tools": _to_json([tool["function"] for tool in tools])}, *messages[1:]]


def short_id(call_id: Any) -> str:
    """Nine letters and digits. A hash, since ids such as call_1 and call_2 differ only slightly."""
    text = str(call_id)
    if _SHORT_ID.fullmatch(text):
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def with_short_ids(messages: list[Message]) -> list[Message]:
    result = []
    for message in messages:
        if message["role"] == "tool":
            message = message | {"tool_call_id": short_id(message.get("tool_call_id"))}
        elif "tool_calls" in message:
            calls = [call | {"id": short_id(call.get("id"))} for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        result.append(message)
    return result


def with_one_call_each(messages: list[Message]) -> list[Message]:
    """Give each of several calls a message of its own, with its result after it."""
    result: list[Message] = []
    waiting = messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        results: dict[str, list[Message]] = {}
        while waiting and waiting[-1]["role"] == "tool":
            results.setdefault(str(waiting[-1].get("tool_call_id")), []).append(waiting.pop())
        for call in calls:
            result += [message | {"tool_calls": [call]}, *results.pop(str(call.get("id")), ())]
            message = {"role": "assistant", "content": ""}
        result += [each for unmatched in results.values() for each in unmatched]
    return result


def with_arguments_as_text(messages: list[Message]) -> list[Message]:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return call | {"function": function | {"arguments": _to_json(function["arguments"])}}

    return [
        each | {"tool_calls": list(map(as_text, each["tool_calls"]))}
        if "tool_calls" in each
        else each
        for each in messages
    ]


def with_calls_as_text(messages: list[Message], form: CallFormat) -> list[Message]:
    """Write calls into the content of the assistant's turns."""
    result = [dict(message) for message in messages]
    for message in result:
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            calls = form.write((each["name"], _to_json(each["arguments"])) for each in functions)
            if isinstance(message["content"], list):  # it holds the reasoning as a part
                message["content"] = [*message["content"], {"type": "text", "text": calls}]
            else:
                message["content"] = "\n".join(filter(None, [message["content"], calls]))
    return result


def with_results_as_user(messages: list[Message]) -> list[Message]:
    """Write tools' results into the user's turns, in Hermes style."""
    result: list[Message] = []
    previous_role = None
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
        if previous_role == "tool" and role in ("tool", "user"):
            # One turn, since many templates insist that user and assistant alternate.
            result[-1]["content"] += ("\n" if role == "tool" else "\n\n") + content
        else:
            result.append({"role": "user", "content": content} if role == "tool" else dict(message))
        previous_role = role
    return result


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
