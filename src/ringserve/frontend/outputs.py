"""The output processor: detokenising, stop strings, parsers, usage and latency, for every API."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from ringserve.core.messages import Sampled
from ringserve.request import FinishReason, SamplingParams
from ringserve.step import ScoredToken
from ringserve.text.formats import ALL_TAGS
from ringserve.text.replies import Content, Event, ReplyPlan, ToolCall
from ringserve.text.reply_text import ReplyText
from ringserve.text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


class Delta(Struct, gc=False):
    """What one choice gained in one step.

    Scores of the prompt come before any output, on choice 0 only, starting with the prompt's
    second token. Each choice ends with exactly one delta that has a `finish_reason`.
    """

    request: int  # its number among those that share an output queue
    index: int
    prompt_scores: Sequence[ScoredToken]
    tokens: Sequence[ScoredToken]  # scored if `logprobs` was set
    text: str  # may lag the tokens: a split character or a possible stop string is held back
    events: Sequence[Event]  # the text as content, reasoning and tool calls
    evicted_tokens: int  # so far
    cached_tokens: int  # of the prompt, found in the prefix cache
    reasoning_tokens: int = 0  # of `tokens`, those between the tags of reasoning
    finish_reason: str | None = None  # a FinishReason, or "tool_calls"
    stop_reason: str | int | None = None  # the stop string or stop_token_id that matched
    size: int = 0  # in bytes, as its output queue counts it


class Observer:
    """Hears of latencies, in seconds. The server's metrics override these."""

    def first_token(self, seconds: float) -> None: ...

    def next_token(self, seconds: float) -> None: ...

    def finished(self, reply: "OutputProcessor", reason: FinishReason, now: float) -> None: ...


@dataclass(eq=False)
class OutputProcessor:
    """Turns the core's outputs for one choice, generate or ask into deltas.

    The two protocols differ in two released answers. On a stream the stop token is neither sent
    nor counted, and a call to a named tool ends with "tool_calls", where OpenAI's says "stop".
    """

    observer: Observer
    params: SamplingParams
    plan: ReplyPlan | None
    arrived_at: float
    on_stream: bool = False
    request: int = 0
    index: int = 0
    prompt_tokens: int = 0
    choice_lengths: list[int] = field(default_factory=list)  # shared by a request's choices
    completion_tokens: int = 0
    scheduled_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float = 0.0
    _called_tool: bool = False

    def start(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        """`context` ends with the tokens that come before the reply."""
        self.text = ReplyText(tokenizer, self.params, context)
        plan = self.plan
        self.parser = plan.parser() if plan and (plan.call_format or plan.reasoning) else None

    def process(self, output: Sampled, now: float) -> Delta:
        text, token_id = "", output.token_id
        tokens: tuple[ScoredToken, ...] = ()
        if token_id is not None:
            if not output.is_stop_token or self.params.include_stop_str_in_output:
                text = self.text.push(token_id)
            if not (output.is_stop_token and self.on_stream):
                tokens = (output.score or ScoredToken(token_id),)
                self._count_token(now)
        if output.finish_reason is not None:
            text += self.text.flush()
        events: Sequence[Event]
        reasons = False
        if (parser := self.parser) is None:
            events = (Content(text),) if text else ()
        else:
            reasons = parser.open_block is not None
            events = parser.push(text)
            reasons &= parser.open_block is not None
            if output.finish_reason is not None:
                events = [*events, *parser.flush(cut=self._was_cut(output.finish_reason))]
            self._called_tool |= any(isinstance(event, ToolCall) for event in events)
        scores, evicted = output.prompt_scores or (), output.evicted_tokens
        delta = Delta(
            self.request, self.index, scores, tokens, text, events, evicted, output.cached_tokens
        )
        if reasons:
            delta.reasoning_tokens = len(tokens)
        if output.finish_reason is not None:
            self._finish(delta, output, output.finish_reason, now)
        return delta

    def _was_cut(self, reason: FinishReason) -> bool:
        """Whether the model had more to say. A closing tag as a stop string cuts nothing off."""
        stop = self.text.stop_string
        return reason != "stop" if stop is None else stop.strip() not in ALL_TAGS

    def _count_token(self, now: float) -> None:
        if self.completion_tokens:
            self.observer.next_token(now - self.last_token_at)
        else:
            self.first_token_at = now
            self.observer.first_token(now - self.arrived_at)
        self.completion_tokens += 1
        self.last_token_at = now

    def _finish(self, delta: Delta, output: Sampled, reason: FinishReason, now: float) -> None:
        if self.text.stop_string is not None:
            reason, delta.stop_reason = "stop", self.text.stop_string
        elif output.is_stop_token and output.token_id in (self.params.stop_token_ids or ()):
            delta.stop_reason = output.token_id
        says_stop = self.plan is not None and self.plan.tool_mode == "named" and not self.on_stream
        is_call = reason == "stop" and self._called_tool and not says_stop
        delta.finish_reason = "tool_calls" if is_call else reason
        self.scheduled_at = output.scheduled_at
        self.choice_lengths.append(self.completion_tokens)
        self.observer.finished(self, reason, now)
