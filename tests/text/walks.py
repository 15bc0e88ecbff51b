"""Walks through grammars, and reads replies, as the engine would."""

import json
from functools import cache
from itertools import groupby

from ringserve.text.detokenizer import Detokenizer
from ringserve.text.grammar import GrammarCompiler
from ringserve.text.replies import ToolCall

PADDING = 40


@cache
def compiler_for(tokenizer):
    return GrammarCompiler(tokenizer, tokenizer.vocab_size + PADDING, [tokenizer.eos_token_id])


def allowed(grammar):
    words = enumerate(grammar.mask())
    return [32 * at + bit for at, word in words if word for bit in range(32) if word >> bit & 1]


def wander(tokenizer, grammar, rng):
    """The text of a random walk through the grammar."""
    detokenizer = Detokenizer(tokenizer, context=tokenizer.encode("a"), skip_special_tokens=False)
    text = ""
    while not grammar.finished:
        token_id = rng.choice(allowed(grammar))
        assert token_id < tokenizer.vocab_size
        grammar.accept(token_id)
        text += "" if token_id == tokenizer.eos_token_id else detokenizer.push(token_id)
    assert allowed(grammar)
    return text


def takes(tokenizer, form, text):
    grammar = compiler_for(tokenizer).compile(form)
    for token_id in tokenizer.encode(text, allow_markers=True, continues=True):
        if not grammar.mask()[token_id // 32] >> token_id % 32 & 1:
            return False
        grammar.accept(token_id)
    return tokenizer.eos_token_id in allowed(grammar)


def read(plan, pieces, cut=False):
    """Each call as its name and arguments, and each run of text with its kind."""
    parser = plan.parser()
    events = [event for piece in pieces for event in parser.push(piece)] + parser.flush(cut)
    result = []
    for kind, run in groupby(events, key=type):
        if kind is ToolCall:
            result += [(call.name, json.loads(call.arguments)) for call in run]
        else:
            result.append((kind.__name__, "".join(event.text for event in run)))
    return result
