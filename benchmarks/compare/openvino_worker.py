"""Runs under OpenVINO's own Python: MODEL_FOLDER NAME=VALUE..., then one JSON call a line."""

import functools
import json
import sys
import time

import numpy as np
import openvino as ov
import openvino_genai as genai

FOLDER = sys.argv[1]
PROPERTIES = dict(argument.split("=") for argument in sys.argv[2:])
STATEFUL = PROPERTIES.pop("ATTENTION_BACKEND", None) == "SDPA"
BATCHED = PROPERTIES.pop("BATCHED") == "True"


def scheduler(batched: bool) -> genai.SchedulerConfig:
    config = genai.SchedulerConfig()
    config.cache_size = 2  # GB, allocated at the start so that no round pays for it
    config.max_num_batched_tokens = 512
    config.enable_prefix_caching = not batched  # it holds the long context between rounds
    return config


@functools.cache
def pipeline() -> genai.LLMPipeline:
    backend = (
        {"ATTENTION_BACKEND": "SDPA"} if STATEFUL else {"scheduler_config": scheduler(BATCHED)}
    )
    return genai.LLMPipeline(FOLDER, "CPU", **PROPERTIES, **backend)


class Stopwatch(genai.StreamerBase):
    def __init__(self) -> None:
        super().__init__()
        self.arrivals: list[float] = []

    def write(self, token: int | list[int]) -> genai.StreamingStatus:
        self.arrivals.append(time.perf_counter())
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


def complete(prompts: list[list[int]], max_tokens: int, streamer: Stopwatch | None = None) -> None:
    ids = np.array(prompts, dtype=np.int64)
    inputs = genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(np.ones_like(ids)))
    config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
    result = pipeline().generate(inputs, config, streamer)
    assert all(len(tokens) == max_tokens for tokens in result.tokens), "the peer stopped early"


def decode(context: list[int], count: int) -> list[float]:
    stopwatch = Stopwatch()
    complete([context], count, stopwatch)
    assert len(stopwatch.arrivals) == count, "the peer sent its tokens in groups"
    return stopwatch.arrivals


def logprobs(token_ids: list[int]) -> list[float]:
    """This always uses the paged cache, since only that pipeline can score a prompt."""
    scorer = genai.ContinuousBatchingPipeline(FOLDER, scheduler(True), "CPU", PROPERTIES)
    config = genai.GenerationConfig(max_new_tokens=0, echo=True, logprobs=1)
    handle = scorer.add_request(0, ov.Tensor(np.array([token_ids], dtype=np.int64)), config)
    while scorer.has_non_finished_requests():
        scorer.step()
    return list(handle.read_all()[0].generated_log_probs)[1:]


if __name__ == "__main__":
    calls = {call.__name__: call for call in (complete, decode, logprobs)}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(calls[name](*arguments)), flush=True)
