"""Log-probabilities of given tokens, through the engine."""

import random

from ringserve import LLM, SamplingParams


def random_tokens(count, vocab_size=384):
    return random.Random(count).choices(range(vocab_size), k=count)


def small_llm(model, **flags):
    return LLM(
        model, **{"kv_cache_memory_bytes": 64 << 20, "max_model_len": 512, "threads": 1} | flags
    )


def score(llm, token_ids, **params):
    """Entry i is the log-probability of token i + 1."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=0, **params)
    (output,) = llm.generate([list(token_ids)], params)
    scores = zip(token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [entries[token].logprob for token, entries in scores]
