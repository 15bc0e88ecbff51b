"""Every family against Transformers, inside the window and on a ring."""

import functools
import shutil
from itertools import pairwise

import pytest

from ringserve import SamplingParams
from tests.models.families import (
    CASES,
    LONGROPE_THRESHOLD,
    MULTIMODAL,
    save_case,
    save_multimodal,
)
from tests.models.loading import edit
from tests.support.naive import naive_logprobs, transformers_logprobs
from tests.support.oracle import ring_logprobs
from tests.support.scoring import random_tokens, score, small_llm

TOKENS = random_tokens(90)  # longer than any case's own window
# The cases' own windows are 14, which lies inside the ring, and 26, which cuts through the sinks.
SINKS, WINDOW = 4, 24

backends = pytest.mark.parametrize("backend", ["cpu", "torch"])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return functools.cache(lambda name: save_case(tmp_path_factory.mktemp(name), name))


@functools.cache
def plain(folder, length=None):
    return pytest.approx(transformers_logprobs(folder, TOKENS[:length]), abs=1e-4)


@functools.cache
def on_a_ring(folder):
    return pytest.approx(ring_logprobs(folder, TOKENS, SINKS, WINDOW), abs=1e-4)


@backends
@pytest.mark.parametrize("spelling", ["old", "new"])
@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(case, name, spelling, backend):
    with small_llm(case(name) / spelling, backend=backend, max_num_batched_tokens=37) as llm:
        assert score(llm, TOKENS) == plain(case(name) / "new")


@backends
@pytest.mark.parametrize("name", [name for name in CASES if name != "phi3-longrope"])
def test_streams_with_a_ring(case, name, backend):
    folder = case(name) / "new"
    with small_llm(folder, backend=backend) as llm:
        assert score(llm, TOKENS, window=WINDOW, attention_sinks=SINKS) == on_a_ring(folder)


@pytest.mark.parametrize("name", ["ministral3", "gemma4-per-layer"])
def test_a_stream_without_sinks_in_uneven_appends(case, name):
    folder, scores = case(name) / "new", []
    with small_llm(folder) as llm, llm.stream(format="raw", window=20, attention_sinks=0) as stream:
        for start, end in pairwise((0, 1, 7, 30, 31, 90)):
            scores += stream.append(token_ids=TOKENS[start:end], logprobs=True).logprobs
    assert scores[1:] == pytest.approx(ring_logprobs(folder, TOKENS, 0, 20), abs=1e-4)


@pytest.mark.parametrize("name", ["mistral", "gemma3"])
def test_the_oracle_is_the_papers_method(case, name):
    folder = case(name) / "new"
    assert naive_logprobs(folder, TOKENS, SINKS, WINDOW) == on_a_ring(folder)


@pytest.mark.parametrize(("window", "kept"), [(24, "short_factor"), (70, "long_factor")])
def test_a_rings_size_fixes_its_longrope_factors_for_life(case, tmp_path, window, kept):
    folder = case("phi3-longrope") / "old"
    scaling = CASES["phi3-longrope"]["rope_scaling"]
    fixed = shutil.copytree(folder, tmp_path / "fixed")
    one_set = dict.fromkeys(("short_factor", "long_factor"), scaling[kept])
    edit(fixed / "config.json", rope_scaling=scaling | one_set)
    expected = pytest.approx(ring_logprobs(fixed, TOKENS, SINKS, window), abs=1e-4)

    def stream(llm):
        with llm.stream(format="raw", window=window, pin_budget=0) as stream:
            parts = TOKENS[:9], TOKENS[9:]
            scores = [
                s for ids in parts for s in stream.append(token_ids=ids, logprobs=True).logprobs
            ]
            answer = stream.ask("What now?", max_tokens=6, temperature=0, logprobs=0)
            return scores[1:], [token.logprob for token in answer.tokens]

    with small_llm(folder) as llm, small_llm(fixed) as reference:
        assert score(llm, TOKENS, window=window) == expected
        scores, answer = stream(llm)
        assert scores == expected
        assert None not in answer and answer == stream(reference)[1]


@backends
def test_longrope_chooses_its_factors_for_each_sequence_of_a_batch(case, backend):
    folder, lengths = case("phi3-longrope") / "new", [LONGROPE_THRESHOLD, LONGROPE_THRESHOLD + 1, 9]
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    with small_llm(folder, backend=backend) as llm:
        outputs = llm.generate([TOKENS[:length] for length in lengths], params)
    for length, output in zip(lengths, outputs, strict=True):
        scores = [next(iter(each.values())).logprob for each in output.prompt_logprobs[1:]]
        assert scores == plain(folder, length)


@backends
@pytest.mark.parametrize("name", ["mistral", "qwen2", "phi3", "gemma3"])
@pytest.mark.parametrize(
    ("flags", "bound"),
    [
        ({"dtype": "float16"}, 0.004),
        ({"dtype": "bfloat16"}, 0.03),
        ({"quantization": "int8", "kv_cache_dtype": "int8"}, 0.08),
    ],
    ids=["float16", "bfloat16", "int8"],
)
def test_narrow_formats_stay_close(case, name, backend, flags, bound):
    folder = case(name) / "new"
    with small_llm(folder, backend=backend, **flags) as llm:
        scores = score(llm, TOKENS)
    errors = [abs(a - b) for a, b in zip(scores, plain(folder).expected, strict=True)]
    assert 1e-5 < sum(errors) / len(errors) < bound


@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, family):
    save_multimodal(tmp_path, family)
    with small_llm(tmp_path) as llm:
        assert score(llm, TOKENS) == plain(tmp_path)
