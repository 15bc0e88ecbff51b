"""A reply's text as its tokens arrive: incremental detokenising, cut at the first stop string."""

from collections.abc import Sequence

from ringserve.request import SamplingParams
from ringserve.text.detokenizer import Detokenizer, Vocabulary
from ringserve.text.stop_strings import StopScanner


class ReplyText:
    """The core and the front end both use this, so they agree on the token that ends a reply."""

    def __init__(
        self, tokenizer: Vocabulary, params: SamplingParams, prompt: Sequence[int]
    ) -> None:
        self.num_chars = 0  # including those that are held back or cut by a stop string
        self._tokens_before_stops = params.min_tokens
        # A special token that a stop string spells must be seen, or the string could never match.
        stops = "\n".join(params.stop_strings)
        spelled = (
            {id for text, id in tokenizer.marker_ids.items() if text in stops} if stops else ()
        )
        self._detokenizer = Detokenizer(
            tokenizer,
            context=prompt,
            skip_special_tokens=params.skip_special_tokens,
            never_skipped=spelled,
        )
        self._scanner = StopScanner(params.stop_strings, params.include_stop_str_in_output)

    @property
    def stop_string(self) -> str | None:
        return self._scanner.matched

    @property
    def holding(self) -> bool:
        """Whether some text waits for later tokens."""
        return self._detokenizer.holding or self._scanner.holding

    def push(self, token_id: int) -> str:
        """The text that is now safe to send."""
        self._tokens_before_stops -= 1
        return self._scan(self._detokenizer.push(token_id))

    def flush(self) -> str:
        """The text that was held back, once the reply has ended."""
        if self.stop_string is not None:
            return ""
        return self._scan(self._detokenizer.flush()) + self._scanner.flush()

    def _scan(self, text: str) -> str:
        self.num_chars += len(text)
        return text if self._tokens_before_stops >= 0 else self._scanner.push(text)
