"""Every family's tiny model on the cuda backend, on a ring, against Transformers."""

import pytest

for package in ("transformers", "msgspec", "psutil"):
    pytest.importorskip(package)

from tests.models.families import CASES, save_case  # noqa: E402
from tests.support.naive import transformers_logprobs  # noqa: E402
from tests.support.oracle import ring_logprobs  # noqa: E402
from tests.support.scoring import random_tokens, score, small_llm  # noqa: E402

TOKENS = random_tokens(48)
# The RoPE variants differ only on the host.
NAMES = [name for name in CASES if not name.startswith(("llama-", "phi3-"))]
# Transformers 5.17 lacks these, names their parts otherwise, or ignores gpt-oss's `swiglu_limit`.
RECENT = {"gpt-oss", "lfm2-moe", "param2moe", "sarvam-mla", "sarvam-moe"}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_family(tmp_path, name):
    if name in RECENT:  # a GPU's host brings its own version
        pytest.importorskip("transformers", minversion="5.27")
    folder = save_case(tmp_path, name) / "new"
    flags = {"backend": "cuda", "dtype": "float32", "max_num_batched_tokens": 37, "max_num_seqs": 1}
    with small_llm(folder, enforce_eager=True, **flags) as llm:
        actual = score(llm, TOKENS, window=24, attention_sinks=4)
    assert actual == pytest.approx(ring_logprobs(folder, TOKENS, 4, 24), abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "lfm2", "lfm2-moe"])
def test_a_hybrid_model_decodes_and_rewinds(tmp_path, name):
    """Its steps are graphs that run ahead, and the rewind restores a snapshot."""
    folder = save_case(tmp_path, name) / "new"
    flags = {"backend": "cuda", "dtype": "float32", "max_num_batched_tokens": 4, "max_num_seqs": 1}
    with small_llm(folder, **flags) as llm, llm.stream(format="raw", window=24) as stream:
        stream.append(token_ids=TOKENS[:3])
        reply = stream.generate(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0).tokens
        stream.rewind(keep_tokens=3)
        after = stream.append(token_ids=TOKENS[3:6], logprobs=True).logprobs
    ids = [token.token_id for token in reply]
    expected = transformers_logprobs(folder, TOKENS[:3] + ids)[2:]
    expected += transformers_logprobs(folder, TOKENS[:3] + ids[:3] + TOKENS[3:6])[5:]
    assert [token.logprob for token in reply] + after == pytest.approx(expected, abs=2e-4)
