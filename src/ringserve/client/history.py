"""The text from which a stream is rebuilt: its pins and its last window, and no more."""

import math
from collections import deque
from dataclasses import dataclass

from ringserve.client.pending import PendingCommand
from ringserve.client.results import StreamInfo
from ringserve.protocol import wire
from ringserve.protocol.wire import Frame


@dataclass(eq=False)
class _Span:
    append: Frame  # the frame that would restore it in a new stream
    tokens: int
    token_texts: list[str] | None = None  # if it was generated: each token's text, for a rewind

    @property
    def pinned(self) -> bool:
        return bool(self.append.get("pin"))

    def keep_last(self, tokens: int) -> None:
        """Cut the start off. The client has no tokenizer, so text is cut in proportion."""
        field = "text" if "text" in self.append else "token_ids"
        content = self.append[field]
        self.append[field] = content[-math.ceil(len(content) * tokens / self.tokens) :]
        self.tokens = tokens


class History:
    """Records the commands that succeeded, and drops their text once it has left the window."""

    def __init__(self, info: StreamInfo) -> None:
        self._window = info.window
        self._longest_reply = info.window + info.max_rewind
        self._chat = info.format == "chat"
        self._old_pins: list[_Span] = []  # those that have left the window
        self._recent: deque[_Span] = deque()
        self._recent_tokens = 0

    @property
    def pins(self) -> int:
        return sum(span.pinned for span in self._spans())

    @property
    def tokens(self) -> int:
        return sum(span.tokens for span in self._spans())

    def appends(self) -> list[Frame]:
        """The frames that rebuild the stream, oldest first, under their commands' ids."""
        appends = (span.append for span in self._spans())
        return [dict(frame) for frame in appends if frame.get("text") or frame.get("token_ids")]

    def record(self, command: PendingCommand, growth: int) -> None:
        """Note a command that moved the stream's position by `growth`."""
        frame = command.frame
        match frame["type"]:
            case "append" if not frame.get("recall_only"):
                if isinstance(frame.get("pin"), str):
                    self._unpin(frame["pin"])
                append = {name: value for name, value in frame.items() if name != "logprobs"}
                # The position may even fall, if the template drops earlier reasoning.
                has_content = frame.get("text") or frame.get("token_ids")
                self._add(_Span(append, max(growth, 1) if has_content else growth))
            case "generate":
                token_texts = [token.text for token in command.tokens[-self._longest_reply :]]
                # An append cannot hold the template's markers, so tool calls go back as plain JSON.
                tool_texts = [
                    f'\n{{"name": {wire.encode(tool.name)}, "arguments": {tool.arguments}}}'
                    for tool in command.tool_calls
                ]
                append = {
                    "type": "append",
                    "id": command.id,
                    "text": "".join(token_texts + tool_texts),
                }
                if self._chat:
                    append["role"] = "assistant"
                self._add(_Span(append, min(growth, self._longest_reply), token_texts))
            case "rewind":
                self._rewind(-growth)
            case "unpin":
                self._unpin(frame["target"])

    def clear(self) -> None:
        self._old_pins.clear()
        self._recent.clear()
        self._recent_tokens = 0

    def _spans(self) -> list[_Span]:
        return [*self._old_pins, *self._recent]

    def _add(self, span: _Span) -> None:
        if span.tokens <= 0:
            return
        if span.tokens > self._window and not span.pinned and span.token_texts is None:
            span.keep_last(self._window)
        self._recent.append(span)
        self._recent_tokens += span.tokens
        while self._recent_tokens - self._recent[0].tokens >= self._window:
            oldest = self._recent.popleft()
            self._recent_tokens -= oldest.tokens
            if oldest.pinned:
                self._old_pins.append(oldest)

    def _rewind(self, dropped: int) -> None:
        if not self._recent or (span := self._recent[-1]).token_texts is None or dropped <= 0:
            return
        del span.token_texts[-dropped:]
        span.append["text"] = "".join(span.token_texts)
        span.tokens -= dropped
        self._recent_tokens -= dropped

    def _unpin(self, target: str | int) -> None:
        field = "pin" if isinstance(target, str) else "id"
        for span in self._spans():
            if span.pinned and span.append[field] == target:
                del span.append["pin"]
        self._old_pins = [span for span in self._old_pins if span.pinned]
