"""Translates a schema's `pattern` from JavaScript's or Python's dialect to llguidance's."""

import re
from collections.abc import Iterable

_TOKEN = re.compile(
    r"""\\[pPu]\{[^}]*\} | \\[\s\S]                  # an escape
      | \[\^\] | \[\^?\]?(?:\\[\s\S]|[^\]\\])*+\]?    # a class
      | \(\?<?[=!]                                    # a look-around
      | \{\d+(?:,\d*)?\} | [\s\S]""",
    re.VERBOSE,
)
_SYNTAX = re.compile(r"[\x00-\x1f\\/.+*?()|\[\]{}^$]")  # what a pattern must escape
_BACK_REFERENCE = re.compile(r"\\[1-9k]")
_IN_CLASS = re.compile(r"\\[\s\S]|[\[&~]")  # llguidance has nested classes and set operations
# Pydantic's Decimal starts with one of these: "not only signs and points".
_NOT_ONLY = re.compile(r"\^?\[([^\]^]+)\]\*\$")
_SPELLINGS = {
    "[^]": r"[\s\S]",
    "{": r"\{",
    r"\A": "^",
    r"\Z": "$",
    r"\0": r"\x00",
    r"\<": "<",
    r"\>": ">",
}


def translate(pattern: str) -> tuple[list[str], bool]:
    """Patterns that every match of `pattern` matches too, and whether the converse holds.

    A look-ahead at the start becomes a pattern of its own. Other assertions are left out.
    """
    tokens = _TOKEN.findall(pattern)
    if any(map(_BACK_REFERENCE.fullmatch, tokens)):
        return [], False
    kept: list[str] = []
    others, exact, at = [], True, 0
    has_branches = _group_end(tokens, 0, "|") < len(tokens)
    while at < len(tokens):
        token, at = tokens[at], at + 1
        if token in (r"\b", r"\B"):
            exact = False
        elif token.startswith("(?"):
            end = _group_end(tokens, at)
            inner, at = tokens[at:end], end + 1
            leads = kept == ["^"] and not has_branches
            if leads and token == "(?=" and not any(map(_is_assertion, inner)):
                others.append(f"^(?:{''.join(map(_respelled, inner))})")
            elif leads and token == "(?!" and (only := _NOT_ONLY.fullmatch("".join(inner))):
                others.append(_respelled(f"[^{only[1]}]"))
            else:
                exact = False
        else:
            kept.append(_respelled(token))
    return ["".join(kept), *others], exact


def any_of(texts: Iterable[str]) -> str:
    """A pattern for exactly these texts, which may also stand between Lark's slashes."""
    escaped = (_SYNTAX.sub(lambda match: f"\\x{ord(match[0]):02x}", text) for text in texts)
    return f"({'|'.join(escaped)})"


def is_balanced(pattern: str) -> bool:
    """Whether its groups and classes are all closed, which is what most invalid patterns lack."""
    tokens = _TOKEN.findall(pattern)
    is_open = any(token[0] == "[" and token[-1] != "]" for token in tokens)
    return not is_open and _group_end([*tokens, ")", ""], 0) == len(tokens)


def _group_end(tokens: list[str], start: int, closing: str = ")") -> int:
    """Where `closing` next stands outside any inner group, or the number of tokens."""
    depth = 0
    for at in range(start, len(tokens)):
        if tokens[at] == closing and not depth:
            return at
        depth += tokens[at].startswith("(") - (tokens[at] == ")")
    return len(tokens)


def _is_assertion(token: str) -> bool:
    return token.startswith("(?") or token in ("^", r"\b", r"\B")


def _respelled(token: str) -> str:
    if token in _SPELLINGS or not token.startswith("["):
        return _SPELLINGS.get(token, token)
    return "[" + _IN_CLASS.sub(lambda m: m[0] if m[0][1:] else "\\" + m[0], token[1:])
