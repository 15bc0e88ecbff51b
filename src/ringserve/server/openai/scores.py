"""Log-probabilities in the three shapes that the API has for them."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from ringserve.frontend.outputs import LOWEST_LOGPROB
from ringserve.step import ScoredToken
from ringserve.text.tokenizer import Tokenizer


class ScoreWriter:
    def __init__(self, tokenizer: Tokenizer, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.offset = 0  # in characters, of the next token given to `completion`

    def chat(self, tokens: Sequence[ScoredToken]) -> dict[str, Any]:
        return {
            "content": [
                self._chat_entry(token.token_id, token.logprob)
                | {"top_logprobs": [self._chat_entry(*entry) for entry in token.top]}
                for token in tokens
            ]
        }

    def completion(self, tokens: Sequence[ScoredToken], scored: bool = True) -> dict[str, Any]:
        """Call in the order of the text. A prompt's first token is not `scored`."""
        return {
            "text_offset": [self._advance(token.token_id) for token in tokens],
            "tokens": [self._name(token.token_id) for token in tokens],
            "token_logprobs": [
                max(token.logprob, LOWEST_LOGPROB) if scored else None for token in tokens
            ],
            "top_logprobs": [self._by_name(token) if scored else None for token in tokens],
        }

    def prompt(self, tokens: Iterable[ScoredToken]) -> list[dict[str, Any]]:
        """vLLM's `prompt_logprobs`: for each position, the token and the likeliest, by id."""
        return [
            {
                str(token_id): {
                    "logprob": max(logprob, LOWEST_LOGPROB),
                    "rank": rank,
                    "decoded_token": self._name(token_id),
                }
                for rank, (token_id, logprob) in [
                    (token.rank, (token.token_id, token.logprob)),
                    *enumerate(token.top, 1),
                ]
            }
            for token in tokens
        ]

    def _chat_entry(self, token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._name(token_id),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._tokenizer.token_bytes(token_id)),
        }

    def _by_name(self, token: ScoredToken) -> dict[str, float]:
        """The token itself comes first, as in vLLM."""
        scores: dict[str, float] = {}
        for token_id, logprob in ((token.token_id, token.logprob), *token.top):
            # Parts of characters share a name, and the likeliest keeps it.
            name = self._name(token_id)
            scores[name] = max(logprob, scores.get(name, LOWEST_LOGPROB))
        return scores

    def _advance(self, token_id: int) -> int:
        offset = self.offset
        self.offset += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        return offset

    def _name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._as_ids else self._tokenizer.token_text(token_id)
