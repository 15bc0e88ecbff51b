"""Decides what form a reply must take, and how it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ringserve.errors import RequestError, StartupError
from ringserve.request import SamplingParams, StructuredOutputsParams
from ringserve.text import lark
from ringserve.text.events import CallArguments, CallStart, Content, Event, Reasoning, ToolCall
from ringserve.text.formats import (
    BARE_JSON,
    CALL_FORMATS,
    REASONING_FORMATS,
    STRAY_CALLS,
    CallFormat,
    ReasoningFormat,
    pieces,
    tags_of,
)
from ringserve.text.reply_grammar import ReplyGrammar
from ringserve.text.reply_parser import ReplyParser, ReplySyntax
from ringserve.text.tokenizer import Tokenizer
from ringserve.text.tools import ToolMode, check_tools, read_tool_choice

__all__ = [
    "REASONING_PARSERS",
    "TOOL_PARSERS",
    "CallArguments",
    "CallStart",
    "Content",
    "Event",
    "Reasoning",
    "ReplyParser",
    "ReplyPlan",
    "ToolCall",
    "check_parsers",
    "check_tools",
    "plan_reply",
    "read_response_format",
]

TOOL_PARSERS = tuple(sorted(CALL_FORMATS))
REASONING_PARSERS = ("auto", *sorted(REASONING_FORMATS))
MAX_FORCED_CALLS = 16  # in one reply under a grammar
MAX_WARNINGS = 32  # for one reply
_PROMPT_END = 32  # tokens, which hold the tag that opens or closes the reasoning


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    structured_outputs: StructuredOutputsParams | None  # to sample under
    keep_special_tokens: bool  # the parser needs tags that are special tokens
    tool_mode: ToolMode
    syntax: ReplySyntax
    reasoning_syntax: ReplySyntax  # the model's reasoning, even if the client gets it as content
    warnings: tuple[str, ...]  # what the schemas ask for and the grammar cannot enforce

    @property
    def call_format(self) -> CallFormat | None:
        """The format that calls are expected in, if the reply is read for any."""
        return self.syntax.calls[0] if self.syntax.calls else None

    @property
    def reasoning(self) -> bool:
        """Whether the reply is read for reasoning."""
        return bool(self.syntax.reasoning)

    def apply(self, params: SamplingParams) -> SamplingParams:
        """The parameters to generate with."""
        return replace(
            params,
            structured_outputs=self.structured_outputs,
            skip_special_tokens=params.skip_special_tokens and not self.keep_special_tokens,
        )

    def parser(self) -> ReplyParser:
        """A parser for one choice."""
        return ReplyParser(self.syntax)


def plan_reply(
    tokenizer: Tokenizer,
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    response_format: Mapping[str, Any] | None = None,
    structured_outputs: StructuredOutputsParams | None = None,
    parallel_tool_calls: bool = True,
    tool_parser: str | None = None,
    reasoning_parser: str | None = None,
    prompt_token_ids: Sequence[int] = (),
    stream_calls: bool = False,
) -> ReplyPlan:
    """Check a request's tools and format, and plan its reply.

    Without a `tool_parser`, calls are read in the format that the chat template writes. A chat
    gives its prompt, whose end tells whether the template has opened or closed the reasoning.
    """
    form = read_response_format(response_format)
    if form is not None and structured_outputs is not None:
        raise lark.refusal("Set response_format or structured_outputs, not both.")
    form = form or structured_outputs
    offered = check_tools(tools)
    mode, allowed = read_tool_choice(tool_choice, offered)
    forced = mode in ("required", "named")
    blocks = _reasoning_formats(tokenizer, reasoning_parser, is_chat=bool(prompt_token_ids))
    # Dropping what looks like a call from a JSON answer would break the JSON.
    is_json = form is not None and (form.json is not None or form.json_object)
    reads_calls = offered and not (mode == "none" and is_json)
    functions = [tool["function"] for tool in allowed or offered]
    prompt_end = tokenizer.decode(prompt_token_ids[-_PROMPT_END:], skip_special_tokens=False)
    unparsed = _after_prompt(blocks or _reasoning_formats(tokenizer, "auto"), prompt_end)
    syntax = replace(
        _after_prompt(blocks, prompt_end),
        calls=_call_formats(tokenizer, tool_parser, mode) if reads_calls else (),
        tools={each["name"]: each.get("parameters") or {} for each in functions},
        most_calls={"none": 0, "named": 1}.get(mode, None if parallel_tool_calls else 1),
        only_calls=forced,
        stream_calls=stream_calls,
    )

    grammar = ReplyGrammar(tokenizer.marker_ids)
    warnings = [] if forced else lark.unenforced(form)
    answer, calls, thinking = None, None, syntax
    is_strict = mode == "auto" and any(each.get("strict") is True for each in functions)
    if (mode == "none" or is_strict) and syntax.calls and form is None:
        answer, thinking = grammar.prose(syntax.calls), unparsed
    elif form is not None and not forced and (syntax.reasoning or mode == "auto"):
        answer = grammar.rule(lark.expansion(form))
    if forced or (answer and mode == "auto"):
        calls = grammar.calls(syntax.calls[0], syntax.tools, _most_forced_calls(tokenizer, syntax))
        if is_strict and form is None and syntax.calls[0].trigger in tokenizer.marker_ids:
            answer = f"{answer} ({calls})?"  # prose cannot hold that token, so a call may follow it
    if answer or calls:
        block = thinking.opened or next(iter(thinking.reasoning), None)
        block = None if block is None or _is_closed(block, prompt_end) else block
        source = grammar.source(block, thinking.opened is not None, answer, calls)
        form = StructuredOutputsParams(grammar=source)

    tags = tags_of(syntax.calls, syntax.reasoning)
    return ReplyPlan(
        structured_outputs=form,
        keep_special_tokens=any(_is_special(tokenizer, tag) for tag in tags),
        tool_mode=mode,
        syntax=syntax,
        reasoning_syntax=unparsed,
        warnings=(*warnings, *grammar.unenforced)[:MAX_WARNINGS],
    )


def read_response_format(value: Mapping[str, Any] | None) -> StructuredOutputsParams | None:
    """OpenAI's `response_format`; None for free text."""
    kind = value.get("type") if isinstance(value, Mapping) else None
    if value is None or kind == "text":
        return None
    if kind == "json_object":
        return StructuredOutputsParams(json_object=True)
    if kind != "json_schema":
        raise lark.refusal("response_format.type must be text, json_object or json_schema.")
    named = value.get("json_schema")
    if not isinstance(named, Mapping) or not isinstance(named.get("schema"), dict):
        raise lark.refusal("response_format.json_schema.schema must be a JSON schema.")
    return StructuredOutputsParams(json=named["schema"])


