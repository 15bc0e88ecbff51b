"""Keeps a chat stream equal to the prompt that the same conversation would have over HTTP.

A template writes a reply differently once it is history: it drops the reasoning, and spells out
the calls in its own way. So when a turn opens after such replies, the stream goes back to the
first token that differs, and takes the template's tokens from there.
"""

import json
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace

from msgspec.structs import asdict

from ringserve.compare import shared_length
from ringserve.saved import restore_fields, save_fields
from ringserve.step import UNBOUNDED
from ringserve.text.detokenizer import Detokenizer
from ringserve.text.events import Content, Event, Reasoning, ToolCall
from ringserve.text.messages import Message
from ringserve.text.reply_parser import ReplyParser, ReplySyntax
from ringserve.text.saved import SavedLatestReply, SavedTurns
from ringserve.text.tokenizer import Tokenizer
from ringserve.text.transcript import Transcript

MAX_OPEN_CALLS = 128  # of the latest reply, whose results can be matched to their tools
_EVENTS: dict[str, Callable[..., Event]] = {
    kind.__name__: kind for kind in (Content, Reasoning, ToolCall)
}


class _Reply:
    """The latest generate. Each thing in it is noted with the number of tokens so far."""

    def __init__(self, tokenizer: Tokenizer, syntax: ReplySyntax) -> None:
        self.num_tokens = 0
        self.calls: deque[tuple[int, ToolCall]] = deque(maxlen=MAX_OPEN_CALLS)
        # Its reasoning is followed even where the client is sent it as content.
        self._parser = ReplyParser(syntax) if syntax.reasoning else None
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
        self._closing = syntax.opened.closing + syntax.opened.after if syntax.opened else ""
        self._reasoning = range(0, UNBOUNDED if syntax.opened else 0)

    @property
    def unclosed(self) -> str:
        """The tag that its reasoning lacks, if it stops inside that."""
        return self._closing if self.is_reasoning_at(self.num_tokens) and not self.calls else ""

    def is_reasoning_at(self, num_tokens: int) -> bool:
        return num_tokens in self._reasoning

    def add(self, token_id: int) -> None:
        self.num_tokens += 1
        if self._parser is None:
            return
        events = self._parser.push(self._detokenizer.push(token_id))
        if (block := self._parser.open_block) is not None:
            start = self._reasoning.start if self._reasoning else self.num_tokens
            self._reasoning, self._closing = range(start, UNBOUNDED), block.closing + block.after
        elif self.is_reasoning_at(self.num_tokens):
            self._reasoning = range(self._reasoning.start, self.num_tokens)
        if any(isinstance(event, Content) for event in events):
            self._parser = None

    def save(self) -> SavedLatestReply:
        parser = self._parser.save() if self._parser else None
        reasoning = self._reasoning.start, self._reasoning.stop
        return save_fields(SavedLatestReply, self, parser=parser, reasoning=reasoning)

    def restore(self, saved: SavedLatestReply) -> None:
        restore_fields(self, saved, "parser", "reasoning")
        self._reasoning = range(*saved.reasoning)
        if self._parser is None or saved.parser is None:
            self._parser = None
        else:
            self._parser.restore(saved.parser)


