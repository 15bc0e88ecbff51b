"""Tokenises only the new end of a conversation that is sent again with one more turn."""

import secrets
from array import array
from dataclasses import dataclass

from ringserve.compare import shared_length
from ringserve.frontend.scoped_cache import ScopedCache
from ringserve.scheduling.prefixes import Scope
from ringserve.text.pieces import LengthCheck
from ringserve.text.tokenizer import Tokenizer

_SHORTEST = 2048  # characters; a shorter prompt is tokenised in under a millisecond


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    first_half: str  # a prompt that starts with this goes on from the same conversation
    second_half: str
    token_ids: "array[int]"


class PromptCache:
    """A tokenizer cuts its text at control markers first, so the ids before a marker stand."""

    def __init__(self, tokenizer: Tokenizer, cache: ScopedCache[EncodedPrompt]) -> None:
        self._tokenizer = tokenizer
        self._cache = cache
        self._markers = {id: text for text, id in tokenizer.marker_ids.items()}

    def encode(self, scope: Scope, text: str, check_length: LengthCheck | None) -> "array[int]":
        """The same ids as `encode_rendered` gives."""
        if len(text) < _SHORTEST:
            return self._tokenizer.encode_rendered(text, check_length=check_length)
        entries = self._cache.items(scope)
        key, earlier = next(
            ((key, each) for key, each in entries if text.startswith(each.first_half)),
            (secrets.token_hex(8), None),
        )
        token_ids, offset = (array("i"), 0) if earlier is None else self._reusable(earlier, text)
        reused = len(token_ids)
        check = check_length and (lambda count: check_length(reused + count))
        token_ids += self._tokenizer.encode_rendered(text[offset:], check_length=check)
        half = len(text) // 2
        entry = EncodedPrompt(text[:half], text[half:], token_ids[:])
        self._cache.put(scope, key, entry, text.__sizeof__() + token_ids.__sizeof__())
        return token_ids

    def _reusable(self, earlier: EncodedPrompt, text: str) -> "tuple[array[int], int]":
        """The ids before the last marker up to which the texts agree, and that marker's offset."""
        old, token_ids, half = earlier.second_half, earlier.token_ids, len(earlier.first_half)
        shared = shared_length(old, text[half:])
        offset = len(old)
        for index in reversed(range(len(token_ids))):
            if (marker := self._markers.get(token_ids[index])) is None:
                continue
            # Users' own markers are escaped, so each spelling in the text is one of these tokens.
            if (offset := old.rfind(marker, 0, offset)) < 0:
                break
            if offset + len(marker) < shared:
                return token_ids[:index], half + offset
        return array("i"), 0
