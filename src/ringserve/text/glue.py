"""Finds what a chat template writes between two turns, by rendering probes in their place."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from ringserve.errors import RequestError
from ringserve.text.chat_template import ChatTemplate
from ringserve.text.messages import Message
from ringserve.text.template_traits import PROBE, PROBE_TOOL, end_of_calls, probe_call, probe_result

# In place of a role: the generation prompt, and an assistant's turn that ends with a call.
REPLY, CALLS = "reply", "calls"
# These stand for the id of the result that ends, and the id and tool of the one that begins.
CLOSING_ID, OPENING_ID, OPENING_TOOL = "rsId7c1eC", "rsId7c1eO", "rsName7c1e94d2"

_CLOSING, _OPENING = PROBE + "A", PROBE + "B"
_USER, _ASSISTANT = ({"role": role, "content": "a"} for role in ("user", "assistant"))


class Glue:
    """Each stream has its own, since its system prompt and its template's arguments may matter.

    All of its arguments are already escaped.
    """

    def __init__(
        self,
        template: ChatTemplate,
        system: list[Message],
        has_tools: bool,
        kwargs: Mapping[str, Any],
    ) -> None:
        self.template = template
        self._system = system
        self._tools = [PROBE_TOOL] if has_tools else []
        self._kwargs = kwargs
        self._known: dict[tuple[str, str], str | None] = {}

    def between(self, closing: str, opening: str) -> str | None:
        """The text between the contents of two turns, or None if the template refuses them."""
        if (closing, opening) not in self._known:
            text = self.through(closing, (), opening)
            if text is None and closing == CALLS:
                text = self.through("assistant", (), opening)
            elif text is None and (closing, opening) == ("assistant", "tool"):
                text = self.through(CALLS, (), opening)  # the calls were appended as text
            self._known[closing, opening] = text
        return self._known[closing, opening]

    def through(
        self, closing: str, turns: Sequence[Message], opening: str, call_id: str = OPENING_ID
    ) -> str | None:
        """The same, with whole turns in between. `call_id` is that of a result that begins."""
        call = probe_call([OPENING_TOOL], OPENING_ID)
        if closing == "tool" and self.template.traits.shows_parallel_calls:
            call["tool_calls"] += probe_call(["f"], CLOSING_ID)["tool_calls"]
        messages = [
            *self._system,
            _USER,
            *{
                CALLS: [call],
                "tool": [call, probe_result(_CLOSING, CLOSING_ID)],
                "assistant": [_turn(closing, _CLOSING)],
            }.get(closing, [_ASSISTANT, _turn(closing, _CLOSING)]),
            *turns,
        ]
        # Some templates dress the last turns differently: Mistral's repeats the system prompt and
        # Qwen3's adds a think block. Later turns bring out the plain form. A tool's result gets
        # none if it can do without, since they would drop the reasoning that led to the call.
        later: list[list[Message]] = [[_ASSISTANT, _USER], [_USER], []]
        if opening == REPLY:
            later = [[]]
        elif opening == "tool":
            messages.append(probe_result(_OPENING, call_id))
            later.reverse()
        else:
            messages.append(_turn(opening, _OPENING))
        for rest in later:
            with contextlib.suppress(RequestError):
                text = self.template.render(
                    [*messages, *rest], self._tools, opening == REPLY, self._kwargs
                )
                after = self._after_call(text) if closing == CALLS else _after(text, _CLOSING)
                if after is not None and (opening == REPLY or _OPENING in after):
                    return after.partition(_OPENING)[0]
        return None

    def _after_call(self, text: str) -> str | None:
        before_name = text.partition(OPENING_TOOL)[0]
        for form in self.template.traits.call_formats:
            call = text[max(0, before_name.rfind(form.trigger)) :]
            if end := end_of_calls(form, call, OPENING_TOOL):
                return call[end:]
        return None


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _after(text: str, probe: str) -> str | None:
    _, found, rest = text.partition(probe)
    return rest if found else None
