"""The benchmarks still run. Peers are not built here, so only our own side is."""

import sys

import pytest

from benchmarks.compare.__main__ import ORDER
from benchmarks.compare.settings import ALL, best_settings
from ringserve.measure.workload import WORKS
from tests.support.checkpoints import tiny_checkpoint
from tests.support.wheels import ROOT, run

SMALL = [
    *("--threads", 1, "--window", 60, "--rounds", 1, "--decode-tokens", 8, "--prefill-tokens", 40),
    *("--batch-size", 3, "--input-len", 10, "--output-len", 5),
    *("--settings", "ringserve, int8, int8"),
]


@pytest.mark.parametrize(("kernel_set", "bits"), [("avx2", 8), ("avx512_bf16", 8), ("avx2", 4)])
def test_the_best_settings_exist(kernel_set, bits):
    assert {each for work in WORKS for each in best_settings(work, kernel_set, bits)} <= set(ALL)


def test_the_comparison_times_each_work_through_the_server(tiny_model):
    output = run(
        sys.executable, "-m", "benchmarks.compare", "--model", tiny_model, *SMALL, cwd=ROOT
    )
    rows = [line.split("|") for line in output.splitlines() if line.startswith("| ringserve")]
    assert len(rows) == len(ORDER)
    # Tokens a second: a tiny model's milliseconds can round to zero.
    assert all(float(row[2].replace(",", "")) > 0 for row in rows)


def test_chat_is_timed_with_and_without_a_draft(tiny_model):
    flags = ["--model", tiny_model, "--draft-model", tiny_model, "--settings", "int8, int8"]
    output = run(sys.executable, "-m", "benchmarks.compare", "--only", "chat", *flags, cwd=ROOT)
    plain, drafting = [line for line in output.splitlines() if line.startswith("| ringserve")]
    assert "no draft" in plain and drafting.endswith("| 6 of 6 |")


@pytest.mark.slow
def test_the_overheads_are_measured(tmp_path):
    model = tiny_checkpoint(tmp_path, vocab_size=32000)
    measures = ["wrap", "share", "start", "memory", "neighbour"]
    output = run(
        sys.executable, "-m", "benchmarks.overheads", *measures, "--model", model, cwd=ROOT
    )
    for words in ("near a wrap", "to the kernels", "first token", "Peak", "busy process"):
        assert words in output
