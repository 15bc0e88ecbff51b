"""The sampling state of one reply: how each token is sampled, and when the reply ends."""

import math
from array import array
from collections.abc import Iterator, Sequence

from ringserve.config import EngineConfig
from ringserve.core.messages import Sampled
from ringserve.core.penalties import SeenTokens
from ringserve.core.saved import SavedSampler
from ringserve.core.speculation import HISTORY, Drafter, Speculation, parse_speculation
from ringserve.request import FinishReason, SamplingParams
from ringserve.saved import restore_fields, save_fields
from ringserve.scheduling.ring import RingShape
from ringserve.step import UNBOUNDED, LogitsRequest, SamplingMetadata, ScoredToken
from ringserve.text.grammar import Grammar
from ringserve.text.reply_text import ReplyText
from ringserve.text.tokenizer import Tokenizer

_MASK = (1 << 64) - 1
_GREEDY_BELOW = 1e-5  # a smaller temperature would overflow the logits


def uniform(seed: int, index: int) -> float:
    """The `index`-th number of SplitMix64, so a sample depends only on its seed and its place."""
    x = (seed + (index + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return ((x ^ x >> 31) >> 11) / (1 << 53)


class SamplerFactory:
    """What all samplers of a model share."""

    def __init__(
        self, config: EngineConfig, tokenizer: Tokenizer, stop_ids: frozenset[int]
    ) -> None:
        self.tokenizer = tokenizer
        self.stop_token_ids = stop_ids
        speculation = parse_speculation(config.speculative_config)
        self.prompt_lookup = speculation if isinstance(speculation, Speculation) else None
        self.grammars: dict[int, Grammar] = {}  # compiled, by the id of the request to come

    def make(
        self, id: int, params: SamplingParams, prompt: "array[int]", ring: RingShape | None
    ) -> "list[Sampler]":
        """One sampler for each choice."""
        grammar, window = self.grammars.pop(id, None), ring.window if ring else None
        return [
            Sampler(self, params, index, prompt, grammar.copy() if grammar else None, window)
            for index in range(params.n)
        ]


class Sampler:
    """With a `window`, penalties forget the tokens that the model can no longer see."""

    def __init__(
        self,
        shared: SamplerFactory,
        params: SamplingParams,
        choice: int,
        prompt: "array[int]",
        grammar: Grammar | None,
        window: int | None,
    ) -> None:
        assert params.seed is not None
        self.params = params
        self._max_tokens = UNBOUNDED if params.max_tokens is None else params.max_tokens
        self.finish_reason: FinishReason | None = None if self._max_tokens else "length"
        self.scheduled_at: float | None = None
        lookup = shared.prompt_lookup
        self.drafter = Drafter(lookup, prompt[-HISTORY:]) if lookup else None
        self.num_sampled = 0
        self._seed = params.seed + choice
        self._top_k = max(0, min(params.top_k, 1 << 30))
        self._grammar = grammar
        self._grammar_tokens = array("i")
        self._stop_token_ids = set(params.stop_token_ids or ())
        if not params.ignore_eos or grammar is not None:
            self._stop_token_ids |= shared.stop_token_ids
        # Stop strings are matched here, so that where a reply ends never depends on timing.
        self._text = ReplyText(shared.tokenizer, params, prompt) if params.stop else None
        self._seen = None
        if params.repetition_penalty != 1:
            self._seen = SeenTokens(prompt[-window:] if window else prompt, window)
        elif params.frequency_penalty or params.presence_penalty:
            self._seen = SeenTokens((), window)
        bias = params.logit_bias or {}
        self._bias = (array("i", bias), array("f", bias.values())) if bias else None

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - self.num_sampled

    @property
    def can_run_ahead(self) -> bool:
        """Whether the next step can be scheduled before this step's token is sampled."""
        return (
            self.num_sampled + 1 < self._max_tokens
            and self._grammar is None
            and self._seen is None
            and not (self.drafter and self.drafter.pays)
        )

    def logits_requests(
        self, row: int, draft: Sequence[int], after_placeholder: bool
    ) -> list[LogitsRequest]:
        logprobs = self.params.logprobs
        return [
            LogitsRequest(place, metadata, -1, logprobs)
            for place, metadata in enumerate(self.metadata_along(draft, after_placeholder), row)
        ]

    def metadata_along(
        self, draft: Sequence[int], after_placeholder: bool = False
    ) -> Iterator[SamplingMetadata]:
        """How to sample the next token, and the one after each guess that the reply could follow.

        Each is what plain decoding would use there, so a draft changes no token. A guess is read
        only when the next item is asked for, so the draft may grow meanwhile.
        """
        grammar, seen, first = self._grammar, self._seen, self.num_sampled + after_placeholder
        allowed = grammar.mask() if grammar else None
        yield self._metadata(first, allowed, seen)
        if draft and grammar is not None:
            grammar = grammar.copy()
        for index, guess in enumerate(draft, first + 1):
            if guess in self._stop_token_ids:
                return
            if grammar is not None and allowed is not None:
                if not allowed[guess // 32] >> guess % 32 & 1:
                    return
                grammar.accept(guess)
                if grammar.finished:
                    return
                allowed = grammar.mask()
            if seen is not None:
                seen = seen.copy()  # the earlier metadata refer to its arrays
                seen.add(guess)
            yield self._metadata(index, allowed, seen)

    def draft(self) -> "array[int]":
        assert self.drafter is not None
        return self.drafter.draft(self.tokens_left - 1)

    def accept(self, id: int, token: ScoredToken) -> Sampled:
        """Take the next token. If it ends the reply, `finish_reason` is set."""
        token_id = token.token_id
        output = Sampled(id, token_id, None if self.params.logprobs is None else token)
        self.num_sampled += 1
        if token_id in self._stop_token_ids:
            output.is_stop_token, self.finish_reason = True, "stop"
            return output
        if self._seen is not None:
            self._seen.add(token_id)
        if self.drafter is not None:
            self.drafter.accept(token_id)
        if self.num_sampled >= self._max_tokens:
            self.finish_reason = "length"
        if self._text is not None:
            self._text.push(token_id)
            if self._text.stop_string is not None:
                self.finish_reason = "stop"
        if self._grammar is not None:
            self._grammar.accept(token_id)
            self._grammar_tokens.append(token_id)
            if self._grammar.finished:
                self.finish_reason = "stop"
        return output

    def finish(self, output: Sampled) -> None:
        """Mark `output` as the reply's last."""
        output.finish_reason, output.scheduled_at = self.finish_reason, self.scheduled_at

    def save(self) -> SavedSampler:
        penalized = self._seen.latest().tobytes() if self._seen else b""
        return save_fields(SavedSampler, self, penalized=penalized)

    def restore(self, saved: SavedSampler) -> None:
        """Its grammar has followed the saved tokens already."""
        restore_fields(self, saved, "penalized")
        if self._seen is not None:
            self._seen.replace(array("i", saved.penalized), saved.num_sampled)

    def _metadata(
        self, index: int, allowed: "array[int] | None", seen: SeenTokens | None
    ) -> SamplingMetadata:
        """How to sample the reply's token number `index`."""
        params, metadata = self.params, SamplingMetadata(allowed)
        if params.temperature >= _GREEDY_BELOW:
            metadata.temperature, metadata.min_p = params.temperature, params.min_p
            metadata.top_k, metadata.top_p = self._top_k, params.top_p
            metadata.uniform = uniform(self._seed, index)
        if seen is not None:
            metadata.seen_ids, metadata.seen_counts = seen.ids, seen.output_counts
            metadata.repetition_penalty = params.repetition_penalty
            metadata.frequency_penalty = params.frequency_penalty
            metadata.presence_penalty = params.presence_penalty
        if self._bias is not None:
            metadata.bias_ids, metadata.bias_values = self._bias
        if index < params.min_tokens:
            ids, values = self._bias or (array("i"), array("f"))
            # Beside a grammar that allows nothing else, a stop token must stay possible.
            penalty = -math.inf if allowed is None else -1e4
            metadata.bias_ids = ids + array("i", self._stop_token_ids)
            metadata.bias_values = values + array("f", [penalty] * len(self._stop_token_ids))
        return metadata
