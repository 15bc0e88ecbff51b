"""Engines in this process, and streams on them without a socket."""

import contextlib
import dataclasses
import itertools
import queue
import random
from concurrent.futures import Future

from ringserve.config import EngineConfig
from ringserve.frontend.engine import Engine
from ringserve.frontend.streams.stream import StreamProcessor
from ringserve.protocol.frames import FRAMES
from ringserve.request import Request, SamplingParams


@contextlib.contextmanager
def running(model, **flags):
    defaults = {"threads": 1, "kv_cache_memory_bytes": 64 << 20, "use_tqdm_on_load": False}
    engine = Engine(EngineConfig(model=str(model), **defaults | flags))
    try:
        yield engine
    finally:
        engine.close()


def random_ids(count, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(3, 384) for _ in range(count)]


def greedy(max_tokens, **params):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | params, max_tokens=max_tokens)


def submit(engine, prompt, params, queue=None, **fields):
    return engine.submit(Request(prompt_token_ids=prompt, params=params, **fields), queue=queue)


def scored(generation, index=0):
    """One choice's (token id, log-probability) pairs."""
    deltas = [delta for delta in generation if delta.index == index]
    return [(token.token_id, token.logprob) for delta in deltas for token in delta.tokens]


def between_steps(engine, action):
    """Run `action` on the core's thread, and return its result."""
    result = Future()
    engine.client.core.call_soon(lambda: result.set_result(action()))
    return result.result(300)


def pool_bytes(engine):
    blocks = range(engine.capacity.num_blocks)
    return between_steps(engine, lambda: engine.runner.read_blocks(blocks))


class Driver:
    """Sends commands to a stream and waits for their replies."""

    def __init__(self, engine, owner="", **options):
        self.replies = queue.Queue()
        opening = FRAMES["open"](**{"type": "open", "format": "raw"} | options)
        self.stream = StreamProcessor(engine, opening, self.replies.put, owner)
        self._ids = itertools.count()

    def send(self, kind, params=None, question=None, **fields):
        if params is not None:
            given, known = dataclasses.asdict(params), FRAMES[kind].model_fields
            given["logit_bias"] = {str(k): v for k, v in (params.logit_bias or {}).items()}
            fields |= {name: value for name, value in given.items() if name in known}
        if question is not None:
            kind, fields["text"] = "ask", question
        if "token_ids" in fields:
            fields["token_ids"] = list(fields["token_ids"])
        frame = FRAMES[kind](**{"type": kind, "id": next(self._ids)} | fields)
        self.stream.submit(frame)
        return frame.id

    def until(self, command_id):
        """All replies up to the last one of that command."""
        replies = [self.replies.get(timeout=300)]
        while replies[-1]["id"] != command_id or replies[-1]["type"] in ("token", "tool_call"):
            replies.append(self.replies.get(timeout=300))
        return replies

    def do(self, kind, **fields):
        return self.until(self.send(kind, **fields))[-1]

    def score(self, token_ids, **fields):
        return self.do("append", token_ids=token_ids, logprobs=True, **fields)["logprobs"]

    def generate(self, params, **fields):
        """The replies without their ids, so that two streams' can be compared."""
        replies = self.until(self.send("generate", params=params, **fields))
        return [{key: value for key, value in r.items() if key != "id"} for r in replies]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        assert self.do("close")["type"] == "closed"
