import json
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringserve.cli.main import main
from ringserve.config import EngineConfig
from ringserve.errors import RequestError
from ringserve.planner.node import Node, NodeSetup
from ringserve.planner.shape import find_shape
from ringserve.planner.simulator import POLICIES, simulate, work_of
from ringserve.planner.timing import Work
from ringserve.planner.workload import Arrival, synthetic
from ringserve.scheduling.ring import DEFAULT_SLACK, MAX_DRAFT
from tests.support.engines import between_steps, greedy, random_ids, running, submit

WINDOW = 64
RING_TOKENS = WINDOW + DEFAULT_SLACK + MAX_DRAFT + 16  # with its slack, and a block for the sinks
FLAGS = {"window": WINDOW, "max_model_len": 400, "max_num_batched_tokens": 64, "max_num_seqs": 12}


def gpu_node(model="llama-8b", **flags):
    shape = find_shape(model)
    return Node(
        NodeSetup(config=EngineConfig(**flags), shape=shape, hardware="h100", gpus_per_node=1)
    )


def play_on_engine(engine, node, arrivals, rings):
    """Run the real model, and let each request arrive when the modelled clock reaches it."""
    due, generations = deque(arrivals), deque()
    seen = {"clock": 0.0, "steps": 0, "wasted_slots": 0, "refused_too_long": 0}
    commit = engine.client.core.scheduler.commit

    def arrive():
        while due and due[0].time <= seen["clock"]:
            arrival = due.popleft()
            long = arrival.prompt_tokens + arrival.output_tokens > RING_TOKENS
            params = greedy(arrival.output_tokens, window=WINDOW if rings and long else None)
            try:
                generations.append(submit(engine, random_ids(arrival.prompt_tokens), params))
            except RequestError:
                seen["refused_too_long"] += 1

    def commit_and_count(batch, *rest):
        seen["clock"] += node.timing.step([work_of(scheduled) for scheduled in batch])
        commit(batch, *rest)
        seen["steps"] += 1
        seen["wasted_slots"] += engine.client.core.scheduler.pool.empty_slots
        arrive()

    engine.client.core.scheduler.commit = commit_and_count
    while due:
        seen["clock"] = max(seen["clock"], due[0].time)
        between_steps(engine, arrive)
        while generations:
            list(generations.popleft())
    del seen["clock"]
    stats = engine.stats()
    return seen | {"preemptions": stats.preemptions, "evicted_tokens": stats.evicted_tokens}


@pytest.mark.parametrize("policy", ["paged", "rings"])
@pytest.mark.parametrize("seed", [0, 1])
def test_waste_and_preemptions_equal_the_real_engines(tiny_model, policy, seed):
    flags = FLAGS | {"kv_cache_memory_bytes": 70 * 8192}
    node = gpu_node(str(tiny_model), **flags)
    arrivals = synthetic(60, 400, prompt=110, output=70, seed=seed)
    outcome = simulate(node, arrivals, policy)
    with running(tiny_model, **flags) as engine:
        real = play_on_engine(engine, node, arrivals, rings=policy == "rings")
    assert real == {name: getattr(outcome, name) for name in real}
    assert real["preemptions"] and real["wasted_slots"]
    assert real["evicted_tokens" if policy == "rings" else "refused_too_long"]


def test_one_request_takes_the_sum_of_its_steps():
    node = gpu_node(max_model_len=1000)
    outcomes = {policy: simulate(node, [Arrival(7, 100, 3)], policy) for policy in POLICIES}
    prefill = 1000 * node.timing.step([Work(100, 100)])
    decode = [1000 * node.timing.step([Work(1, context)]) for context in (101, 102)]
    for outcome in outcomes.values():
        assert outcome.queue_ms["p50"] == 0
        assert outcome.first_token_ms["p50"] == pytest.approx(prefill)
        assert outcome.total_ms["p99"] == pytest.approx(prefill + sum(decode))
    assert outcomes["paged"].wasted_slots == 12 + 11 + 10
    assert outcomes["contiguous"].wasted_slots == 908 + 907 + 906


def test_paging_wastes_less_and_rings_refuse_less():
    node = gpu_node(max_model_len=4096, window=1024, kv_cache_memory_bytes=2 << 30)
    arrivals = synthetic(60, 30, prompt=1500, output=30, seed=0)
    contiguous, paged, rings = (simulate(node, arrivals, policy) for policy in POLICIES)
    assert contiguous.waste > 0.5 and paged.waste < 0.02
    assert contiguous.queue_ms["p90"] > paged.queue_ms["p90"]
    assert contiguous.refused_too_long == paged.refused_too_long > rings.refused_too_long == 0


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    policy=st.sampled_from(POLICIES),
    seed=st.integers(0, 1000),
    blocks=st.integers(70, 200),
    queue=st.integers(1, 30),
    nodes=st.integers(1, 3),
)
def test_every_request_is_completed_or_refused(policy, seed, blocks, queue, nodes):
    node = gpu_node(**FLAGS, kv_cache_memory_bytes=blocks << 21, max_num_queued_reqs=queue)
    outcome = simulate(node, synthetic(25, 500, 150, 15, seed), policy, nodes)
    assert outcome.completed + outcome.refused_too_long + outcome.refused_overloaded == 25
    assert 0 <= outcome.waste < 1 and outcome.peak_pool_use <= 1


def test_a_fleet_of_100_plays_a_trace(tmp_path, capsys):
    trace = tmp_path / "trace.csv"
    trace.write_text("time,prompt_tokens,output_tokens\n" + "0,500,4\n" * 400)

    def paged(nodes):
        flags = f"llama-70b --hardware h100 --max-model-len 1k --nodes {nodes} --json".split()
        assert main(["plan", *flags, "--trace", str(trace)]) == 0
        return json.loads(capsys.readouterr().out)["policies"]["paged"]

    one, fleet = paged(1), paged(100)
    assert one["completed"] == fleet["completed"] == 400
    assert fleet["total_ms"]["p99"] < one["total_ms"]["p99"] / 50


def test_the_report_has_a_column_for_each_policy(capsys):
    flags = "llama-8b --hardware a100 --simulate --num-prompts 5 --output-len 3"
    assert main(["plan", *flags.split()]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["estimates", *POLICIES] in lines and ["Completed", "5", "5", "5"] in lines
