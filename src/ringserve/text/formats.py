"""How each family of models writes its tool calls and its reasoning.

One description drives the parser (`call_reader.py`), the grammar (`reply_grammar.py`) and the
detection from a chat template (`template_traits.py`). The grammar forces a description's text
exactly, while the parser takes any whitespace between its pieces.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache

PIECE = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\w+|\S")


class Slot(Enum):
    NAME = auto()
    ARGUMENTS = auto()  # a JSON object
    JSON_CALL = auto()  # both, as {"name": ..., "arguments": ...}
    CALL_ID = auto()  # nine letters and digits


@dataclass(frozen=True)
class Filler:
    """Text that models vary. The parser skips anything up to the next part."""

    text: str


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one at a time, and not as a JSON object."""

    before_key: str
    before_value: str
    after_value: str = ""
    separator: str = ""
    quote: str | None = None  # None where strings are bare, so that only the schema gives types
    sorts_keys: bool = False


Part = str | Slot | Filler | Pairs


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are `opening`, each `call` with `separator` in between, and `closing`."""

    call: tuple[Part, ...]
    opening: str = ""
    separator: str = "\n"
    closing: str = ""
    arguments_key: str = "arguments"
    # How its models' prompts introduce the tools. It tells the format of a template with no calls.
    tools_heading: str | None = None

    @property
    def literals(self) -> list[str]:
        """The fixed text of one call, in order."""
        texts = [self.opening]
        for part in self.call:
            if isinstance(part, Pairs):
                texts += [part.before_key, part.before_value, part.after_value]
            elif isinstance(part, str):
                texts.append(part)
        return [text for text in (*texts, self.closing) if text]

    @property
    def trigger(self) -> str:
        """The first piece of a call: a tag, a word or a bracket."""
        first = self.opening or self.call[0]
        return pieces(first)[0] if isinstance(first, str) else "{"

    @property
    def is_tagged(self) -> bool:
        """Whether a call is announced by more than a bracket, which prose has too."""
        return len(self.trigger) > 1

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """The text of calls, each a name and its arguments as JSON. Any `Pairs` are Python's."""
        texts = []
        for name, arguments in calls:
            quoted = json.dumps(name, ensure_ascii=False)
            values: dict[Part, str] = {
                Slot.NAME: name,
                Slot.ARGUMENTS: arguments,
                Slot.JSON_CALL: f'{{"name": {quoted}, "{self.arguments_key}": {arguments}}}',
            }
            for pairs in (part for part in self.call if isinstance(part, Pairs)):
                values[pairs] = pairs.separator.join(
                    f"{key}{pairs.before_value}{_python_literal(value)}"
                    for key, value in json.loads(arguments).items()
                )
            texts.append("".join(p if isinstance(p, str) else values.get(p, "") for p in self.call))
        return self.opening + self.separator.join(texts) + self.closing


@dataclass(frozen=True)
class ReasoningFormat:
    """A block at the start of a reply. The prompt may have opened it already."""

    opening: str
    closing: str
    after: str = ""  # between the block and the answer or the calls
    before_answer: str = ""  # which every answer has, and calls have not
    ignored: tuple[str, ...] = ()  # other markup that is no part of the answer

    @property
    def markup(self) -> list[str]:
        """All that is dropped from the answer."""
        return [text for text in (self.after, self.before_answer, *self.ignored) if text]


@cache
def pieces(literal: str) -> tuple[str, ...]:
    """A description's text as tags, words and punctuation, without its whitespace.

    Never pass users' text, which the cache would keep.
    """
    return tuple(PIECE.findall(literal))


def _python_literal(value: object) -> str:
    """Lists and objects stay JSON, as models of Python-style calls write them."""
    is_constant = value is None or isinstance(value, bool)
    return repr(value) if is_constant else json.dumps(value, ensure_ascii=False)


def _json_list(opening: str, closing: str = "") -> CallFormat:
    return CallFormat((Slot.JSON_CALL,), f"{opening}[", ", ", f"]{closing}")


def _glm(newline: str) -> CallFormat:
    pairs = Pairs("<arg_key>", f"</arg_key>{newline}<arg_value>", f"</arg_value>{newline}")
    return CallFormat(("<tool_call>", Slot.NAME, newline, pairs, "</tool_call>"), "", newline)


def _deepseek(*call: Part, separator: str) -> CallFormat:
    parts = ("<｜tool▁call▁begin｜>", *call, "<｜tool▁call▁end｜>")
    return CallFormat(parts, "<｜tool▁calls▁begin｜>", separator, "<｜tool▁calls▁end｜>")


def _harmony(header: str, filler: str) -> CallFormat:
    return CallFormat((header, Slot.NAME, Filler(filler), "<|message|>", Slot.ARGUMENTS))


HERMES = CallFormat(("<tool_call>\n", Slot.JSON_CALL, "\n</tool_call>"))
BARE_JSON = CallFormat((Slot.JSON_CALL,), separator="; ", arguments_key="parameters")
# What models write in their own format's place, when they want to call and may not.
STRAY_CALLS = (BARE_JSON, CallFormat(("<tool_response>", Slot.JSON_CALL, "</tool_response>")))
PHI4_MINI = _json_list("<|tool_call|>", "<|/tool_call|>")
_PYTHONIC = CallFormat(
    (Slot.NAME, "(", Pairs("", "=", separator=", ", quote='"'), ")"), "[", ", ", "]"
)
_QWEN_PAIRS = Pairs("<parameter=", ">\n", "\n</parameter>\n")
_GEMMA_PAIRS = Pairs("", ":", separator=",", quote='<|"|>', sorts_keys=True)

