"""A server that turns work away says so in its metrics."""

import httpx

from tests.server.api import COMPLETIONS, ENDLESS, Api
from tests.support.server import serve, wait_until
from tests.support.streams import Socket


def test_refusals_capacity_and_backlog_are_counted(tiny_model):
    flags = ["--threads", 1, "--max-num-queued-reqs", 2, "--max-model-len", 512, "--window", 64]
    with (
        serve(*flags, "--kv-cache-memory-bytes", "800K", model=tiny_model) as server,
        Api(server.url) as api,
    ):

        def refused(reason):
            lines = httpx.get(f"{server.url}/metrics").text.splitlines()
            return float(next(line for line in lines if f'reason="{reason}"' in line).split()[-1])

        assert server.metrics()["ringserve:streams_capacity"] == 1
        api.ok(COMPLETIONS, prompt="a", n=2, max_tokens=5, ignore_eos=True)
        metrics = server.metrics()
        assert metrics["vllm:request_max_num_generation_tokens_count"] == 1
        assert metrics["vllm:request_max_num_generation_tokens_sum"] == 5
        decode = metrics["vllm:request_decode_time_seconds_sum"]
        assert abs(metrics["vllm:request_time_per_output_token_seconds_sum"] - decode / 4) < 1e-9
        assert 0 < metrics["vllm:request_prefill_time_seconds_sum"] < 60

        with api.stream("POST", COMPLETIONS, json=ENDLESS | {"n": 2, "stream": True}):
            api.refused(COMPLETIONS, 503, prompt="a")
        wait_until(lambda: not server.metrics()["vllm:kv_cache_usage_perc"])
        with Socket(server).open() as first, Socket(server) as second:
            assert second.call("open", format="raw")["code"] == "overloaded"
            assert (refused("queue_full"), refused("kv_cache")) == (1, 1)
            assert server.metrics()["ringserve:refused_total"] == 2
            first.call("append", token_ids=[5])
            first.send("generate", ignore_eos=True)
            first.send("append", token_ids=[5] * 70)
            wait_until(lambda: server.metrics()["ringserve:stream_queued_tokens"] == 70)
