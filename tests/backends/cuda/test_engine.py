"""The whole engine on the cuda backend. On a GPU these run where its packages are installed."""

import numpy as np
import pytest

for package in ("transformers", "msgspec", "psutil"):
    pytest.importorskip(package)

from ringserve.backends.cuda.step_runner import StepRunner  # noqa: E402
from ringserve.models.convert import write_quantized  # noqa: E402
from ringserve.request import StructuredOutputsParams  # noqa: E402
from tests.backends.cuda.subjects import ON_GPU  # noqa: E402
from tests.support.checkpoints import tiny_checkpoint  # noqa: E402
from tests.support.engines import Driver, greedy, random_ids, running, scored, submit  # noqa: E402
from tests.support.naive import naive_logprobs  # noqa: E402

SMALL = {"max_num_seqs": 2, "max_model_len": 128, "kv_cache_memory_bytes": 1 << 20}
CUDA = SMALL | {"backend": "cuda", "dtype": "float16", "max_num_batched_tokens": 16}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), num_key_value_heads=1)


@pytest.fixture(scope="module")
def engine(model):
    with running(model, **CUDA | {"max_num_batched_tokens": 128}) as engine:
        yield engine


def assert_decodes_as_the_paper_does(engine, model, prompt, count, tolerance=0.03):
    params = greedy(count, logprobs=0, window=24, attention_sinks=4)
    ids, logprobs = zip(*scored(submit(engine, prompt, params)), strict=True)
    expected = naive_logprobs(model, [*prompt, *ids], sinks=4, window=24)[-count:]
    assert logprobs == pytest.approx(expected, abs=tolerance)


def test_decoding_across_the_wrap_of_a_ring(engine, model, monkeypatch):
    """The ring has 288 slots. Steps overlap, and are replayed from a graph."""
    launch, overlapped = StepRunner.launch, []

    def noting(steps, batch):
        overlapped.append(batch.token_ids[0] < 0 and steps.in_flight == 1 and bool(steps.graphs))
        return launch(steps, batch)

    monkeypatch.setattr(StepRunner, "launch", noting)
    assert_decodes_as_the_paper_does(engine, model, random_ids(282), 12)
    assert sum(overlapped) >= 10


def test_a_grammar_beside_a_seeded_sample(engine, model):
    pytest.importorskip("llguidance")
    choice = StructuredOutputsParams(choice=["ring", "stream"])
    requests = [
        greedy(8, structured_outputs=choice, ignore_eos=False),
        greedy(4, temperature=0.8, top_p=0.9, seed=1, repetition_penalty=1.3),
    ]

    def outputs(engine):
        generations = [submit(engine, random_ids(5), params) for params in requests]
        return [[token for token, _ in scored(each)] for each in generations]

    with running(model, backend="torch", **SMALL) as reference:
        assert outputs(engine) == outputs(reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, flags",
    [
        ("gemma2", {}),
        ("qwen3", {"kv_cache_dtype": "int8"}),
        ("phi3", {"dtype": "float32"}),
        ("llama", {"quantization": "int4"}),
        ("qwen2", {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "float32"}),
    ],
)
def test_a_stream_with_pins_and_an_archive_scores_as_on_the_torch_backend(tmp_path, family, flags):
    special = {"gemma2": {"sliding_window": 32}, "phi3": {"partial_rotary_factor": 0.5}}
    model = tiny_checkpoint(tmp_path, family, head_dim=16, **special.get(family, {}))
    if flags.get("quantization") == "int4":
        # With the flag, torch alone rounds activations to int8, and then archives other text.
        write_quantized(model, tmp_path / "int4", scheme="int4")
        model, flags = tmp_path / "int4", {}

    def scores(**changes):
        settings = CUDA | flags | {"max_num_batched_tokens": 64} | changes
        with (
            running(model, **settings) as engine,
            Driver(engine, window=128, archive=32, pin_budget=16) as stream,
        ):
            stream.score(random_ids(9))
            stream.score(random_ids(7, 1), pin=True)
            return np.array(stream.score(random_ids(260, 2)))

    expected, limit = scores(backend="torch"), 0.02
    if ON_GPU and flags.get("quantization") == "fp8":
        # FP8 tensor cores keep fewer bits of a sum, so some activations get the neighbouring code.
        unquantised = scores(backend="torch", quantization=None, kv_cache_dtype="auto")
        limit = abs(expected - unquantised).mean() / 2
    assert abs(scores() - expected).mean() < limit


@pytest.mark.slow
@pytest.mark.parametrize("tensor, pipeline", [(2, 1), (1, 2), (2, 2)])
def test_several_ranks(model, tensor, pipeline):
    import torch

    if ON_GPU and torch.cuda.device_count() < tensor * pipeline:
        pytest.skip(f"needs {tensor * pipeline} GPUs")
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    with running(model, **CUDA | sizes) as engine:
        assert "cuda" in engine.startup_lines[0]
        assert_decodes_as_the_paper_does(engine, model, random_ids(30), 6)
