"""Applies a chat template turn by turn, for a conversation that is never held whole."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ringserve.errors import RequestError
from ringserve.text.codec import check_unicode
from ringserve.text.glue import CALLS, CLOSING_ID, OPENING_ID, OPENING_TOOL, REPLY, Glue
from ringserve.text.messages import Message
from ringserve.text.rewrites import short_id
from ringserve.text.tokenizer import Tokenizer
from ringserve.text.tools import check_tools
from ringserve.text.values import to_json

ROLES = ("user", "assistant", "tool", "system")
MAX_TOOL_CALL_ID = 256  # characters
_FIRST_WORD = 32  # tokens, at most, that are tokenised again with a space before them


@dataclass(frozen=True)
class Transcript:
    """Where a chat stands. Each step gives the ids to add and a new value; none changes this one.

    The model's end-of-turn token is taken not to be in the stream: closing a turn adds it.
    """

    tokenizer: Tokenizer
    glue: Glue
    default_tool: str  # which a result is from, if its id is not that of a generated call
    role: str = "user"  # of the open turn
    tool_call_id: str | None = None
    empty: bool = True  # the first user turn has no text yet
    finished: bool = False  # the open turn ends with a finished generate
    calls: tuple[tuple[str, str], ...] = ()  # the ids and tools of the latest reply's
    owed: str = ""  # before anything else: the opening's last space, or the end of cut reasoning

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
        first = [] if system is None else [{"role": "system", "content": escape(system, "system")}]
        offered = escape(check_tools(tools), "tools")
        kwargs = template.read_kwargs(template_kwargs)
        ids, space = _before_text(tokenizer, template.opening(first, offered, kwargs), False)
        glue = Glue(template, first, bool(offered), kwargs)
        default_tool = offered[0]["function"]["name"] if offered else "tool"
        return ids, cls(tokenizer, glue, default_tool, owed=space)

    def encode(self, text: str, role: str) -> "array[int]":
        """The ids of an append's text. They do not depend on where the chat stands."""
        if role == "tool" and self.glue.template.traits.quotes_results:
            text = to_json(text)[1:-1]
        return self.tokenizer.encode(text, continues=True)

    def turn(self, role: str, tool_call_id: str | None = None) -> "tuple[array[int], Transcript]":
        """What goes before token ids of this role."""
        lead_in, _, after = self.append(role, tool_call_id, array("i"))
        return lead_in, after

    def append(
        self, role: str, tool_call_id: str | None, text_ids: "array[int]", glue: str | None = None
    ) -> "tuple[array[int], array[int], Transcript]":
        """What goes before a text, and the text's own ids there. `glue` replaces the usual."""
        if role not in ROLES:
            raise RequestError(f"role must be one of {', '.join(ROLES)}.", param="role")
        if tool_call_id is not None:
            check_unicode(tool_call_id, "tool_call_id")
            if role != "tool" or len(tool_call_id) > MAX_TOOL_CALL_ID:
                raise RequestError(
                    f'tool_call_id needs role "tool" and at most {MAX_TOOL_CALL_ID} characters.',
                    param="tool_call_id",
                )
        if self.continues(role, tool_call_id):
            text, after = self.owed, self._in_turn(role, self.tool_call_id)
        else:
            if role == "tool" and tool_call_id is None and self.calls:
                tool_call_id = self.calls[0][0]
            text = self.owed + self._glue(role, tool_call_id) if glue is None else glue
            after = self._in_turn(role, tool_call_id)
        if not text:
            return array("i"), text_ids, after
        if not text_ids:
            return self.tokenizer.encode_rendered(text, continues=True), text_ids, after
        lead_in, space = _before_text(self.tokenizer, text, True)
        return lead_in, _after_space(self.tokenizer, text_ids) if space else text_ids, after

    def continues(self, role: str, tool_call_id: str | None) -> bool:
        """Whether an append belongs to the open turn."""
        return role == self.role and tool_call_id in (None, self.tool_call_id)

    def glue_through(self, turns: Sequence[Message], role: str, call_id: str | None) -> str | None:
        """All from here to the text of a later turn, with these turns before it as history."""
        template = self.glue.template
        call_id = self.tokenizer.markers.escape(call_id or "")
        text = self.glue.through(self.role, list(map(template.escaped, turns)), role, call_id)
        return text and self.owed + text.replace(CLOSING_ID, self._shown_id(self.tool_call_id))

    def reply(self) -> "tuple[array[int], Transcript]":
        """The generation prompt, unless an assistant's turn is waiting to be continued."""
        if self.role == "assistant" and not self.finished:
            return array("i"), self
        if self.role == "assistant" and self.glue.between("assistant", "assistant") is None:
            # Roles must alternate, so the user says nothing in between.
            between, silent = self.turn("user")
            prompt, replying = silent.reply()
            return between + prompt, replying
        ids = self.tokenizer.encode_rendered(self.owed + self._glue(REPLY), continues=True)
        return ids, self._in_turn("assistant")

    def prompt_after(self, role: str) -> "array[int]":
        """How the prompt of a reply ends after an append of this role, wherever the chat stands."""
        if role == "assistant":  # the reply continues that turn
            text = self.glue.between("user", "assistant")
        else:
            text = self.glue.between(role, REPLY) if role in ROLES else None
        return self.tokenizer.encode_rendered(text or "", continues=True)

    def replied(self, calls: Sequence[tuple[str, str]] = (), owed: str = "") -> "Transcript":
        """After a generate has finished: the next one starts a turn of its own."""
        return replace(self, finished=True, calls=tuple(calls), owed=owed)

    def ask(self, question_ids: Sequence[int]) -> "array[int]":
        """A question and the generation prompt.

        It continues an open user turn, since small models lose the thread across two. An empty
        question asks for a reply to the conversation as it stands.
        """
        if not question_ids:
            return self.reply()[0]
        lead_in, question, asking = self.append("user", None, array("i", question_ids))
        if self.role == "user" and not self.empty:
            lead_in = self.tokenizer.encode("\n\n", continues=True)
        return lead_in + question + asking.reply()[0]

    def _in_turn(self, role: str, call_id: str | None = None) -> "Transcript":
        calls = self.calls if role == "tool" else ()
        return Transcript(
            self.tokenizer, self.glue, self.default_tool, role, call_id, empty=False, calls=calls
        )

    def _glue(self, role: str, call_id: str | None = None) -> str:
        text = self.glue.between(CALLS if self.finished and self.calls else self.role, role)
        if text is None:
            raise RequestError(
                f"The model's chat template allows no {role} turn after a turn of the {self.role}. "
                "Append with another role.",
                param="role",
            )
        return (
            text.replace(OPENING_TOOL, dict(self.calls).get(call_id or "", self.default_tool))
            .replace(OPENING_ID, self._shown_id(call_id))
            .replace(CLOSING_ID, self._shown_id(self.tool_call_id))
        )

    def _shown_id(self, call_id: str | None) -> str:
        if call_id is None:
            return ""
        text = self.tokenizer.markers.escape(call_id)
        return short_id(text) if self.glue.template.traits.needs_short_ids else text


