"""Cuts tokens into passages: lines, or parts of a long line."""

from array import array
from collections.abc import Iterator

from ringserve.text.codec import Codec

MAX_PASSAGE_TOKENS = 96
BLANK = -1  # stands for a token whose text is not to be kept

_LINE_END, _SENTENCE_END, _WORD_START, _INSIDE_CHARACTER, _OTHER = b"lswc-"
_STOPS = tuple(stop.encode() for stop in ".?!।。")


class Splitter:
    """It reads token ids, so text, `token_ids` and the model's own replies are all cut alike."""

    def __init__(self, tokenizer: Codec, vocab_size: int) -> None:
        markers = {*tokenizer.special_ids, *tokenizer.marker_ids.values()}
        self._bytes = [
            b"" if token in markers else tokenizer.token_bytes(token) for token in range(vocab_size)
        ]
        self._bytes.append(b"")  # for BLANK
        self._kinds = bytes(map(_kind, self._bytes))
        self.token_ids = range(BLANK, vocab_size)  # those that it can read

    def text(self, token_ids: "array[int]") -> str:
        return b"".join(map(self._bytes.__getitem__, token_ids)).decode(errors="replace")

    def split(self, token_ids: "array[int]", is_complete: bool) -> "Iterator[array[int]]":
        """Each passage's tokens. If more tokens will follow, the open one is left out."""
        kinds, start = bytes(map(self._kinds.__getitem__, token_ids)), 0
        while start < len(kinds):
            limit = start + MAX_PASSAGE_TOKENS
            if (line_end := kinds.find(_LINE_END, start, limit)) >= 0:
                end = line_end + 1
            elif limit < len(kinds):
                end = _cut(kinds, start + MAX_PASSAGE_TOKENS // 3, limit)
            elif is_complete:
                end = len(kinds)
            else:
                return
            yield token_ids[start:end]
            start = end


def _kind(token: bytes) -> int:
    if b"\n" in token:
        return _LINE_END
    if token[:1].isspace():
        return _WORD_START
    if token.endswith(_STOPS):
        return _SENTENCE_END
    return _INSIDE_CHARACTER if token and token[0] >> 6 == 2 else _OTHER


def _cut(kinds: bytes, first: int, last: int) -> int:
    """The latest place between sentences, or else between words, or else between characters."""
    if (stop := kinds.rfind(bytes([_SENTENCE_END, _WORD_START]), first, last + 1)) >= 0:
        return stop + 1
    for kind in (_WORD_START, _OTHER):
        if (place := kinds.rfind(kind, first, last + 1)) >= 0:
            return place
    return last
