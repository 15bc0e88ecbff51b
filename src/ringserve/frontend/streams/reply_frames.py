"""The deltas of a generate or an ask as `token`, `tool_call` and `done` frames."""

from collections.abc import Sequence

from ringserve.core.messages import Sampled
from ringserve.frontend.outputs import LOWEST_LOGPROB, OutputProcessor
from ringserve.frontend.recall.search import Hit
from ringserve.protocol.wire import Frame
from ringserve.step import ScoredToken
from ringserve.text.replies import Content, Event, Reasoning, ToolCall
from ringserve.text.tokenizer import Tokenizer


class ReplyFrames:
    def __init__(self, processor: OutputProcessor, tokenizer: Tokenizer) -> None:
        self.processor = processor
        self.events: Sequence[Event] = ()  # of the latest output
        self.recalled: list[Hit] = []
        self._tokenizer = tokenizer
        self._content_chars = 0
        # While text is held back, so is the latest token: if the reply ends, it carries that text.
        # The calls that the token completed wait behind it.
        self._held: list[Frame] = []

    @property
    def num_chars(self) -> int:
        """How far into the reply's content the tokens so far reach."""
        return self._content_chars if self.processor.parser else self.processor.text.num_chars

    def add(self, output: Sampled, now: float) -> list[Frame]:
        processor, ready = self.processor, []
        delta = processor.process(output, now)
        self.events = delta.events
        for token in delta.tokens:
            ready, self._held = self._held, [self._token(token)]
        for event in delta.events:
            if isinstance(event, ToolCall):
                call = {"tool_call_id": event.id, "name": event.name, "arguments": event.arguments}
                self._held.append({"type": "tool_call", **call})
            elif self._held and isinstance(event, Content):
                self._held[0]["text"] += event.text
                self._content_chars += len(event.text)
            elif self._held and isinstance(event, Reasoning):
                self._held[0]["reasoning"] = self._held[0].get("reasoning", "") + event.text
        if delta.finish_reason is not None:
            counts = processor.prompt_tokens, processor.completion_tokens
            self._held.append(done_frame(delta.finish_reason, *counts))
            self._held[-1]["recalled"] = [
                {"text": hit.passage.text, "time": hit.passage.time, "id": hit.passage.id}
                for hit in self.recalled
            ]
            if processor.plan is not None and processor.plan.warnings:
                self._held[-1]["warnings"] = list(processor.plan.warnings)
        elif processor.parser or processor.text.holding:
            return ready
        ready, self._held = ready + self._held, []
        return ready

    def _token(self, token: ScoredToken) -> Frame:
        frame: Frame = {"type": "token", "text": "", "token_id": token.token_id}
        if self.processor.params.logprobs is not None:
            frame["logprob"] = max(token.logprob, LOWEST_LOGPROB)
            frame["top_logprobs"] = [
                {
                    "token_id": token_id,
                    "text": self._tokenizer.token_text(token_id),
                    "logprob": max(logprob, LOWEST_LOGPROB),
                }
                for token_id, logprob in token.top
            ]
        return frame


def done_frame(finish_reason: str, prompt_tokens: int = 0, completion_tokens: int = 0) -> Frame:
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
    return {"type": "done", "finish_reason": finish_reason, "usage": usage, "recalled": []}
