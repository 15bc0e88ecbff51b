"""A stream's recall as plain values, so that it can move to another replica.

msgspec checks each field as it decodes them, and `RecallState.check` checks them together.
"""

import msgspec

from ringserve.errors import RequestError
from ringserve.frontend.recall.index import Count, Passage, recall_bytes


class IndexState(msgspec.Struct, frozen=True):
    passages: list[Passage]  # oldest first
    num_expired: Count
    has_failed: bool  # some text was not indexed, so searches fail


class RecallState(msgspec.Struct, frozen=True):
    """The fields after `index` are those of `Recall` that have the same names."""

    index: IndexState
    recalled_at: dict[Count, Count]
    turn: list[int]
    turn_start: Count
    turn_is_feed: bool
    reply: list[int]
    reply_source: Passage
    reply_end: Count
    is_reasoning: bool

    def check(self, num_tokens: int, token_ids: range, max_held_tokens: int) -> None:
        """Refuse what a recall of `num_tokens` cannot have exported."""
        passages, held = self.index.passages, self.turn + self.reply
        if (
            len(passages) > num_tokens
            or sum(passage.num_tokens for passage in passages) > num_tokens
            or sum(len(passage.text) for passage in passages) > recall_bytes(num_tokens)
        ):
            problem = "holds more text than its size allows"
        elif len(held) > max_held_tokens or len(self.reply) > self.reply_end:
            problem = "holds more tokens outside its index than it can have"
        elif not all(token in token_ids for token in held):
            problem = "has a token id outside the model's vocabulary"
        else:
            return
        raise RequestError(
            f"The stream's recall {problem}. Run the same model and release on every replica.",
            param="recall",
        )
