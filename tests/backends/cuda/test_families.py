"""Every family's tiny model on the cuda backend, on a ring, against Transformers."""

import pytest

for package in ("transformers", "msgspec", "psutil"):
    pytest.importorskip(package)

from tests.models.families import CASES, save_case  # noqa: E402
from tests.support.oracle import ring_logprobs  # noqa: E402
from tests.support.scoring import random_tokens, score, small_llm  # noqa: E402

TOKENS = random_tokens(48)
# The RoPE variants differ only on the host.
NAMES = [name for name in CASES if not name.startswith(("llama-", "phi3-"))]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_family(tmp_path, name):
    folder = save_case(tmp_path, name) / "new"
    flags = {"backend": "cuda", "dtype": "float32", "max_num_batched_tokens": 37, "max_num_seqs": 1}
    with small_llm(folder, enforce_eager=True, **flags) as llm:
        actual = score(llm, TOKENS, window=24, attention_sinks=4)
    assert actual == pytest.approx(ring_logprobs(folder, TOKENS, 4, 24), abs=2e-4)
