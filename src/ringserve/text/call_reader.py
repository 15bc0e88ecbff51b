"""Reads tool calls in any format that `formats.py` can describe."""

import secrets
import string
from collections.abc import Callable, Mapping

from ringserve.text.cursor import Cursor, Mismatch, Reading
from ringserve.text.events import CallArguments, CallStart, Event, ToolCall
from ringserve.text.formats import CallFormat, Filler, Pairs, Part, Slot, pieces
from ringserve.text.json_schema import Schema, alternatives, properties_of
from ringserve.text.tools import MAX_NAME, NAME
from ringserve.text.values import ValueReader, decoded, to_json

_MAX_FILLER = 64  # characters
_ARGUMENTS_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENTS_KEYS)


class CallReader:
    """Reads one run of calls, and emits each call's start, its arguments and then the whole.

    `tools` has the schema of each tool that may be called. None allows any name.
    """

    def __init__(
        self,
        cursor: Cursor,
        form: CallFormat,
        tools: Mapping[str, Schema] | None,
        emit: Callable[[Event], object],
    ) -> None:
        self._cursor = cursor
        self._form = form
        self._tools = tools
        self._emit = emit
        self._name: str | None = None
        self._id: str | None = None
        self._arguments: list[str] = []
        self._completed = False

    @property
    def inside_call(self) -> bool:
        """Whether a call has been started and not completed."""
        return self._id is not None and not self._completed

    def read(self, passed: Callable[[], object] = lambda: None) -> Reading[None]:
        """Read all the calls that come next. `passed` hears when the text so far is used up."""
        cursor, form = self._cursor, self._form
        yield from cursor.expect(form.opening)
        yield from self._call()
        while True:
            passed()
            if not (pieces(form.separator) and (yield from cursor.accept(form.separator))):
                yield from cursor.accept(",")
            before = cursor.held
            try:
                yield from self._call()
            except Mismatch:
                if self._id is not None:
                    raise
                cursor.held = before
                break
        yield from self._closing(form.closing)
        passed()

    def _call(self) -> Reading[None]:
        """A call counts once its arguments are whole, as models often leave out closing tags."""
        self._name, self._id, self._arguments, self._completed = None, None, [], False
        parts = self._form.call
        for part, following in zip(parts, (*parts[1:], ""), strict=True):
            if self._completed:
                yield from self._closing(str(part))
            else:
                yield from self._part(part, following if isinstance(following, str) else "")

    def _part(self, part: Part, following: str) -> Reading[None]:
        cursor = self._cursor
        match part:
            case str():
                yield from cursor.expect(part)
            case Slot.NAME:
                yield from cursor.skip_space()
                yield from self._read_name()
            case Slot.CALL_ID | Filler():
                limit = cursor.held + _MAX_FILLER
                while not (yield from self._comes_next(following)):
                    yield from cursor.take()
                    if cursor.held > limit:
                        raise Mismatch
            case Slot.ARGUMENTS:
                yield from self._json_arguments()
                self._complete()
            case Slot.JSON_CALL:
                yield from self._json_call()
            case Pairs():
                yield from self._pairs(part, following)
                self._complete()

    def _read_name(self) -> Reading[None]:
        """It fails as soon as no tool's name starts so, which keeps prose from being held up."""
        name = ""
        while NAME.fullmatch((yield from self._cursor.peek())) and len(name) < MAX_NAME:
            name += yield from self._cursor.take()
            if self._tools is not None and not any(each.startswith(name) for each in self._tools):
                raise Mismatch
        if not name or (self._tools is not None and name not in self._tools):
            raise Mismatch
        self._name = name

    def _json_call(self) -> Reading[None]:
        """An object with the name and the arguments in any order, and perhaps other fields."""
        cursor = self._cursor
        ignoring = ValueReader(cursor, lambda text: None)
        yield from cursor.expect("{")
        while True:
            if (yield from cursor.skip_space()) not in ('"', "'"):
                raise Mismatch
            key = yield from ignoring.key(":")
            if key == "name" and self._name is None:
                yield from cursor.skip_space()
                quote = yield from cursor.take()
                yield from self._read_name()
                yield from cursor.expect(quote if quote in "\"'" else '"')
            elif key in _ARGUMENTS_KEYS and not self._arguments:
                yield from self._json_arguments()
            elif key in _CALL_KEYS or self._completed:
                yield from ignoring.value()
            else:
                raise Mismatch
            if self._name is not None and self._arguments and not self._completed:
                self._complete()
            if not (yield from cursor.accept(",")):
                break
        if not (yield from cursor.accept("}")) and not self._completed:
            raise Mismatch
        if not self._completed:
            self._write("{}")
            self._complete()

    def _json_arguments(self) -> Reading[None]:
        if (yield from self._cursor.skip_space()) == "{":
            yield from ValueReader(self._cursor, self._write).value()
            return
        # Some models put the object in a string, as OpenAI's API does.
        parts: list[str] = []
        yield from ValueReader(self._cursor, parts.append).value()
        text = decoded("".join(parts))
        arguments = decoded(text) if isinstance(text, str) else None
        if not isinstance(arguments, dict):
            raise Mismatch
        self._write(to_json(arguments))

    def _pairs(self, pairs: Pairs, following: str) -> Reading[None]:
        cursor = self._cursor
        values = ValueReader(cursor, self._write, pairs.quote)
        schema = (self._tools or {}).get(self._name or "", {})
        properties, separator = properties_of(schema), "{"
        while not (yield from self._ends_pairs(following)):
            yield from cursor.expect(pairs.before_key)
            key = yield from values.key(pairs.before_value)
            self._write(f"{separator}{to_json(key)}: ")
            separator = ", "
            if pairs.quote is None:
                choices = alternatives(properties.get(key, {}), schema)
                yield from values.bare_value(pairs.after_value, choices)
            else:
                yield from values.value()
            yield from cursor.accept(pairs.separator)
        self._write("}" if self._arguments else "{}")

    def _ends_pairs(self, following: str) -> Reading[bool]:
        for piece in pieces(following):
            if (yield from self._comes_next(piece)):
                return True
        return not (yield from self._cursor.skip_space())

    def _comes_next(self, literal: str) -> Reading[bool]:
        before = self._cursor.held
        found = yield from self._cursor.accept(literal)
        self._cursor.held = before
        return found

    def _closing(self, literal: str) -> Reading[None]:
        for piece in pieces(literal):
            yield from self._cursor.accept(piece)

    def _write(self, text: str) -> None:
        """Arguments that come before the name wait for it."""
        self._arguments.append(text)
        if self._id is not None:
            self._emit(CallArguments(text))
        elif self._name is not None:
            # Nine letters and digits, since Mistral's templates take no other id back.
            alphabet = string.ascii_letters + string.digits
            self._id = "".join(secrets.choice(alphabet) for _ in range(9))
            self._emit(CallStart(self._id, self._name))
            self._emit(CallArguments("".join(self._arguments)))

    def _complete(self) -> None:
        self._write("")
        arguments = "".join(self._arguments)
        if self._name is None or self._id is None or not isinstance(decoded(arguments), dict):
            raise Mismatch
        self._completed = True
        self._emit(ToolCall(self._id, self._name, arguments))
