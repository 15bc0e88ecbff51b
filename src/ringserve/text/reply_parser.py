"""Sorts a reply into content, reasoning and tool calls as it is generated."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ringserve.errors import OverloadedError
from ringserve.text.call_reader import CallReader
from ringserve.text.cursor import MAX_HELD, Cursor, Cut, Mismatch, Reading
from ringserve.text.events import CallArguments, CallStart, Content, Event, Reasoning, ToolCall
from ringserve.text.formats import CallFormat, ReasoningFormat, pieces
from ringserve.text.json_schema import Schema
from ringserve.text.saved import SavedParser

MAX_PADDING = 8  # whitespace characters before a tag that count as part of it
_REREAD = 64  # a longer mismatch is not searched again for a call, which bounds the work
_ANYTHING = re.compile(".+", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """What a reply may hold besides content."""

    calls: Sequence[CallFormat] = ()
    tools: Mapping[str, Schema] = field(default_factory=dict)  # each name's parameters
    most_calls: int | None = None  # later ones are dropped, markup and all
    only_calls: bool = False  # a grammar allows no content
    stream_calls: bool = False  # CallStart and CallArguments come before each ToolCall
    reasoning: Sequence[ReasoningFormat] = ()
    opened: ReasoningFormat | None = None  # by the prompt


class ReplyParser:
    """Text that starts as a call and turns out to be none is content, unless it was streamed."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self._cursor = Cursor()
        self._scanner = _Scanner(self._cursor, syntax)
        self._reading = self._scanner.read()
        self._at_rest = self._scanner.state()  # when it last held no text
        self._since_rest: list[str] = []

    @property
    def open_block(self) -> ReasoningFormat | None:
        """The reasoning that the text so far ends inside, if any."""
        return self._scanner.block

    def push(self, text: str) -> list[Event]:
        self._cursor.feed(text)
        next(self._reading, None)
        if self._scanner.is_between_steps:
            self._at_rest, self._since_rest = self._scanner.state(), []
        elif len(self._since_rest) < MAX_HELD:
            self._since_rest.append(text)
        events, self._scanner.events = self._scanner.events, []
        return _joined(events)

    def flush(self, cut: bool = False) -> list[Event]:
        """What was held back, once the reply has ended. If it was `cut` in a call, that is lost."""
        self._cursor.ended, self._cursor.cut = True, cut
        return self.push("")

    def save(self) -> SavedParser:
        if len(self._since_rest) == MAX_HELD:
            raise OverloadedError("The reply is inside markup that is too long to move. Cancel it.")
        return SavedParser(*self._at_rest, self._since_rest[:])

    def restore(self, saved: SavedParser) -> None:
        """For a parser that has read nothing yet."""
        self._scanner.restore(saved)
        self._at_rest = self._scanner.state()
        for text in saved.since:
            self.push(text)


