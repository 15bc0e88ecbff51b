"""Learns what a chat template can express, by rendering small conversations with it."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ringserve.compare import shared_length
from ringserve.text.call_reader import CallReader
from ringserve.text.cursor import Cursor, Mismatch, finish
from ringserve.text.events import Event, ToolCall
from ringserve.text.formats import (
    CALL_FORMATS,
    HERMES,
    PHI4_MINI,
    REASONING_FORMATS,
    THINK,
    CallFormat,
    ReasoningFormat,
    Slot,
    pieces,
)
from ringserve.text.messages import Message
from ringserve.text.rewrites import REASONING_PLACES, with_reasoning_in
from ringserve.text.tools import Tool

# Stands for content, to find where a template puts it. No template trims or escapes it.
PROBE = "rsProbe7c1e94d2"
PROBE_ID = "rsId7c1eA"  # nine letters and digits, as Mistral's templates demand
PROBE_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "rsTool7c1e94d2",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}

_USER = {"role": "user", "content": "a"}
_ARGUMENTS = '{"k": 1}'
_TAGS_AND_CHARACTERS = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|.", re.DOTALL)

# Gives the text of messages and tools, or "" if the template refuses them.
Render = Callable[[list[Message], list[Tool]], str]


class TemplateTraits:
    """Each trait is found on first use, since many servers never see a tool."""

    def __init__(self, source: str, render: Render) -> None:
        self.source = source
        self._render = render
        self._roles: dict[str, bool] = {}

    @cached_property
    def shows_system(self) -> bool:
        return PROBE in self._render([{"role": "system", "content": PROBE}, _USER], [])

    def shows_role(self, role: str) -> bool:
        """Whether it knows a role beyond the usual four, or passes any role on."""
        if f"'{role}'" not in self.source and f'"{role}"' not in self.source:
            if role == "developer":
                return False
            role = "rsRole"  # so that no user's word is kept
        if role not in self._roles:
            message = {"role": role, "content": PROBE}
            orders = ([_USER, message], [message, _USER])
            self._roles[role] = any(PROBE in self._render(each, []) for each in orders)
        return self._roles[role]

    @cached_property
    def shows_tools(self) -> bool:
        return "rsTool" in self._render([_USER], [PROBE_TOOL])

    @cached_property
    def takes_tools_in_system_message(self) -> bool:
        """As Phi-4-mini's does, in a field `tools` that holds JSON text."""
        system = {"role": "system", "content": "a", "tools": PROBE}
        return not self.shows_tools and PROBE in self._render([system, _USER], [])

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        as_object, as_text = (probe_call([PROBE], arguments=a) for a in ({"k": 1}, _ARGUMENTS))
        return not self._shows(as_object) and self._shows(as_text)

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows(self._call(PROBE))

    @cached_property
    def shows_parallel_calls(self) -> bool:
        """Whether one message may hold several calls."""
        return not self.shows_calls or self._shows(self._call("f", PROBE))

    @cached_property
    def shows_results(self) -> bool:
        """Without calls or tools of its own, a template that passes the role on does not count."""
        has_tools = self.shows_calls or self.shows_tools
        return has_tools and self._shows(self._call("f"), probe_result(PROBE))

    @cached_property
    def quotes_results(self) -> bool:
        """Whether it writes a tool's result as a JSON string."""
        messages = [_USER, self._call("f"), probe_result(PROBE + '"')]
        return self.shows_results and PROBE + '\\"' in self._render(messages, [PROBE_TOOL])

    @cached_property
    def needs_short_ids(self) -> bool:
        long_id = "call_" + "a" * 24
        call, result = self._call("f", call_id=long_id), probe_result(PROBE, long_id)
        return self.shows_results and not self._shows(call, result)

    @cached_property
    def reasoning_place(self) -> str | None:
        """Where in an assistant's message it looks for reasoning."""
        answer = {"role": "assistant", "content": "a", "reasoning_content": PROBE}
        call = self._call("f") | {"reasoning_content": PROBE}
        for place in REASONING_PLACES:
            for message in (answer, call):
                text = self._render([_USER, with_reasoning_in(place, message)], [PROBE_TOOL])
                if PROBE in text and f"'{PROBE}'" not in text:  # as a printed list of parts has it
                    return place
        return None

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """The first format whose markup the template mentions."""
        for variants in REASONING_FORMATS.values():
            for block in variants:
                mentions = (block.before_answer,) if block.before_answer else block.markup
                tags = (block.opening in self.source, block.closing in self.source)
                if any(tags) and all(each in self.source for each in mentions):
                    return block
        return None

    @cached_property
    def removes_reasoning(self) -> bool:
        """Whether it finds a block of reasoning in an earlier reply's content, and drops it."""
        block = self.reasoning_format or THINK
        answer = {"role": "assistant", "content": f"{block.opening}\n{PROBE}\n{block.closing}a"}
        text = self._render([_USER, answer, _USER], [])
        return bool(text) and PROBE not in text

    @cached_property
    def call_formats(self) -> tuple[CallFormat, ...]:
        """All that its models are read for. The first is the one that its prompts ask for."""
        if self.takes_tools_in_system_message:
            return (PHI4_MINI, *CALL_FORMATS["phi4_mini_json"], HERMES)
        written = self._call_text(PROBE) if self.shows_calls else ""
        prompt = self._render([_USER], [PROBE_TOOL]) if self.shows_tools else ""
        named = [(form, variants) for variants in CALL_FORMATS.values() for form in variants]
        shown = [pair for pair in named if end_of_calls(pair[0], written)]
        # Whitespace tells variants apart, and a bracket alone says least.
        shown.sort(key=lambda pair: not all(text in written for text in pair[0].literals))
        shown.sort(key=lambda pair: not pair[0].is_tagged and pair[0].arguments_key not in written)
        tagged = [pair for pair in shown if pair[0].is_tagged]
        as_json = [
            (f, variants) for f, variants in named if f.is_tagged and Slot.JSON_CALL in f.call
        ]
        asked = [pair for pair in as_json if pair[0].trigger in prompt]
        mentioned = [pair for pair in as_json if pair[0].trigger in self.source and not written]
        mentioned += [pair for pair in named if not written and self._hints_at(pair[0], prompt)]
        derived = [(form, ()) for form in self._derived(written) if not shown]
        if candidates := [*tagged, *derived, *asked, *shown, *mentioned]:
            form, variants = candidates[0]
            return tuple(dict.fromkeys((form, *variants, *(() if self.shows_tools else (HERMES,)))))
        return () if self.shows_calls and self.shows_tools else (HERMES,)

    def _hints_at(self, form: CallFormat, prompt: str) -> bool:
        """For a template that wrote no call. DeepSeek-V3's does so only beside null content."""
        if form.tools_heading:
            return form.tools_heading in prompt
        is_writable = bool(form.opening) and Slot.ARGUMENTS in form.call
        tags = (piece for text in form.literals for piece in pieces(text))
        return is_writable and all(tag in self.source for tag in tags)

    def _derived(self, written: str) -> Iterator[CallFormat]:
        """A format that has no name, if it has a call's name and then its arguments as JSON."""
        before, name, rest = written.partition(PROBE)
        between, arguments, after = rest.partition(_ARGUMENTS)
        if not (name and arguments and before.strip()) or PROBE_ID in written:
            return
        form = CallFormat((Slot.NAME, between, Slot.ARGUMENTS), before.lstrip(), "", after.rstrip())
        two = self._call_text("f", PROBE).partition(_ARGUMENTS)[2]
        yield replace(form, separator=two.partition(PROBE)[0])

    def _call_text(self, *names: str) -> str:
        """What it writes for calls, less all that it writes around any reply."""
        answer = self._render([_USER, {"role": "assistant", "content": PROBE}], [PROBE_TOOL])
        before, _, after = map(_TAGS_AND_CHARACTERS.findall, answer.partition(PROBE))
        call = _TAGS_AND_CHARACTERS.findall(self._render([_USER, self._call(*names)], [PROBE_TOOL]))
        start, end = shared_length(before, call), shared_length(after[::-1], call[::-1])
        return "".join(call[start : len(call) - end])

    def _call(self, *names: str, call_id: str = PROBE_ID) -> Message:
        return probe_call(names, call_id, _ARGUMENTS if self.takes_arguments_as_text else {"k": 1})

    def _shows(self, *messages: Message) -> bool:
        return PROBE in self._render([_USER, *messages], [PROBE_TOOL])


def probe_call(names: Sequence[str], call_id: str = PROBE_ID, arguments: Any = None) -> Message:
    """An assistant's message that calls tools of these names."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": n, "arguments": arguments or {}}}
        for n in names
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def probe_result(content: str, call_id: str = PROBE_ID) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def end_of_calls(form: CallFormat, text: str, name: str = PROBE) -> int:
    """Where the calls of one tool end that start a text, or 0 if there are none."""
    cursor = Cursor(text, ended=True)
    events: list[Event] = []
    try:
        finish(CallReader(cursor, form, {name: {}}, events.append).read())
    except Mismatch:
        return 0
    return cursor.at if any(isinstance(each, ToolCall) for each in events) else 0
