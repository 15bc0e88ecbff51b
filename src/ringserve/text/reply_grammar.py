"""Writes the grammar of a whole reply: its reasoning, and then an answer or tool calls."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ringserve.text import lark
from ringserve.text.enforceable import enforceable
from ringserve.text.formats import PIECE, CallFormat, Filler, Pairs, Part, ReasoningFormat, Slot
from ringserve.text.json_schema import (
    Schema,
    alternatives,
    is_plain_string,
    is_pointer,
    listed_values,
    properties_of,
    required_of,
)
from ringserve.text.values import BARE_KEY, to_json

_ANY_TEXT = "/(?s:.*)/"
_SINGLE_QUOTED = r"""/'([^'\\\n]|\\['"\\nrt])*'/"""
_MAX_NESTING = 8  # of values in a format's own syntax; deeper ones are written as JSON
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ROOT_KEYWORDS = {"$schema", "$id", "$defs", "definitions"}


class ReplyGrammar:
    """A method adds the rules that it needs, and returns the right-hand side that uses them."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.unenforced: list[str] = []
        self._marker_ids = marker_ids
        self._lines: list[str] = []
        self._size = 0
        self._free_texts: dict[str, str] = {}
        self._owner = ""  # of the rules that are being written

    def source(
        self, block: ReasoningFormat | None, opened: bool, answer: str | None, calls: str | None
    ) -> str:
        """The whole grammar: the reasoning, which the prompt may have opened, and then either."""
        if block is not None and answer is not None:
            answer = f"{self.text(block.before_answer)} {answer}"
        reasoning = "" if block is None else self._reasoning(block, opened)
        start = f"start: {reasoning} ({' | '.join(filter(None, (answer, calls)))})"
        return "\n".join([start, *self._lines])

    def text(self, literal: str) -> str:
        """A format's text, with the model's own token for each tag that has one."""
        tags = [re.escape(piece) for piece in PIECE.findall(literal) if piece in self._marker_ids]
        parts = re.split(f"({'|'.join(tags)})", literal) if tags else [literal]
        return " ".join(
            f"<[{self._marker_ids[part]}]>" if part in self._marker_ids else lark.literal(part)
            for part in parts
            if part
        )

    def rule(self, expansion: str, attributes: str = "") -> str:
        name, self._size = f"rule_{len(self._lines)}", self._size + len(expansion) + 16
        if self._size > lark.MAX_GRAMMAR_BYTES:  # nested unions can multiply
            raise lark.refusal(
                f"{self._owner or 'The schema'} takes the grammar beyond {lark.MAX_GRAMMAR_BYTES} "
                "bytes. Send fewer tools, or simpler schemas."
            )
        self._lines += [lark.owner_comment(self._owner)] if self._owner else []
        self._lines.append(f"{name}{attributes}: {expansion}")
        return name

    def _reasoning(self, block: ReasoningFormat, opened: bool) -> str:
        after = self.text(block.after) or r"/\n{1,2}/?"
        rest = f"{self._text_through(block.closing)} {after}"
        lead = "" if block.after else r'"\n"?'  # GLM starts its reply with a newline
        return rest if opened else f"({lead} {self.text(block.opening)} {rest})?"

    @staticmethod
    def prose(forms: Iterable[CallFormat]) -> str:
        """Free text that does not start as a call does. It holds no marker's token."""
        initials = {form.trigger[0] for form in forms if not form.trigger.isalpha()}
        barred = "".join(f"\\x{ord(each):02x}" for each in sorted(initials))
        return rf"/\s{{0,8}}[^\s{barred}](?s:.*)/?"

    def calls(self, form: CallFormat, tools: Mapping[str, Schema], most: int) -> str:
        call = self.rule(" | ".join(self._call(form, *tool) for tool in tools.items()))
        more = f"({self.text(form.separator)} {call}){{0,{most - 1}}}" if most > 1 else ""
        return f"{self.text(form.opening)} {call} {more} {self.text(form.closing)}"

    def _call(self, form: CallFormat, name: str, parameters: Schema) -> str:
        self._owner = f"Tool {name}"
        schema, unenforced = enforceable(_closed(parameters), self._owner, "tools")
        self.unenforced += unenforced
        parts: list[Part] = []
        for part in form.call:
            head = f'{{"name": "{name}", "{form.arguments_key}": '
            parts += [head, Slot.ARGUMENTS, "}"] if part is Slot.JSON_CALL else [part]
        # Neighbouring texts are joined, so that no tool's name is a whole lexeme and a prefix too.
        expansion, text = [], ""
        for part in parts:
            if isinstance(part, str | Filler) or part is Slot.NAME:
                text += part if isinstance(part, str) else getattr(part, "text", name)
                continue
            expansion.append(self.text(text))
            text = ""
            if isinstance(part, Pairs):
                expansion.append(self._arguments(part, schema))
            else:
                is_id = part is Slot.CALL_ID
                expansion.append("/[A-Za-z0-9]{9}/" if is_id else self._json(schema, schema))
        rule = self.rule(" ".join([*expansion, self.text(text)]))
        self._owner = ""
        return rule

    def _arguments(self, pairs: Pairs, root: Schema) -> str:
        choices = alternatives(root, root)
        if not all(each.keys() - _ROOT_KEYWORDS <= _OBJECT_KEYWORDS for each in choices):
            self.unenforced.append(f"{self._owner}: only its listed properties are enforced.")
        return f"({' | '.join(self._pairs(pairs, each, root, 0) for each in choices)})"

    def _pairs(self, pairs: Pairs, schema: Schema, root: Schema, depth: int) -> str:
        """The listed properties in order, or any keys if the schema lists none."""
        separator, values = self.text(pairs.separator), schema.get("additionalProperties", True)
        required = required_of(schema)
        listed = properties_of(schema)
        listed |= {name: values for name in sorted(required) if name not in listed}
        if not listed and values is not False:
            key = f"{self.text(pairs.before_key)} /[A-Za-z_][A-Za-z0-9_]{{0,63}}/"
            value = self._value(pairs, values, root, depth)
            pair = self.rule(f"{key} {self.text(pairs.before_value)} {value}")
            return f"({pair} ({separator} {pair})*)?"
        # Built from the end: `first` is all that may start the list, `later` what may follow.
        first = later = '""'
        for name in reversed(sorted(listed, key=str.lower) if pairs.sorts_keys else listed):
            if listed[name] is False:
                continue
            before, after = self.text(pairs.before_key), self.text(pairs.before_value)
            key = name if BARE_KEY.fullmatch(name) else to_json(name)
            if "<[" in before + after:
                head = f"{before} {lark.literal(key)} {after}"
            else:
                head = lark.literal(pairs.before_key + key + pairs.before_value)
            pair = self.rule(f"{head} {self._value(pairs, listed[name], root, depth)} {later}")
            first = pair if name in required else self.rule(f"{pair} | {first}")
            later = self.rule(f"{separator} {pair}" + ("" if name in required else f" | {later}"))
        return first

    def _value(self, pairs: Pairs, schema: Any, root: Schema, depth: int) -> str:
        """A value and `after_value`. The parser takes JSON anywhere, so that is the fallback."""
        if depth == _MAX_NESTING:
            return self._json(schema, root)
        choices = alternatives(schema, root) or [schema]
        if pairs.quote == '"':
            options = [self._json(schema, root), *filter(None, map(_python_scalar, choices))]
        elif pairs.quote is None:
            options = [self._bare(pairs.after_value, each, root) for each in choices]
        else:
            options = [self._quoted(pairs, each, root, depth) for each in choices]
        return self.rule(" | ".join(options))

    def _bare(self, after: str, schema: Schema, root: Schema) -> str:
        if is_plain_string(schema):
            tag = after.strip()
            return f"{self._text_through(tag)} {self.text(after.partition(tag)[2])}"
        words = _words(schema)
        value = self._json(schema, root) if words is None else lark.one_of(words)
        return f"{value} {self.text(after)}"

    def _quoted(self, pairs: Pairs, schema: Schema, root: Schema, depth: int) -> str:
        quote, kind = self.text(pairs.quote or ""), schema.get("type")
        if kind == "string" and is_plain_string(schema):
            return f"{quote} {self._text_through(pairs.quote or '')}"
        if (words := _words(schema)) is not None:
            return f"{quote} {lark.one_of(words)} {quote}"
        is_recursive = "$ref" in json.dumps(schema)  # spelled out, it could grow without bound
        if kind == "array" and schema.keys() == {"type", "items"} and not is_recursive:
            item = self._value(pairs, schema["items"], root, depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind == "object" and schema.keys() <= _OBJECT_KEYWORDS and not is_recursive:
            return f'"{{" {self._pairs(pairs, schema, root, depth + 1)} "}}"'
        return self._json(schema, root)

    def _json(self, schema: Any, root: Schema) -> str:
        """A rule of its own, so that the schema's references resolve against the right root."""
        if not isinstance(schema, Mapping):
            schema = {}
        elif schema is not root and "$ref" in json.dumps(schema):
            inner = {key: value for key, value in root.items() if key not in ("$schema", "$id")}
            schema = _moved(schema) | {"$defs": {"root": _moved(inner)}}
        return self.rule(lark.json_expansion(schema))

    def _text_through(self, tag: str) -> str:
        """Any text, and the tag that ends it."""
        if tag not in self._free_texts:
            if tag in self._marker_ids:
                # It may not spell the tag in letters, or the parser would end the text there.
                name = f"TEXT_{len(self._free_texts)}"
                spelled = f"({_ANY_TEXT} {lark.literal(tag)} {_ANY_TEXT})"
                self._lines.append(f"{name}: {_ANY_TEXT} & ~{spelled}")
                self._free_texts[tag] = f"{name} {self.text(tag)}"
            else:
                self._free_texts[tag] = self.rule(f"{_ANY_TEXT} {lark.literal(tag)}", "[lazy]")
        return self._free_texts[tag]


def _closed(parameters: Schema) -> Schema:
    """A function takes no arguments but those that it lists, unless its schema says otherwise."""
    schema = {"type": "object", **(parameters or {"properties": {}})}
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = (
        isinstance(listed, Mapping)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    )
    return {"additionalProperties": False, **schema} if lists_all else schema


def _python_scalar(schema: Any) -> str | None:
    """Python's spelling of a string or a constant, which some models prefer to JSON's."""
    if not isinstance(schema, Mapping):
        return None
    if (words := _words(schema)) is not None:
        plain = [f"'{word}'" for word in words if word.isprintable() and "\\" not in word]
        return lark.one_of(plain) if plain else None
    if schema.get("type") == "string" and is_plain_string(schema):
        return _SINGLE_QUOTED
    constants = {"boolean": '("True" | "False")', "null": '"None"'}
    is_free = listed_values(schema) is None
    return constants.get(str(schema.get("type"))) if is_free else None


def _words(schema: Schema) -> list[str] | None:
    """The values of an enum, if all are strings that no parser could take for markup."""
    values = listed_values(schema)
    is_plain = values and all(
        isinstance(each, str) and not set(each) & set("<\"'") for each in values
    )
    return values if is_plain else None


def _moved(value: Any) -> Any:
    """A copy whose references point into `$defs/root`."""
    if isinstance(value, Mapping):
        return {
            key: f"#/$defs/root{each[1:]}" if key == "$ref" and is_pointer(each) else _moved(each)
            for key, each in value.items()
        }
    return [_moved(each) for each in value] if isinstance(value, list) else value