class Turns:
    """Holds the turns since a user last spoke, while they have at most `reach` tokens."""

    def __init__(self, transcript: Transcript, reach: int) -> None:
        self._transcript = transcript
        self._reach = reach
        self._reply: _Reply | None = None
        self._start: Transcript | None = None  # where the recent turns begin, if any are held
        self._tokens = array("i")  # the stream's, since then
        self._messages: list[Message] = []  # those turns, but for the latest reply
        self._events: list[tuple[int, Event]] = []  # of the latest reply

    @property
    def transcript(self) -> Transcript:
        if self._reply is None:
            return self._transcript
        calls = [(call.id, call.name) for _, call in self._reply.calls]
        return self._transcript.replied(calls, self._reply.unclosed)

    @property
    def are_held(self) -> bool:
        """Whether the stream may yet go back to where the recent turns begin."""
        return self._start is not None

    def start_reply(self, syntax: ReplySyntax) -> None:
        """A generate has begun, with the prompt that `transcript.reply` gives."""
        before = self.transcript
        self._messages = self._recent()
        if before.role != "assistant":
            self._start = self._start or before
        elif not before.finished:  # the reply continues an appended turn, and stays as it comes
            self._forget()
        prompt, self._transcript = before.reply()
        self._reply, self._events = _Reply(before.tokenizer, syntax), []
        self._extend(prompt)

    def add_to_reply(self, token_id: int | None, events: Sequence[Event]) -> None:
        """A token that went into the stream, if any, and what the client was told with it."""
        assert self._reply is not None
        if token_id is not None:
            self._reply.add(token_id)
            self._extend((token_id,))
        noted = [(self._reply.num_tokens, event) for event in events]
        self._reply.calls += [(at, event) for at, event in noted if isinstance(event, ToolCall)]
        if self._start is not None:
            self._events += noted

    def rewind(self, count: int) -> int:
        """Take back tokens of the reply, and say how many: all, if it would stop in reasoning."""
        reply = self._reply
        assert reply is not None
        if count and self._start is not None and reply.is_reasoning_at(reply.num_tokens - count):
            count = reply.num_tokens
        reply.num_tokens -= count
        while reply.calls and reply.calls[-1][0] > reply.num_tokens:
            reply.calls.pop()
        self._events = [(at, event) for at, event in self._events if at <= reply.num_tokens]
        del self._tokens[max(0, len(self._tokens) - count) :]
        return count

    def append(
        self,
        role: str,
        call_id: str | None,
        token_ids: "array[int]",
        *,
        is_text: bool,
        result: str | None = None,
        check: Callable[[int], object] = lambda num_tokens: None,
    ) -> "tuple[int, array[int], array[int]]":
        """Returns how many tokens to drop from the stream's end, a lead-in and the content.

        `result` is a tool's or an assistant's text, if it may be written again later.
        `check` hears the content's length, and may raise before anything has changed.
        """
        before, text_ids = self.transcript, token_ids if is_text else array("i")
        lead_in, content, after = before.append(role, call_id, text_ids)
        is_new_turn, recent, kept = not before.continues(role, call_id), self._recent(), None
        if is_new_turn and (glue := self._as_history(recent, after)) is not None:
            history, content, _ = before.append(role, call_id, text_ids, glue)
            kept = shared_length(self._tokens, history)
            lead_in = history[kept:]
        content = content if is_text else token_ids
        check(len(content))

        num_dropped = 0 if kept is None else len(self._tokens) - kept
        del self._tokens[len(self._tokens) - num_dropped :]
        self._transcript, self._messages, self._reply, self._events = after, recent, None, []
        if result is None:
            self._forget()
        elif self._start is None and is_new_turn and role == "assistant":
            self._start = before
        if result is not None and self._start is not None:
            if is_new_turn:
                call = {"tool_call_id": after.tool_call_id} if role == "tool" else {}
                recent.append({"role": role, "content": "", **call})
            recent[-1]["content"] += result
            self._extend(lead_in + content)
        return num_dropped, lead_in, content

    def save(self) -> SavedTurns:
        events = [(at, type(event).__name__, astuple(event)) for at, event in self._events]
        reply, messages = self._reply.save() if self._reply else None, json.dumps(self._messages)
        return save_fields(SavedTurns, self, reply=reply, messages=messages, events=events)

    def restore(self, saved: SavedTurns, syntax: ReplySyntax | None) -> None:
        """For a chat that has just opened. `syntax` is that of a generate under way."""
        opened = self._transcript
        self._transcript = replace(opened, **asdict(saved.transcript))
        self._start = replace(opened, **asdict(saved.start)) if saved.start else None
        self._tokens, self._messages = array("i", saved.tokens), json.loads(saved.messages)
        self._events = [(at, _EVENTS[kind](*fields)) for at, kind, fields in saved.events]
        if saved.reply is not None:
            self._reply = _Reply(opened.tokenizer, syntax or ReplySyntax())
            self._reply.restore(saved.reply)

    def _as_history(self, recent: list[Message], after: Transcript) -> str | None:
        """The template's text from the start of the recent turns, unless they are plain."""
        is_plain = after.glue.template.traits.reasoning_format is None and not any(
            each.keys() & {"tool_calls", "reasoning_content"} for each in recent
        )
        if self._start is None or is_plain:
            return None
        return self._start.glue_through(recent, after.role, after.tool_call_id)

    def _recent(self) -> list[Message]:
        """The recent turns, with each reply as a client would send it back."""
        if self._reply is None or self._start is None:
            return self._messages
        events = [event for _, event in self._events]
        content = "".join(each.text for each in events if isinstance(each, Content))
        message: Message = {"role": "assistant", "content": content}
        if reasoning := "".join(each.text for each in events if isinstance(each, Reasoning)):
            message["reasoning_content"] = reasoning
        elif content:
            message["content"] += self._reply.unclosed
        if calls := [_as_sent(each) for each in events if isinstance(each, ToolCall)]:
            message["tool_calls"] = calls
        return [*self._messages, message]

    def _extend(self, token_ids: Sequence[int]) -> None:
        if self._start is not None:
            self._tokens.extend(token_ids)
            if len(self._tokens) > self._reach:
                self._forget()

    def _forget(self) -> None:
        self._start, self._tokens, self._messages, self._events = None, array("i"), [], []


def _as_sent(call: ToolCall) -> Message:
    function = {"name": call.name, "arguments": json.loads(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}
