"""Turns a conversation into a prompt with the model's own template."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from ringserve.compare import shared_length
from ringserve.errors import RequestError, StartupError
from ringserve.text import rewrites
from ringserve.text.codec import Codec
from ringserve.text.jinja import Template
from ringserve.text.markers import restore_breaks
from ringserve.text.messages import ROLES, Message, read_messages
from ringserve.text.pieces import LengthCheck
from ringserve.text.template_traits import PROBE, TemplateTraits
from ringserve.text.tools import Tool, check_tools, with_defaults

_RESERVED_KWARGS = ("messages", "tools", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class ChatPrompt:
    token_ids: "array[int]"
    pinned_tokens: int  # the system prompt, the tools and the opening of the first user turn


class ChatTemplate:
    """A model's chat template, with whatever it cannot express written out as text."""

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
        self.source = self._default.source + self._for_tools.source
        self.traits = TemplateTraits(self.source, self._try)

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
        check_length: LengthCheck | None = None,
        tokenize: Callable[..., "array[int]"] | None = None,
    ) -> ChatPrompt:
        """The prompt for OpenAI-shaped messages. Control markers in them are plain text.

        `tokenize` stands in for the tokenizer's `encode_rendered`, to reuse an earlier prompt.
        """
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                param="continue_final_message",
            )
        kwargs = self.read_kwargs(template_kwargs)
        chat = [self.escaped(message) for message in read_messages(messages)]
        offered = self._tokenizer.markers.escape_json(check_tools(tools), "tools")

        if continue_final_message:
            text = self._render_unfinished(chat, offered, kwargs)
        else:
            text = self.render(chat, offered, add_generation_prompt, kwargs)
        token_ids = (tokenize or self._tokenizer.encode_rendered)(text, check_length=check_length)

        system = list(takewhile(lambda each: each["role"] in ("system", "developer"), chat))
        try:
            opening = self._tokenizer.encode_rendered(self.opening(system, offered, kwargs))
        except RequestError:  # a template that takes these messages, but no user's turn here
            opening = array("i")
        return ChatPrompt(token_ids, shared_length(opening, token_ids))

    def escaped(self, message: Message) -> Message:
        """A checked message whose markers are text, but for the tags of a reply's own reasoning.

        Templates look for those tags, to drop the reasoning of earlier turns.
        """
        markers, block = self._tokenizer.markers, self.traits.reasoning_format
        result: Message = markers.escape_json(message, "messages")
        if message["role"] != "assistant" or "reasoning_content" in message or block is None:
            return result
        lead, opened, rest = message["content"].partition(block.opening)
        if lead.strip() or not opened:  # the prompt may have opened the block
            lead, opened, rest = "", "", message["content"]
        thought, closed, answer = rest.partition(block.closing)
        if block.after or not (opened or self.traits.removes_reasoning):
            return result
        content = lead + opened + markers.escape(thought) + closed + markers.escape(answer)
        return result | {"content": content}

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
    ) -> str:
        """All that comes before the first user's text. The arguments are already escaped."""
        text = self.render([*system, {"role": "user", "content": PROBE}], tools, False, kwargs)
        if PROBE not in text:
            raise RequestError("The model's chat template does not show the user's text.")
        return text[: text.rindex(PROBE)]

    def render(
        self,
        messages: list[Message],
        tools: list[Tool],
        add_generation_prompt: bool,
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The text of a conversation that is already checked and escaped."""
        messages = [self._with_known_fields(message) for message in messages]
        if any(each["role"] == "tool" or "tool_calls" in each for each in messages):
            messages = self._with_known_calls(messages)
        if tools and self.traits.takes_tools_in_system_message:
            messages, tools = rewrites.with_tools_in_system_field(messages, tools), []
        elif tools and not self.traits.shows_tools:
            form = self.traits.call_formats[0]
            messages, tools = rewrites.with_tools_described(messages, tools, form), []
        if not self.traits.shows_system:
            messages = rewrites.with_system_as_user(messages)
        try:
            return self._run(messages, tools, add_generation_prompt, kwargs)
        except RequestError:
            if not tools:
                raise
        return self._run(messages, list(map(with_defaults, tools)), add_generation_prompt, kwargs)

    def _with_known_fields(self, message: Message) -> Message:
        role = message["role"]
        if role not in ROLES and not self.traits.shows_role(role):
            return rewrites.with_usual_role(message)
        if "reasoning_content" in message and self.traits.reasoning_place is not None:
            return rewrites.with_reasoning_in(self.traits.reasoning_place, message)
        return message

    def _with_known_calls(self, messages: list[Message]) -> list[Message]:
        traits = self.traits
        if traits.needs_short_ids:
            messages = rewrites.with_short_ids(messages)
        if not traits.shows_parallel_calls:
            messages = rewrites.with_one_call_each(messages)
        if not traits.shows_calls:
            messages = rewrites.with_calls_as_text(messages, traits.call_formats[0])
        elif traits.takes_arguments_as_text:
            messages = rewrites.with_arguments_as_text(messages)
        return messages if traits.shows_results else rewrites.with_results_as_user(messages)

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
        text = (self._for_tools if tools else self._default).render(
            {
                "documents": None,
                **self._named_tokens,
                **(kwargs or {}),
                "messages": messages,
                "tools": tools or None,
                "add_generation_prompt": add_generation_prompt,
            }
        )
        return restore_breaks(text)

    def _try(self, messages: list[Message], tools: list[Tool]) -> str:
        try:
            return self._run(messages, tools, False, None)
        except RequestError:
            return ""
