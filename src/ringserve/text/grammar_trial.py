"""Compiles a large grammar in a process of its own, to learn whether the server safely can.

llguidance recurses along chains of rules and references, and some regular expressions cost it
quadratic time and memory. Neither a stack overflow nor native code can be stopped in process.
"""

import contextlib
import json
import resource
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ringserve.errors import OverloadedError
from ringserve.privacy.process import harden

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_CPU_SECONDS = 3
MAX_HEAP_BYTES = 512 << 20
MAX_STACK_BYTES = 8 << 20
MAX_ALTERNATIVES = 16_384  # rules that are live at one place in the output
_MAX_WAIT_SECONDS = 120

_turns = threading.Semaphore(2)


def start_matcher(trie: "LLTokenizer", source: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=MAX_ALTERNATIVES, verbose_errors=False)
    matcher = LLMatcher(trie, LLMatcher.grammar_from_lark(source), log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()  # some faults show only now
    return matcher


def trial_error(source: str, vocab_size: int, special_tokens: Mapping[int, bytes]) -> str | None:
    """What is wrong with a grammar, in llguidance's words, or None if it compiles in bounds."""
    special = {token_id: name.hex() for token_id, name in special_tokens.items()}
    try:
        with _turns:
            trial = subprocess.run(
                [sys.executable, "-B", "-P", "-m", __name__],
                input=json.dumps([source, vocab_size, special]).encode(),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # a panic quotes the grammar
                timeout=_MAX_WAIT_SECONDS,
                start_new_session=True,  # Ctrl-C drains the server, and must not end this
            )
    except (OSError, subprocess.TimeoutExpired):
        raise OverloadedError("The server has no room to check a large grammar. Retry.") from None
    if trial.returncode > 0:
        raise RuntimeError("The trial of a grammar could not run.")
    return "too complex" if trial.returncode else trial.stdout.decode() or None


class _ByteVocabulary:
    """Quick to build, yet it has every id and special token that a grammar may name."""

    bos_token_id = None

    def __init__(self, size: int, special: Mapping[str, str]) -> None:
        self.tokens = [b""] * size + [bytes([byte]) for byte in range(256)]
        self.special_token_ids = list(map(int, special))
        self.eos_token_id = max(self.special_token_ids)
        for token_id, name in special.items():
            self.tokens[int(token_id)] = bytes.fromhex(name)
        self._first_byte = size

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


def _main() -> None:
    from llguidance import LLTokenizer, TokenizerWrapper

    harden()  # before it holds a user's text, since it may well crash
    limits: dict[int, int] = {
        resource.RLIMIT_CPU: MAX_CPU_SECONDS,
        resource.RLIMIT_DATA: MAX_HEAP_BYTES,
        resource.RLIMIT_STACK: MAX_STACK_BYTES,
    }
    for kind, most in limits.items():
        with contextlib.suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(kind, (most, most))
    source, size, special = json.load(sys.stdin.buffer)
    matcher = start_matcher(LLTokenizer(TokenizerWrapper(_ByteVocabulary(size, special))), source)
    sys.stdout.buffer.write(matcher.get_error().encode())


if __name__ == "__main__":
    _main()