# By vLLM's names. The parser reads every variant of a name. The grammar writes the one that the
# chat template shows, or else the first.
CALL_FORMATS: dict[str, tuple[CallFormat, ...]] = {
    "hermes": (HERMES,),
    "qwen3_coder": (
        CallFormat(
            ("<tool_call>\n<function=", Slot.NAME, ">\n", _QWEN_PAIRS, "</function>\n</tool_call>")
        ),
        CallFormat(("<function=", Slot.NAME, ">\n", _QWEN_PAIRS, "</function>\n</tool_call>")),
    ),
    "glm45": (_glm("\n"), _glm("")),
    "mistral": (
        _json_list("[TOOL_CALLS] "),
        _json_list("[TOOL_CALLS]"),
        CallFormat(
            ("[TOOL_CALLS]", Slot.NAME, "[CALL_ID]", Slot.CALL_ID, "[ARGS]", Slot.ARGUMENTS), "", ""
        ),
        CallFormat(("[TOOL_CALLS]", Slot.NAME, "[ARGS]", Slot.ARGUMENTS), "", ""),
        CallFormat(("[TOOL_CALLS]", Slot.NAME, Slot.ARGUMENTS), "", ""),
    ),
    "granite": (_json_list("<|tool_call|>"), _json_list("<tool_call>"), _json_list("")),
    "phi4_mini_json": (_json_list("functools"), PHI4_MINI),
    "gemma4": (
        CallFormat(("<|tool_call>call:", Slot.NAME, "{", _GEMMA_PAIRS, "}<tool_call|>"), "", ""),
    ),
    "deepseek_v3": (
        _deepseek(
            "function<｜tool▁sep｜>",
            Slot.NAME,
            "\n```json\n",
            Slot.ARGUMENTS,
            "\n```",
            separator="\n",
        ),
    ),
    "deepseek_v31": (_deepseek(Slot.NAME, "<｜tool▁sep｜>", Slot.ARGUMENTS, separator=""),),
    "openai": (
        _harmony("<|channel|>commentary to=functions.", " <|constrain|>json"),
        _harmony("<|channel|>analysis to=functions.", " <|constrain|>json"),
        _harmony(" to=functions.", "<|channel|>commentary json"),
    ),
    "lfm2": (
        replace(
            _PYTHONIC,
            opening="<|tool_call_start|>[",
            closing="]<|tool_call_end|>",
            tools_heading="List of tools: ",
        ),
    ),
    "llama3_json": (BARE_JSON, replace(BARE_JSON, opening="<|python_tag|>")),
    "pythonic": (
        _PYTHONIC,
        replace(_PYTHONIC, opening="<|python_start|>[", closing="]<|python_end|>"),
        replace(_PYTHONIC, opening="<|python_tag|>["),
    ),
}
CALL_FORMATS |= {
    alias: CALL_FORMATS[name]
    for alias, name in {
        "qwen3_json": "hermes",
        "granite4": "hermes",
        "qwen3_xml": "qwen3_coder",
        "llama4_json": "llama3_json",
        "llama4_pythonic": "pythonic",
    }.items()
} | {"glm47": CALL_FORMATS["glm45"][::-1]}

THINK = ReasoningFormat("<think>", "</think>")

# In the order of detection: a template that mentions `<response>` mentions `<think>` too.
REASONING_FORMATS: dict[str, tuple[ReasoningFormat, ...]] = {
    "openai_gptoss": (
        ReasoningFormat(
            "<|channel|>analysis<|message|>",
            "<|end|>",
            after="<|start|>assistant",
            before_answer="<|channel|>final<|message|>",
            ignored=(
                "<|channel|>final <|constrain|>json<|message|>",
                "<|channel|>commentary<|message|>",
                "<|end|>",
                "<|call|>",
                "<|return|>",
            ),
        ),
    ),
    "granite": (
        replace(THINK, ignored=("<response>", "</response>")),
        ReasoningFormat("Here is my thought process: ", "Here is my response: "),
        ReasoningFormat("Here's my thought process: ", "Here's my response: "),
    ),
    "gemma4": (ReasoningFormat("<|channel>thought", "<channel|>"),),
    "mistral": (ReasoningFormat("[THINK]", "[/THINK]"),),
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47"), (THINK,)),
}


def tags_of(calls: Iterable[CallFormat], reasoning: Iterable[ReasoningFormat]) -> set[str]:
    """The tags in these formats. A tokenizer may have a token for any of them."""
    texts = []
    for form in calls:
        texts += form.literals
        texts += [part.quote or "" for part in form.call if isinstance(part, Pairs)]
    for block in reasoning:
        texts += [block.opening, block.closing, *block.markup]
    return {piece for text in texts for piece in pieces(text) if piece[0] in "<[" and piece[1:]}


ALL_TAGS = tags_of(
    (form for variants in CALL_FORMATS.values() for form in variants),
    (block for variants in REASONING_FORMATS.values() for block in variants),
)
