"""Writes the forms that an output can be held to as rules in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ringserve.errors import RequestError
from ringserve.request import StructuredOutputsParams
from ringserve.text import patterns
from ringserve.text.enforceable import enforceable
from ringserve.text.tools import NAME

MAX_GRAMMAR_BYTES = 512 * 1024
MAX_CHOICES = 4096
# Translating GBNF takes time in proportion to its rules times its size.
MAX_GBNF_BYTES = 64 * 1024
MAX_GBNF_RULES = 1024

_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_OWNER = re.compile(f"# (Tool {NAME.pattern})", re.ASCII)
_JSON_OPTIONS = {
    # With free whitespace, a small model may pad until it runs out of tokens.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}


def grammar_source(form: StructuredOutputsParams) -> str:
    """A whole grammar."""
    return _own_grammar(form.grammar) if _kind(form) == "grammar" else f"start: {expansion(form)}"


def expansion(form: StructuredOutputsParams) -> str:
    """The right-hand side of a rule."""
    match _kind(form):
        case "json_object":
            return json_expansion({"type": "object"})
        case "json":
            return json_expansion(_enforceable(form)[0])
        case "regex":
            from llguidance import regex_to_lark

            return f"/{regex_to_lark(_checked(form.regex, 'regex'), 'dw')}/"
        case "choice":
            choices = form.choice
            if not isinstance(choices, list | tuple) or not 0 < len(choices) <= MAX_CHOICES:
                raise refusal(f"choice must be a list of 1 to {MAX_CHOICES} strings.")
            options = one_of(_checked(text, "Each choice") for text in choices)
            return _checked(options, "The list of choices")
        case _:
            return f"%lark {{\n{_own_grammar(form.grammar)}\n}}"


def unenforced(form: StructuredOutputsParams | None) -> list[str]:
    """A sentence for each constraint of the form's schema that its grammar lacks."""
    return _enforceable(form)[1] if form is not None and _kind(form) == "json" else []


def one_of(texts: Iterable[str]) -> str:
    """One lexeme for all. As many rules would overflow a row of the parser's table."""
    return f"/{patterns.any_of(texts)}/"


def owner_comment(owner: str) -> str:
    """A line that tells whose schema the next rule holds, for `owner_of`."""
    return f"# {owner}"


def owner_of(source: str, line: int) -> str | None:
    """The tool whose schema is on a line of a grammar, counted from 1."""
    match = _OWNER.fullmatch("".join(source.split("\n")[max(0, line - 2) : line - 1]))
    return match[1] if match else None


def json_expansion(schema: Mapping[str, Any]) -> str:
    try:
        text = json.dumps(
            {**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False, allow_nan=False
        )
    except (TypeError, ValueError, RecursionError):
        raise refusal("The schema must hold only JSON values, and not nest too deeply.") from None
    return "%json " + _checked(text, "The schema")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def refusal(message: str) -> RequestError:
    return RequestError(message, param="response_format")


def _kind(form: StructuredOutputsParams) -> str:
    kinds = [name for name, value in vars(form).items() if value is not None and value is not False]
    if len(kinds) != 1:
        raise refusal("Set exactly one of json, json_object, regex, choice and grammar.")
    return kinds[0]


def _enforceable(form: StructuredOutputsParams) -> tuple[Mapping[str, Any], list[str]]:
    schema = _read_schema(form.json)
    json_expansion(schema)  # one that is too large is refused before it is walked
    return enforceable(schema, "The schema", "response_format")


def _read_schema(schema: Any) -> Mapping[str, Any]:
    if isinstance(schema, str):
        text = _checked(schema, "The schema")
        try:
            schema = json.loads(text)
        except (ValueError, RecursionError):
            raise refusal("The schema is not valid JSON.") from None
    if not isinstance(schema, Mapping):
        raise refusal("The schema must be a JSON object.")
    return schema


def _own_grammar(grammar: Any) -> str:
    """Lark as it stands, or GBNF translated."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    text = _checked(grammar, "grammar")
    if not _GBNF_ROOT.search(text):
        return text
    if len(text.encode()) > MAX_GBNF_BYTES or text.count("::=") > MAX_GBNF_RULES:
        raise refusal(
            f"A GBNF grammar may have {MAX_GBNF_RULES} rules and {MAX_GBNF_BYTES} bytes. "
            "Write a larger one in Lark."
        )
    try:
        return gbnf_to_lark(text)
    except Exception:  # it raises nothing narrower, and its message quotes the grammar
        raise refusal("The grammar is not valid GBNF.") from None


def _checked(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise refusal(f"{name} must be a string.")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise refusal(f"{name} holds half of a surrogate pair; send whole characters.") from None
    if size > MAX_GRAMMAR_BYTES:
        raise refusal(f"{name} takes {size} bytes; send at most {MAX_GRAMMAR_BYTES}.")
    return text