class _Scanner:
    """It is apart from its generator so that no reference cycle keeps a reply's text alive."""

    def __init__(self, cursor: Cursor, syntax: ReplySyntax) -> None:
        self.events: list[Event] = []
        self.block = syntax.opened  # the reasoning that is open
        self.is_between_steps = False
        self._cursor = cursor
        self._syntax = syntax
        self._may_open = True  # reasoning opens only where nothing has been said yet
        self._calls = 0
        self._in_calls = False  # the held text follows a call, or has begun one
        self._markup = [text for block in syntax.reasoning for text in block.markup]
        tags = [tag for block in syntax.reasoning for tag in (block.opening, block.closing)]
        starts = [*tags, *self._markup, *(form.trigger for form in syntax.calls)]
        self._initials = {text[0] for text in starts}
        self._plain = re.compile(rf"[^\s{re.escape(''.join(sorted(self._initials)))}]+")

    def state(self) -> tuple[str | None, bool, int, bool]:
        block = None if self.block is None else self.block.opening
        return block, self._may_open, self._calls, self.is_between_steps

    def restore(self, saved: SavedParser) -> None:
        blocks = filter(None, (self.block, *self._syntax.reasoning))
        self.block = next((each for each in blocks if each.opening == saved.block), None)
        self._may_open, self._calls = saved.may_open, saved.calls
        self.is_between_steps = saved.is_between_steps

    def read(self) -> Reading[None]:
        cursor = self._cursor
        try:
            if self.block is not None and not self.is_between_steps:
                yield from self._skip_after(self.block.opening)
            self.is_between_steps = True
            while (yield from cursor.peek()):
                self.is_between_steps = False
                yield from self._step()
                self.is_between_steps = True
        except Cut:
            held = cursor.settle()
            if self.block is not None or not self._was_markup(held.strip()):
                self._say(held)

    def _step(self) -> Reading[None]:
        """Read the markup that comes next, or else some plain text."""
        cursor, syntax = self._cursor, self._syntax
        may_reason = syntax.reasoning and (self._may_open or self.block)
        if not (may_reason or self._markup or syntax.calls):
            cursor.take_available(_ANYTHING)
        elif (yield from cursor.skip_space(MAX_PADDING)) in self._initials:
            padding = cursor.held
            with contextlib.suppress(Mismatch):
                if (yield from self._reasoning_tag()) or (yield from self._any_calls()):
                    return
            cursor.held = max(cursor.held, padding + 1)
            cursor.take_available(self._plain)
        elif not cursor.take_available(self._plain):
            cursor.held = 1  # the rest of this whitespace may stand before a tag
        self._say(cursor.settle())

    def _reasoning_tag(self) -> Reading[bool]:
        # Each tag that may come next, with the block that is open after it.
        tags: list[tuple[str, ReasoningFormat | None]] = []
        if self.block is not None:
            tags.append((self.block.closing, None))
        if self._may_open:
            tags += [(block.opening, self.block or block) for block in self._syntax.reasoning]
        if self.block is None:
            tags += [(markup, None) for markup in self._markup]
        for tag, block in tags:
            if (yield from self._cursor.accept(tag)):
                self._cursor.settle()
                self._may_open |= self.block is not None and block is None
                self.block = block
                yield from self._skip_after(tag)
                return True
        return False

    def _skip_after(self, tag: str) -> Reading[None]:
        yield from self._skip("\n " if tag.endswith(" ") else "\n")

    def _skip(self, characters: str) -> Reading[None]:
        while (yield from self._cursor.take_while(characters.__contains__, 1)):
            self._cursor.settle()

    def _any_calls(self) -> Reading[bool]:
        """Try each format. On failure, the cursor is after what need not be read again."""
        cursor, furthest = self._cursor, 0
        for form in self._syntax.calls:
            cursor.held = 0
            try:
                yield from (
                    self._last_calls(form, self.block) if self.block else self._calls_in(form)
                )
            except Mismatch:
                self._in_calls = False
                # A call that was only begun in a thought must not hide the end of the reasoning.
                text = cursor.held_text
                text = text.partition(self.block.closing)[0] if self.block else text
                furthest = max(furthest, len(text.rstrip()))
            else:
                return True
        cursor.held = furthest if furthest > _REREAD else 0
        return False

    def _calls_in(self, form: CallFormat) -> Reading[None]:
        cursor, hidden = self._cursor, self._syntax.most_calls == 0
        # Markup that is to be hidden goes even if it names no tool.
        tools = None if hidden and form.is_tagged else self._syntax.tools
        reader, calls_before = CallReader(cursor, form, tools, self._emit), self._calls
        try:
            yield from reader.read(cursor.settle)
        except Mismatch:
            is_markup = reader.inside_call or (form.is_tagged and cursor.held_text.strip())
            if (reader.inside_call and self._syntax.stream_calls) or (hidden and is_markup):
                yield from self._skip_rest(form)
            elif reader.inside_call and self._calls > calls_before:
                self._say(cursor.settle())
            elif self._calls == calls_before:
                raise
        self._may_open = self._in_calls = False
        cursor.settle()
        yield from self._skip(" \t\r\n")

    def _skip_rest(self, form: CallFormat) -> Reading[None]:
        """Drop what is left of a malformed call: up to its closing tag, or else everything."""
        cursor, last = self._cursor, form.closing or form.call[-1]
        end = pieces(last)[-1] if isinstance(last, str) and last.endswith(">") else None
        cursor.settle()
        while (yield from cursor.peek()) and not (end and (yield from cursor.accept_exactly(end))):
            cursor.held = 1
            cursor.settle()

    def _last_calls(self, form: CallFormat, block: ReasoningFormat) -> Reading[None]:
        """Calls inside reasoning are only thoughts, unless the reply ends with them."""
        events: list[Event] = []
        yield from CallReader(self._cursor, form, self._syntax.tools, events.append).read()
        if (yield from self._cursor.skip_space()) or block.closing in self._cursor.held_text:
            raise Mismatch
        self._cursor.settle()
        for event in events:
            self._emit(event)

    def _emit(self, event: Event) -> None:
        most, is_whole = self._syntax.most_calls, isinstance(event, ToolCall)
        if (most is None or self._calls < most) and (is_whole or self._syntax.stream_calls):
            self.events.append(event)
        self._calls += is_whole
        self._in_calls = True

    def _was_markup(self, held: str) -> bool:
        """Whether text that could still have become a call or a tag is better dropped."""
        if self._in_calls or self._syntax.only_calls:
            return True
        return len(held) > (MAX_PADDING if held[:1].isalpha() else 1)

    def _say(self, text: str) -> None:
        self.events.append(Reasoning(text) if self.block else Content(text))
        self._may_open = False


def _joined(events: Iterable[Event]) -> list[Event]:
    """The events with each run of text as one."""
    result: list[Event] = []
    said = (each for each in events if isinstance(each, CallStart | ToolCall) or each.text)
    for _, run in groupby(said, key=type):
        first, *rest = run
        if isinstance(first, Content | Reasoning | CallArguments):
            texts = [each.text for each in rest if isinstance(each, type(first))]
            result.append(type(first)("".join([first.text, *texts])))
        else:
            result += [first, *rest]
    return result
