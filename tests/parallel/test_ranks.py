"""An engine on real ranks against the same engine in one process."""

import psutil
import pytest

from ringserve.config import EngineConfig
from ringserve.errors import StartupError
from ringserve.execution.ranks.group import RankGroup
from ringserve.execution.runner import Runner
from ringserve.request import SamplingParams, StructuredOutputsParams
from tests.parallel.servers import ranks_of
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import Driver, greedy, pool_bytes, random_ids, running, scored, submit

POOL = {"kv_cache_memory_bytes": 2 << 20, "max_model_len": 512, "max_num_batched_tokens": 64}
LAYOUTS = {
    "cpu, 2 by 2": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    "cpu, tensor 3": {"tensor_parallel_size": 3},
    "torch, tensor 2": {"tensor_parallel_size": 2, "backend": "torch"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The KV heads, layers, vocabulary and groups of 32 in the MLP do not divide by 2."""
    shape = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16, "vocab_size": 389}
    shape |= {"hidden_size": 96, "num_hidden_layers": 3, "intermediate_size": 160}
    return tiny_checkpoint(tmp_path_factory.mktemp("uneven"), **shape)


@pytest.fixture(scope="module")
def alone(model):
    with running(model, **POOL) as engine:
        yield engine


@pytest.fixture(scope="module", params=LAYOUTS)
def engine(model, request):
    before = set(ranks_of(psutil.Process()))
    with running(model, **POOL | LAYOUTS[request.param]) as engine:
        yield engine
    assert set(ranks_of(psutil.Process())) == before


def generate_together(engine):
    cases = [
        greedy(12, logprobs=3),
        greedy(12, logprobs=0, temperature=0.9, top_k=40, top_p=0.9, seed=1),
        greedy(12, logprobs=0, repetition_penalty=1.5, logit_bias={388: 4.0}),
        greedy(6, logprobs=0, n=2, temperature=1, seed=2),
        greedy(20, logprobs=0, window=16),
    ]
    started = [submit(engine, random_ids(30 * n + 1, n), case) for n, case in enumerate(cases)]
    return [token for generation in started for token in scored(generation)]


def test_requests(engine, alone):
    ours, expected = (dict(enumerate(generate_together(each))) for each in (engine, alone))
    assert len(expected) == 62
    assert ours == {n: pytest.approx(token, abs=1e-3) for n, token in expected.items()}


def test_one_stage_is_sent_the_next_step_before_its_tokens_are_known(engine, alone, monkeypatch):
    launch, placeholders = RankGroup.launch, []

    def noting(group, edits, batch):
        placeholders.append(batch is not None and min(batch.token_ids) < 0)
        return launch(group, edits, batch)

    def generate(engine):
        cases = [greedy(9, logprobs=0), greedy(14, logprobs=0, temperature=1, seed=4)]
        started = [submit(engine, random_ids(5, n), case) for n, case in enumerate(cases)]
        return [token_id for generation in started for token_id, _ in scored(generation)]

    monkeypatch.setattr(RankGroup, "launch", noting)
    assert generate(engine) == generate(alone)
    if engine.config.pipeline_parallel_size == 1:
        assert sum(placeholders) >= 12
    else:
        assert not any(placeholders)


def live_a_stream(engine):
    """Pins copy slots, and the archive is chosen by the attention that all ranks report."""
    with Driver(engine, window=128, archive=48, pin_budget=16) as stream:
        scores = stream.score(random_ids(60))[1:] + stream.score(random_ids(9), pin=True)
        scores += stream.score(random_ids(330, 1))
        replies = stream.generate(greedy(8))
        stream.do("rewind", keep_tokens=3)
        replies += stream.generate(greedy(4), question="What is the weather like?")
        return scores + stream.score(random_ids(20, 2)), replies


def test_a_stream_with_pins_an_archive_a_rewind_and_an_ask(engine, alone):
    (scores, replies), (expected_scores, expected_replies) = map(live_a_stream, (engine, alone))
    assert scores == pytest.approx(expected_scores, abs=1e-3)
    assert replies == expected_replies


def test_blocks_are_zeroed_on_every_rank(engine):
    with Driver(engine, window=32) as stream:
        stream.do("append", token_ids=random_ids(50))
        stream.do("generate", params=greedy(1))
        held = pool_bytes(engine)
    assert len(held) == engine.capacity.num_blocks * engine.layout.block_bytes
    # The keys and values of 50 tokens are there only if every rank has written its part.
    assert len(held) - held.count(0) > 0.95 * 50 * engine.layout.block_bytes / 16
    assert not any(pool_bytes(engine))


def test_bits_do_not_depend_on_the_batch(engine):
    if engine.config.backend == "torch":
        pytest.skip("only the cpu backend promises it")
    prompt, params = random_ids(40), greedy(10, logprobs=0)
    expected = scored(submit(engine, prompt, params))
    crowd = [submit(engine, random_ids(7 * n + 1, n), params) for n in range(6)]
    assert scored(submit(engine, prompt, params)) == expected
    assert all(map(scored, crowd))


def test_a_grammar_masks_the_whole_vocabulary(engine):
    choice = StructuredOutputsParams(choice=["rise", "fall"])
    params = SamplingParams(max_tokens=20, seed=3, structured_outputs=choice)
    assert "".join(delta.text for delta in submit(engine, [5], params)) in ("rise", "fall")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"tensor_parallel_size": 7}, "6 attention heads"),
        ({"tensor_parallel_size": 0}, "--tensor-parallel-size"),
        ({"pipeline_parallel_size": "2"}, "--pipeline-parallel-size"),
        ({"pipeline_parallel_size": 2, "distributed_executor_backend": "uni"}, "one process"),
        ({"distributed_executor_backend": "slurm"}, "use mp or ray"),
        ({"pipeline_parallel_size": 2, "backend": "tpu"}, "no backend 'tpu'"),
    ],
)
def test_refusals_leave_no_rank_behind(model, flags, words):
    before = set(ranks_of(psutil.Process()))
    with pytest.raises(StartupError, match=words):
        Runner(EngineConfig(model=str(model), **flags))
    assert set(ranks_of(psutil.Process())) == before