def _before_text(tokenizer: Tokenizer, glue: str, continues: bool) -> "tuple[array[int], str]":
    """The ids of a template's text, less the space that the next word's token will hold."""
    ids = tokenizer.encode_rendered(glue, continues=continues)
    last = tokenizer.token_bytes(ids[-1]) if ids else b""
    if last == b" ":
        return ids[:-1], " "
    if last.decode(errors="replace") in tokenizer.marker_ids:  # some tokenizers add a space there
        word = tokenizer.encode_rendered(last.decode() + "a")[1:]
        return ids, " " if b"".join(map(tokenizer.token_bytes, word)) == b" a" else ""
    return ids, ""


def _after_space(tokenizer: Tokenizer, ids: "array[int]") -> "array[int]":
    """The ids of the same text with a space before it. Only those of its first word change."""
    parts = [tokenizer.token_bytes(each) for each in ids[: _FIRST_WORD + 4]]
    end = next(
        (
            at
            for at, part in enumerate(parts)
            # A long word is cut where a character starts, which no continuation byte does.
            if (at and part[:1].isspace()) or (at >= _FIRST_WORD and part[:1] and part[0] >> 6 != 2)
        ),
        len(parts),
    )
    word = b"".join(parts[:end]).decode(errors="replace")
    return tokenizer.encode(f" {word}", continues=True) + ids[end:]
