"""Applies a chat template turn by turn, for a conversation that is never held whole."""

import contextlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ringserve.errors import RequestError
from ringserve.text.chat_template import PROBE, PROBE_TOOL, ChatTemplate, probe_call
from ringserve.text.codec import check_unicode
from ringserve.text.messages import Message
from ringserve.text.tokenizer import Tokenizer
from ringserve.text.tools import check_tools

ROLES = ("user", "assistant", "tool", "system")
MAX_TOOL_CALL_ID = 256  # characters

_REPLY = "reply"  # in place of a role: the generation prompt
_CLOSING, _OPENING = PROBE + "A", PROBE + "B"
# Nine letters and digits, which is what Mistral's templates demand of an id.
_CLOSING_ID, _OPENING_ID = "rsId7c1eA", "rsId7c1eB"


@dataclass(frozen=True)
class Transcript:
    """Where a chat stands. Each step gives the ids to add and a new value; none changes this one.

    The model's end-of-turn token is taken not to be in the stream: closing a turn adds it.
    """

    tokenizer: Tokenizer
    glue: "_Glue"
    role: str = "user"  # of the open turn
    tool_call_id: str | None = None
    empty: bool = True  # the first user turn has no text yet
    finished: bool = False  # the open turn ends with a finished generate

    @classmethod
    def open(
        cls,
        tokenizer: Tokenizer,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> "tuple[array[int], Transcript]":
        """The system prompt, the tools and the opening of the first user turn."""
        template = tokenizer.chat_template
        if template is None:
            raise RequestError(
                'The model has no chat template. Use the format "raw", '
                "or start the server with --chat-template.",
                param="format",
            )
        escape = tokenizer.markers.escape_json
        messages = [] if system is None else [{"role": "system", "content": system}]
        offered = escape(check_tools(tools), "tools")
        kwargs = template.read_kwargs(template_kwargs)
        opening = template.opening(escape(messages, "system"), offered, kwargs)
        return opening, cls(tokenizer, _Glue(template, bool(tools), kwargs))

    def turn(self, role: str, tool_call_id: str | None = None) -> "tuple[array[int], Transcript]":
        """What goes before content of this role."""
        if role not in ROLES:
            raise RequestError(f"role must be one of {', '.join(ROLES)}.", param="role")
        if tool_call_id is not None:
            check_unicode(tool_call_id, "tool_call_id")
            if role != "tool" or len(tool_call_id) > MAX_TOOL_CALL_ID:
                raise RequestError(
                    f'tool_call_id needs role "tool" and at most {MAX_TOOL_CALL_ID} characters.',
                    param="tool_call_id",
                )
        if role == self.role and tool_call_id in (None, self.tool_call_id):
            return array("i"), replace(self, empty=False, finished=False)
        return self._glue(role, tool_call_id), self._in_turn(role, tool_call_id)

    def reply(self) -> "tuple[array[int], Transcript]":
        """The generation prompt, unless an assistant's turn is waiting to be continued."""
        if self.role != "assistant":
            return self._glue(_REPLY), self._in_turn("assistant")
        if not self.finished:
            return array("i"), self
        if self.glue.between("assistant", "assistant") is None:
            # Roles must alternate, so the user says nothing in between.
            between, silent = self.turn("user")
            prompt, replying = silent.reply()
            return between + prompt, replying
        return self._glue(_REPLY), self._in_turn("assistant")

    def replied(self) -> "Transcript":
        """After a generate has finished: the next one starts a turn of its own."""
        return replace(self, finished=True)

    def ask(self, question_ids: Sequence[int]) -> "array[int]":
        """A question and the generation prompt.

        It continues an open user turn, since small models lose the thread across two. An empty
        question asks for a reply to the conversation as it stands.
        """
        if not question_ids:
            return self.reply()[0]
        ids, asking = self.turn("user")
        if self.role == "user" and not self.empty:
            ids = self.tokenizer.encode("\n\n", continues=True)
        ids.extend(iter(question_ids))  # an array would have to be of the same type
        return ids + asking.reply()[0]

    def _in_turn(self, role: str, tool_call_id: str | None = None) -> "Transcript":
        return replace(self, role=role, tool_call_id=tool_call_id, empty=False, finished=False)

    def _glue(self, role: str, tool_call_id: str | None = None) -> "array[int]":
        text = self.glue.between(self.role, role)
        if text is None:
            raise RequestError(
                f"The model's chat template allows no {role} turn after a turn of the {self.role}. "
                "Append with another role.",
                param="role",
            )
        for placeholder, call_id in ((_OPENING_ID, tool_call_id), (_CLOSING_ID, self.tool_call_id)):
            text = text.replace(placeholder, self.tokenizer.markers.escape(call_id or ""))
        return self.tokenizer.encode_rendered(text, continues=True)


class _Glue:
    """What a template puts between two turns of one stream.

    Each stream has its own, since `chat_template_kwargs` are a user's values and may change it.
    """

    def __init__(self, template: ChatTemplate, has_tools: bool, kwargs: Mapping[str, Any]) -> None:
        self._template = template
        self._tools = [PROBE_TOOL] if has_tools else []
        self._kwargs = kwargs
        self._known: dict[tuple[str, str], str | None] = {}

    def between(self, closing: str, opening: str) -> str | None:
        """The text between the contents of two turns, or None if the template refuses them."""
        if (closing, opening) not in self._known:
            self._known[closing, opening] = self._probe(closing, opening)
        return self._known[closing, opening]

    def _probe(self, closing: str, opening: str) -> str | None:
        user, assistant = _message("user", "a"), _message("assistant", "a")
        before = {
            "user": [user, assistant],
            "assistant": [user],
            "tool": [user, probe_call(_CLOSING_ID)],
            "system": [user, assistant],
        }[closing] + [_message(closing, _CLOSING, _CLOSING_ID)]
        if opening == _REPLY:
            conversations = [before]
        else:
            # Some templates dress the last turns differently: Mistral's repeats the system
            # prompt and Qwen3's adds a think block. Later turns bring out the plain form.
            pair = [*before, _message(opening, _OPENING, _OPENING_ID)]
            conversations = [[*pair, assistant, user], [*pair, user], pair]
        for messages in conversations:
            with contextlib.suppress(RequestError):
                text = self._template.render(messages, self._tools, opening == _REPLY, self._kwargs)
                _, closed, rest = text.partition(_CLOSING)
                glue, opened, _ = rest.partition(_OPENING)
                if closed and (opened or opening == _REPLY):
                    return glue
        return None


def _message(role: str, content: str, tool_call_id: str = "") -> Message:
    message = {"role": role, "content": content}
    return message | {"tool_call_id": tool_call_id} if role == "tool" else message
