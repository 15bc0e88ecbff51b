"""Holds generation to a grammar, with llguidance."""

import re
import threading
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ringserve.errors import OverloadedError, RequestError
from ringserve.privacy.process import unlock_stack
from ringserve.privacy.residue import WipingExecutor
from ringserve.request import StructuredOutputsParams
from ringserve.text import lark
from ringserve.text.grammar_trial import start_matcher, trial_error
from ringserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# llguidance needs up to 1.1 KiB of stack for each character of a grammar. A grammar too large for
# this stack on that count is tried in another process first.
_STACK_BYTES = 64 << 20
TRIAL_FROM = 16 << 10  # characters
_FORCED_TEXT_AHEAD = 1024  # characters

# llguidance's messages quote the grammar, so only these words of theirs are passed on.
_CAUSES = {
    "unsatisfiable": "no value satisfies the schema",
    "$ref": "a $ref does not point into the schema itself",
    "pointer": "a $ref does not point into the schema itself",
    "regex": "a regular expression is invalid, or uses look-around or back-references",
    "too big": "it is too large",
    "too large": "it is too large",
    "too complex": "it is too complex",
    "fuel": "it is too complex",
}

_LINE = re.compile(r"at (\d+)\(")  # where llguidance says that a fault is

_stack_size_lock = threading.Lock()


class Grammar:
    """One output's way through a grammar."""

    def __init__(self, matcher: "LLMatcher", vocab_size: int, stop_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids
        self._stopped = False

    @property
    def finished(self) -> bool:
        """Whether the output is complete and nothing may follow but a stop token."""
        return self._stopped or (self._matcher.is_stopped() and not self._matcher.is_error())

    def mask(self) -> "array[int]":
        """The tokens that may come next. There are none if the grammar has proved too complex."""
        words = array("I", self._matcher.compute_bitmask())
        word, bit = divmod(self._vocab_size, 32)
        may_end = words[word] >> bit & 1 and not self._matcher.is_error()
        words[word] &= (1 << bit) - 1
        if may_end:
            for token_id in self._stop_ids:
                words[token_id // 32] |= 1 << token_id % 32
        return words[: (self._vocab_size + 31) // 32]

    def accept(self, token_id: int) -> None:
        """Move past a token that the mask allowed."""
        if token_id in self._stop_ids and self._matcher.is_accepting():
            self._stopped = True
        else:
            self._matcher.consume_token(token_id)

    def copy(self) -> "Grammar":
        other = Grammar(self._matcher.deep_copy(), self._vocab_size, self._stop_ids)
        other._stopped = self._stopped
        return other


class GrammarCompiler:
    """Compiles for one model, on any thread. It keeps no grammar, since those are users' text."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, stop_token_ids: Iterable[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_ids = frozenset(each for each in stop_token_ids if 0 <= each < vocab_size)
        control = {*tokenizer.marker_ids.values(), *tokenizer.special_ids, *self._stop_ids}
        self._special_tokens = {
            each: tokenizer.token_bytes(each) for each in control if each < vocab_size
        } | {vocab_size: b"<end>"}
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None

    def compile(self, form: StructuredOutputsParams) -> Grammar:
        return self.compile_source(lark.grammar_source(form))

    def compile_source(self, source: str) -> Grammar:
        if len(source) >= TRIAL_FROM:
            _check(trial_error(source, self._vocab_size + 1, self._special_tokens), source)
        matcher = self._start_on_deep_stack(self._token_trie(), source)
        _check(matcher.get_error(), source)
        return Grammar(matcher, self._vocab_size, self._stop_ids)

    @staticmethod
    def _start_on_deep_stack(trie: "LLTokenizer", source: str) -> "LLMatcher":
        size = min(_STACK_BYTES, (4 << 20) + 4096 * len(source))
        with WipingExecutor(1, "grammar") as thread:
            with _stack_size_lock:  # the size is the whole process's setting
                usual = threading.stack_size(size)
                try:
                    matcher = thread.submit(start_matcher, trie, source)
                except RuntimeError:  # no memory for another thread
                    raise OverloadedError("The server has no room for a grammar. Retry.") from None
                finally:
                    threading.stack_size(usual)
            thread.submit(unlock_stack)  # a deep grammar reaches further down than a wipe does
            return matcher.result()

    def _token_trie(self) -> "LLTokenizer":
        """Built on first use: it takes time and memory that many servers never need."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._trie is None:
                vocabulary = _Vocabulary(self._tokenizer, self._vocab_size, self._special_tokens)
                self._trie = LLTokenizer(TokenizerWrapper(vocabulary))
            return self._trie


class _Vocabulary:
    """The tokenizer as llguidance wants it.

    Its end token is one past the model's vocabulary, and stands for all of the model's stop
    tokens, of which there may be several or none.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, special: dict[int, bytes]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = size
        self.tokens = [*map(tokenizer.token_bytes, range(size)), special[size]]
        self.special_token_ids = list(special)

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("text only")  # llguidance tries bytes once, to learn which we take
        # At each step llguidance asks for all the text that the grammar forces, and uses the first
        # token. Tokenising a long constant every time would hold up the engine.
        return self._tokenizer.encode(text[:_FORCED_TEXT_AHEAD], continues=True).tolist()


def _check(error: str | None, source: str) -> None:
    if not error:
        return
    summary = error.partition("\n")[0]  # the lines after it show the grammar
    known = (cause for sign, cause in _CAUSES.items() if sign in summary.lower())
    line = _LINE.match(summary)
    tool = lark.owner_of(source, int(line[1])) if line else None
    raise RequestError(
        f"{tool or 'The schema or grammar'} cannot be enforced: {next(known, 'it is not valid')}. "
        "Correct or simplify it.",
        param="tools" if tool else "response_format",
    )
