"""Token ids to text, one token at a time."""

import codecs
from collections.abc import Collection, Sequence
from typing import Protocol

CONTEXT_TOKENS = 4  # a character has at most this many bytes


class Vocabulary(Protocol):
    """The part of a tokenizer that detokenising needs."""

    special_ids: frozenset[int]
    marker_ids: dict[str, int]
    strips_leading_space: bool

    def token_bytes(self, token_id: int) -> bytes: ...


class Detokenizer:
    """Holds back nothing but the bytes of an unfinished character.

    `context` is what came before; only its last `CONTEXT_TOKENS` matter. Without any, the text
    starts here, and a leading space that the tokenizer adds itself is dropped.
    """

    def __init__(
        self,
        tokenizer: Vocabulary,
        *,
        context: Sequence[int] = (),
        skip_special_tokens: bool = True,
        never_skipped: Collection[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._never_skipped = never_skipped
        self._unfinished = b""  # the first bytes of a character
        self._strip_space = tokenizer.strips_leading_space and len(context) < CONTEXT_TOKENS
        for index in range(max(0, len(context) - CONTEXT_TOKENS), len(context)):
            self.push(context[index])

    @property
    def holding(self) -> bool:
        """Whether `flush` would return text."""
        return bool(self._unfinished)

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        if token_id in self._skipped and token_id not in self._never_skipped:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._strip_space and data:
            self._strip_space = False
            data = data.removeprefix(b" ")
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace")
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """A replacement character if the text ends inside a character."""
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")
