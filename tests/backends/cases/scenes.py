"""Random attention layers, and sequences whose segments stand for sinks, pins and rings."""

from array import array

import numpy as np

from ringserve.backends.protocol import AttentionLayer
from ringserve.step import UNBOUNDED, Chunk, Segment, Step
from tests.backends.rig import MAX_TOKENS, normal, pick
from tests.support.layouts import uniform_layout

CACHE_FORMATS = ["float32", "float16", "bfloat16", "int8", "fp8"]
POOL_TOKENS = 4096
_LONGEST_CHUNK = MAX_TOKENS // 2


class Scene:
    """One layer of a random shape, in the last group and layer of its cache unless it probes."""

    def __init__(self, rng, cache_dtype, **fixed):
        self.rng = rng
        choices = {
            "head_size": pick(rng, 16, 32, 64, 64, 80, 128, 256),
            "block_size": pick(rng, 8, 16, 16, 32, 128),
            "kv_heads": pick(rng, 1, 2, 3),
            "sharing": pick(rng, 1, 2, 3, 4, 8),
            "soft_cap": pick(rng, None, None, 2.0),
            "window": pick(rng, None, None, 9, 150),
            "normed": pick(rng, False, False, True),
            "groups": pick(rng, 1, 2),
            "uses_rope": True,
            "sink_logits": False,
            "value_norm": False,
        }
        vars(self).update(choices | fixed)
        self.heads = self.kv_heads * self.sharing
        self.width = (self.heads + 2 * self.kv_heads) * self.head_size
        windows = (*[None] * (self.groups - 1), self.window)
        layout = uniform_layout(
            windows, 2, self.kv_heads, self.head_size, self.block_size, cache_dtype
        )
        self.cache = {
            "layout": layout,
            "num_blocks": POOL_TOKENS // self.block_size + 3,
            "rotary_size": self.head_size // pick(rng, 1, 1, 2),
        }
        self._norms = [1 + normal(rng, self.head_size, scale=0.1) for _ in range(2)]
        self.scales = {"key_scale": pick(rng, 1.0, 0.05), "value_scale": pick(rng, 1.0, 0.125)}
        # Mostly in runs, as a pool hands them out, and from the last block on.
        runs = np.array_split(np.arange(self.cache["num_blocks"]), 9)
        self._free = np.concatenate([*map(runs.__getitem__, rng.permutation(8)), runs[8]]).tolist()

    def layer(self, backend):
        norms = [backend.load_vector(norm) if self.normed else None for norm in self._norms]
        sinks = np.linspace(-2, 4, self.heads, dtype=np.float32)
        return AttentionLayer(
            group=self.groups - 1,
            index=1,
            num_heads=self.heads,
            scale=self.head_size**-0.5,
            soft_cap=self.soft_cap,
            window=self.window,
            query_norm=norms[0],
            key_norm=norms[1],
            norm_eps=1e-5,
            value_norm=backend.load_vector(self._norms[0]) if self.value_norm else None,
            uses_rope=self.uses_rope,
            sink_logits=backend.load_vector(sinks) if self.sink_logits else None,
            **self.scales,
        )

    def build(self, backend):
        layer = self.layer(backend)

        def forward(ops, rig):
            queries = ops.rope_store(rig.feed(ops, "qkv", self.width), layer)
            rig.tap(ops, "y", ops.attention(queries, layer))

        return forward

    def take_blocks(self, tokens):
        count = -(-tokens // self.block_size)
        taken, self._free = self._free[-count:], self._free[:-count]
        assert len(taken) == count
        return array("i", taken)

    def step(self, *chunks):
        for chunk in chunks:
            chunk.segments = chunk.segments[:1] * self.groups
        return Step(chunks=list(chunks))

    def qkv(self, tokens):
        return normal(self.rng, tokens, self.width)


class Sequence:
    """Ordinary if `window` is None. Otherwise a ring at a far position, after some fixed spans."""

    def __init__(self, scene, length, window=None, spans=(), rng=None):
        rng = rng or scene.rng
        self.window = window
        self.start = 0 if window is None else pick(rng, 40, 10**12)
        self.position, self.end = self.start, self.start + length
        self.offset = 0 if window is None else int(rng.integers(300)) - pick(rng, 0, self.start)
        held = length if window is None else window + _LONGEST_CHUNK + scene.block_size
        self.blocks = scene.take_blocks(held)
        # Each is a finished ordinary sequence, with the rule under which this one meets it: sinks
        # meet a query that stands still, and pins come into sight at some distance.
        self._spans = [
            (span, pick(rng, 0, self.start + length // 2), int(rng.integers(5, 60)), moves)
            for span, moves in zip(spans, (False, True, False), strict=False)
        ]

    def chunk(self, count, probe=False):
        position, count = self.position, min(count, self.end - self.position)
        self.position += count
        segments = [
            Segment(span.blocks, 0, span.end, span.end + gap + moves * moved, moves, near=near)
            for span, near, gap, moves in self._spans
            for moved in [position - self.start]
        ]
        far = self.window or UNBOUNDED
        start = max(self.start, position - far + 1)
        segments.append(
            Segment(self.blocks, start, self.position, position, offset=self.offset, far=far)
        )
        return Chunk([0] * count, position, [segments], probe=probe)


def conversation(scene, probe=False):
    """Steps that fill some spans, then run a ring over them beside an ordinary sequence."""
    rng = scene.rng
    spans = [Sequence(scene, size) for size in (4, 21, 1)[: rng.integers(4)]]
    if spans:
        yield scene.step(*(span.chunk(span.end) for span in spans))
    ring = Sequence(scene, pick(rng, 150, 400), pick(rng, 1, 7, 40, 270), spans)
    sequences = [ring, Sequence(scene, pick(rng, 30, 300))]
    while live := [each for each in sequences if each.position < each.end]:
        sizes = [pick(rng, 1, 3, 37, _LONGEST_CHUNK, _LONGEST_CHUNK) for _ in live]
        yield scene.step(*(each.chunk(size, probe) for each, size in zip(live, sizes, strict=True)))
    for each in sequences:
        each.end += 1
    yield scene.step(*(each.chunk(1, probe) for each in sequences))


def count_tokens(step):
    return sum(len(chunk.token_ids) for chunk in step.chunks)
