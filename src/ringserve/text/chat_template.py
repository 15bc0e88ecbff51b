"""Turns a conversation into a prompt with the model's own template."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from ringserve.errors import RequestError, StartupError
from ringserve.text import messages as rewrite
from ringserve.text.codec import Codec
from ringserve.text.jinja import Template
from ringserve.text.messages import Message
from ringserve.text.pieces import LengthCheck
from ringserve.text.tools import Tool, check_tools

# Stands for content, to find where a template puts it. No template trims or escapes it.
PROBE = "rsProbe7c1e94d2"
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "rsTool7c1e94d2",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
_RESERVED_KWARGS = ("messages", "tools", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class ChatPrompt:
    token_ids: "array[int]"
    pinned_tokens: int  # the system prompt, the tools and the opening of the first user turn


class ChatTemplate:
    """A model's chat template, with whatever it cannot express written out as text.

    `call_format` names the tool parser that reads the calls which its prompts ask for, if any does.
    """

    def __init__(
        self, tokenizer: Codec, sources: Mapping[str, str], named_tokens: Mapping[str, str]
    ) -> None:
        if "default" not in sources:
            raise StartupError(
                f"None of the model's chat templates ({', '.join(sorted(sources))}) is named "
                "default. Choose one with --chat-template."
            )
        self._tokenizer = tokenizer
        self._named_tokens = named_tokens
        self._default = Template(sources["default"])
        self._for_tools = Template(sources["tool_use"]) if "tool_use" in sources else self._default

        user = {"role": "user", "content": "a"}
        self._shows_system = PROBE in self._try([{"role": "system", "content": PROBE}, user])
        self.shows_tools = "rsTool" in self._try([user], [PROBE_TOOL])
        call = self._try([user, probe_call("a" * 9, name=PROBE)], [PROBE_TOOL])
        self._shows_calls = self.shows_tools and PROBE in call
        self.call_format: str | None = None
        if not self._shows_calls or "<tool_call>\n{" in call or "<tool_call>{" in call:
            self.call_format = "hermes"
        elif f'{{"name": "{PROBE}", "parameters":' in call:
            self.call_format = "llama3_json"

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
        check_length: LengthCheck | None = None,
    ) -> ChatPrompt:
        """The prompt for OpenAI-shaped messages. Control markers in them are plain text."""
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                param="continue_final_message",
            )
        kwargs = self.read_kwargs(template_kwargs)
        escape = self._tokenizer.markers.escape_json
        chat = escape([self._adapt(each) for each in rewrite.read_messages(messages)], "messages")
        offered = escape(check_tools(tools), "tools")

        if continue_final_message:
            text = self._render_unfinished(chat, offered, kwargs)
        else:
            text = self.render(chat, offered, add_generation_prompt, kwargs)
        token_ids = self._tokenizer.encode_rendered(text, check_length=check_length)

        system = list(takewhile(lambda each: each["role"] in ("system", "developer"), chat))
        try:
            opening = self.opening(system, offered, kwargs)
        except RequestError:  # a template that takes these messages, but no user's turn here
            opening = array("i")
        same = takewhile(lambda pair: pair[0] == pair[1], zip(opening, token_ids, strict=False))
        return ChatPrompt(token_ids, sum(1 for _ in same))

    def read_kwargs(self, template_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
        """A request's `chat_template_kwargs`, checked and escaped."""
        param = "chat_template_kwargs"
        if not isinstance(template_kwargs, Mapping | None):
            raise RequestError(f"{param} must be a JSON object.", param=param)
        if any(name in _RESERVED_KWARGS for name in template_kwargs or ()):
            raise RequestError(
                f"{param} cannot set {', '.join(_RESERVED_KWARGS)}; use the request's own fields.",
                param=param,
            )
        return dict(self._tokenizer.markers.escape_json(template_kwargs or {}, param))

    def opening(
        self, system: list[Message], tools: list[Tool], kwargs: Mapping[str, Any] | None = None
    ) -> "array[int]":
        """All that comes before the first user's text. The arguments are already escaped."""
        text = self.render([*system, {"role": "user", "content": PROBE}], tools, False, kwargs)
        if PROBE not in text:
            raise RequestError("The model's chat template does not show the user's text.")
        return self._tokenizer.encode_rendered(text[: text.rindex(PROBE)])

    def render(
        self,
        messages: list[Message],
        tools: list[Tool],
        add_generation_prompt: bool,
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The text of a conversation that is already checked and escaped."""
        if not self._shows_calls:
            messages = rewrite.with_calls_as_text(messages)
        if tools and not self.shows_tools:
            messages, tools = rewrite.with_tools_described(messages, tools), []
        if not self._shows_system:
            messages = rewrite.with_system_as_user(messages)
        return self._run(messages, tools, add_generation_prompt, kwargs)

    def _adapt(self, message: Message) -> Message:
        source = self._default.source
        if message["role"] == "developer" and not (
            "'developer'" in source or '"developer"' in source
        ):
            return message | {"role": "system"}
        if "</think>" in source and "reasoning_content" in source:
            return rewrite.with_reasoning_apart(message)
        return message

    def _render_unfinished(
        self, messages: list[Message], tools: list[Tool], kwargs: Mapping[str, Any]
    ) -> str:
        """Render up to the end of the last message's content."""
        last = messages[-1] | {"content": f"{messages[-1]['content']}{PROBE} "}
        text, found, rest = self.render([*messages[:-1], last], tools, False, kwargs).rpartition(
            PROBE
        )
        if not found:
            raise RequestError(
                "The model's chat template drops the final message, so it cannot be continued.",
                param="continue_final_message",
            )
        # A template that trimmed the probe's space would have trimmed the content's too.
        return text if rest.startswith(" ") else text.rstrip()

    def _run(
        self,
        messages: list[Message],
        tools: list[Tool],
        add_generation_prompt: bool,
        kwargs: Mapping[str, Any] | None,
    ) -> str:
        return (self._for_tools if tools else self._default).render(
            {
                "documents": None,
                **self._named_tokens,
                **(kwargs or {}),
                "messages": messages,
                "tools": tools or None,
                "add_generation_prompt": add_generation_prompt,
            }
        )

    def _try(self, messages: list[Message], tools: list[Tool] | None = None) -> str:
        try:
            return self._run(messages, tools or [], False, None)
        except RequestError:
            return ""


def probe_call(call_id: str, name: str = "f") -> Message:
    """An assistant's message that calls a tool."""
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
