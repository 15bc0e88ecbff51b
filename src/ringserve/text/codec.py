"""Text to token ids and back."""

import os
from array import array
from collections.abc import Iterable

from ringserve.errors import RequestError
from ringserve.text import pipeline
from ringserve.text.detokenizer import Detokenizer
from ringserve.text.files import TokenizerFiles
from ringserve.text.markers import Markers, keep_breaks
from ringserve.text.pieces import LengthCheck, encode_in_pieces


class Codec:
    """A tokenizer without its chat template."""

    def __init__(self, files: TokenizerFiles) -> None:
        # The library's own threads would compete with the kernels' and break a later fork.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        spec, markers = pipeline.serving_spec(files)
        self._starting = pipeline.build(spec)
        self._continuing = pipeline.without_leading_space(self._starting, spec)
        self._bytes = pipeline.token_bytes(self._starting, spec)
        added = self._starting.get_added_tokens_decoder()

        self.vocab_size = len(self._bytes)
        self.strips_leading_space = pipeline.strips_leading_space(spec)
        self.markers = Markers(markers)
        self.marker_ids: dict[str, int] = {
            token.content: index for index, token in added.items() if token.content in markers
        }
        for text, index in self.marker_ids.items():
            self._bytes[index] = text.encode()  # in a tag, SentencePiece's ▁ is no space
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.eos_token_id = self.marker_ids.get(files.named_tokens.get("eos_token", ""))
        self.start_token_ids, self._end_token_ids = self._added_around_text()

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = False,
        allow_markers: bool = False,
        continues: bool = False,
        check_length: LengthCheck | None = None,
    ) -> "array[int]":
        """Tokenise. Control markers are plain text unless they are allowed.

        Text that `continues` other text does not get the space that SentencePiece-style
        tokenizers put at the start. `check_length` hears the count so far, and raises to give up.
        """
        escaped = keep_breaks(text) if allow_markers else self.markers.escape(text)
        token_ids = self._encode(escaped, continues, check_length)
        if add_special_tokens:
            token_ids[:0] = array("i", self.start_token_ids)
            token_ids.extend(self._end_token_ids)
        return token_ids

    def encode_rendered(
        self, text: str, *, continues: bool = False, check_length: LengthCheck | None = None
    ) -> "array[int]":
        """Tokenise a template's output, in which users' text has been escaped."""
        # Only the text before the first marker continues anything.
        split = self.markers.find(text) if continues else 0
        return self._encode(text[:split], True) + self._encode(text[split:], False, check_length)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        detokenizer = Detokenizer(self, skip_special_tokens=skip_special_tokens)
        return "".join(map(detokenizer.push, ids)) + detokenizer.flush()

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes. The rows that pad a model's embeddings have none."""
        return self._bytes[token_id] if 0 <= token_id < self.vocab_size else b""

    def token_text(self, token_id: int) -> str:
        """A token's name in log-probabilities. Part of a character reads as U+FFFD."""
        return self.token_bytes(token_id).decode(errors="replace")

    def _encode(
        self, text: str, continues: bool, check_length: LengthCheck | None = None
    ) -> "array[int]":
        check_unicode(text)
        token_ids = array("i")
        for piece in encode_in_pieces(self._continuing if continues else self._starting, text):
            token_ids.extend(piece)
            if check_length is not None:
                check_length(len(token_ids))
        return token_ids

    def _added_around_text(self) -> tuple[list[int], list[int]]:
        encoding = self._starting.encode("a", add_special_tokens=True)
        ids, added = encoding.ids, encoding.special_tokens_mask
        if 0 not in added:
            return [], []
        return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]


def check_unicode(text: str, param: str | None = None) -> None:
    """Refuse what JSON can carry but UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(
            "The text holds half of a surrogate pair. Send whole Unicode characters.", param=param
        ) from None