def check_parsers(tool_parser: str | None, reasoning_parser: str | None) -> None:
    for flag, name, known in (
        ("--tool-call-parser", tool_parser, TOOL_PARSERS),
        ("--reasoning-parser", reasoning_parser, REASONING_PARSERS),
    ):
        if name is not None and name not in known:
            raise StartupError(f"{flag} {name} is not supported. Use one of {', '.join(known)}.")


def _call_formats(
    tokenizer: Tokenizer, chosen: str | None, mode: ToolMode
) -> tuple[CallFormat, ...]:
    """The formats to read. The first is the one that a grammar forces."""
    template = tokenizer.chat_template
    own = template.traits.call_formats if template else ()
    named = CALL_FORMATS[chosen] if chosen else ()
    # Where the server describes the tools itself, the prompt asks for the template's format.
    if not named or (own and own[0] in named) or (template and not template.traits.shows_tools):
        named = tuple(dict.fromkeys((*own, *named)))
    if mode == "none":
        return tuple(dict.fromkeys((*named, *STRAY_CALLS)))
    if named:
        return named
    if mode != "auto":
        return (BARE_JSON,)  # the nearest thing to an unknown format
    raise RequestError(
        'No parser is known for this model\'s tool calls. Use tool_choice "required" or name a '
        "tool, or start the server with --tool-call-parser.",
        param="tool_choice",
    )


def _reasoning_formats(
    tokenizer: Tokenizer, chosen: str | None, is_chat: bool = True
) -> tuple[ReasoningFormat, ...]:
    """Reasoning between special tokens is always read, or nothing would tell it from the answer."""
    own = tokenizer.chat_template.traits.reasoning_format if tokenizer.chat_template else None
    named = REASONING_FORMATS.get(chosen or "", ())
    is_hidden = own is not None and is_chat and _is_special(tokenizer, pieces(own.closing)[0])
    if own is not None and (is_hidden or chosen == "auto" or own in named):
        return tuple(dict.fromkeys((own, *named)))
    return named


def _after_prompt(blocks: Sequence[ReasoningFormat], prompt_end: str) -> ReplySyntax:
    """Reasoning that the prompt has closed is not looked for, though its answer's markup is."""
    return ReplySyntax(
        reasoning=[block for block in blocks if block.markup or not _is_closed(block, prompt_end)],
        opened=next((block for block in blocks if _is_open(block, prompt_end)), None),
    )


def _is_open(block: ReasoningFormat, prompt_end: str) -> bool:
    return prompt_end.rstrip().endswith(block.opening.strip())


def _is_closed(block: ReasoningFormat, prompt_end: str) -> bool:
    return prompt_end.rstrip().endswith(block.closing.strip())


def _is_special(tokenizer: Tokenizer, tag: str) -> bool:
    return tokenizer.marker_ids.get(tag) in tokenizer.special_ids


def _most_forced_calls(tokenizer: Tokenizer, syntax: ReplySyntax) -> int:
    """A model whose template has one call to a message was trained to make one."""
    template = tokenizer.chat_template
    is_single = template is not None and not template.traits.shows_parallel_calls
    return syntax.most_calls or (1 if is_single else MAX_FORCED_CALLS)
