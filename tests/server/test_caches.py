"""What the front end keeps between requests."""

import random

import pytest

from ringserve.frontend import scoped_cache
from ringserve.frontend.prompt_cache import PromptCache
from ringserve.frontend.scoped_cache import ScopedCache
from ringserve.models.checkpoint import resolve_model
from ringserve.scheduling.prefixes import Scope
from ringserve.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOL, shared_file

WORDS = ["word", " ", "\n", "नमस्ते", "<|im_end|>", "<s>", "</s>", "🙏", "12", "."]
SENTENCEPIECE = "{% for m in messages %}<s>{{ m.role }} {{ m.content }} </s>{% endfor %}"


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_a_prompt_that_reuses_an_earlier_one_has_the_same_tokens(kind, monkeypatch):
    if kind == "byte-level":
        tokenizer = Tokenizer.load(resolve_model(SMOL, weights=False))
    else:
        folder = next(shared_file("published/tokenizers").iterdir())
        tokenizer = Tokenizer.load(folder, SENTENCEPIECE)
    cache, rng = PromptCache(tokenizer, ScopedCache(60)), random.Random(0)
    messages, encode, lengths = [], tokenizer.encode_rendered, []

    def counted(text, **options):
        lengths.append(len(text))
        return encode(text, **options)

    def tokenize(text, check_length):
        with monkeypatch.context() as patch:
            patch.setattr(tokenizer, "encode_rendered", counted)
            return cache.encode(Scope(), text, check_length)

    for _ in range(80):
        del messages[len(messages) - rng.choice([0, 0, 0, 1, 2]) :]
        for role in ("user", "assistant"):
            messages.append({"role": role, "content": "".join(rng.choices(WORDS, k=30))})
        template = tokenizer.chat_template
        assert template.encode(messages, tokenize=tokenize) == template.encode(messages)
    assert max(lengths[-40:]) < 1000


def test_a_full_cache_takes_from_the_owner_who_holds_the_most(monkeypatch):
    monkeypatch.setattr(scoped_cache, "MAX_BYTES", 50_000)
    cache = ScopedCache(60)
    cache.put(Scope("small"), "only", 1, 10_000)
    for number in range(20):
        cache.put(Scope("large", connection=str(number % 2)), str(number), number, 10_000)
    assert cache.get(Scope("small"), "only") == 1
    assert [value for _, value in cache.items(Scope("large", connection="1"))] == [19, 17]


def test_an_entry_that_was_erased_meanwhile_does_not_come_back():
    cache = ScopedCache(60)
    cache.put(Scope("a"), "key", "running", 1)
    cache.erase(lambda scope: scope.owner == "a")
    cache.put(Scope("a"), "key", "ended", 1, only_over=True)
    assert cache.get(Scope("a"), "key") is None
