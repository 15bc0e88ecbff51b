"""Edits of the pool."""

from array import array
from dataclasses import replace

import numpy as np
import pytest

from ringserve.step import Chunk, Segment, Step
from tests.backends.cases.products import FINITE_CODES, decode
from tests.backends.cases.scenes import CACHE_FORMATS, Scene, Sequence
from tests.backends.rig import assert_within


def _slots(sequence, size):
    return [sequence.blocks[i // size] * size + i % size for i in range(sequence.position)]


def check_copied_slots(subject, scene):
    rig = subject.rig(scene.build, **scene.cache)
    original, copy = Sequence(scene, 30), Sequence(scene, 33)
    rig.run(scene.step(original.chunk(29)), qkv=scene.qkv(29))
    # Three slots too high at first, and then down over themselves.
    copy.position, group = 32, scene.groups - 1
    slots = _slots(copy, scene.block_size)
    rig.backend.copy_slots(_slots(original, scene.block_size), slots[3:], group)
    rig.backend.copy_slots(slots[3:], slots[:-3], group)
    copy.position = 29
    qkv = np.repeat(scene.qkv(1), 2, axis=0)
    y = rig.run(scene.step(original.chunk(1), copy.chunk(1)), qkv=qkv)["y"]
    assert np.array_equal(y[0], y[1])


class CacheCases:
    def test_an_fp8_cache_rounds_to_the_nearest_even_code_and_saturates(self, subject):
        subject.need("fp8")
        scene = Scene(
            np.random.default_rng(0), "fp8", head_size=64, kv_heads=1, sharing=1, groups=1
        )
        exact = np.unique(decode(FINITE_CODES))
        between = [exact[:-1] + np.diff(exact) * share for share in (0.375, 0.5, 0.625)]
        values = np.resize(np.concatenate([exact, *between, [464, 1e4, -1e4]]), (16, 64))
        qkv = np.zeros((16, scene.width), np.float32)
        qkv[:, -64:] = values * scene.scales["value_scale"]
        step = scene.step(Sequence(scene, 16, window=1).chunk(16))  # each sees only itself
        rigs = subject.beside_reference(scene.build, **scene.cache)
        assert np.array_equal(*(rig.run(step, qkv=qkv)["y"] for rig in rigs))

    @pytest.mark.parametrize("cache_dtype", CACHE_FORMATS)
    def test_a_step_writes_only_its_blocks_and_zeroing_clears_them(self, subject, cache_dtype):
        subject.need(cache_dtype)
        scene = Scene(np.random.default_rng(1), cache_dtype, head_size=32, block_size=16)
        rig = subject.rig(scene.build, **scene.cache)
        kept, freed = Sequence(scene, 20), Sequence(scene, 40)
        rig.run(scene.step(kept.chunk(20), freed.chunk(40)), qkv=scene.qkv(60))
        before = rig.backend.read_blocks(kept.blocks)
        assert len(before) == len(kept.blocks) * rig.layout.block_bytes
        assert all(any(rig.backend.read_blocks([block])) for block in kept.blocks + freed.blocks)

        rig.backend.zero_blocks(freed.blocks)
        others = sorted(set(range(scene.cache["num_blocks"])) - set(kept.blocks))
        assert not np.frombuffer(rig.backend.read_blocks(others), np.uint8).any()
        assert rig.backend.read_blocks(kept.blocks) == before

    @pytest.mark.parametrize("cache_dtype", CACHE_FORMATS)
    def test_copied_slots_serve_as_the_originals(self, subject, cache_dtype):
        subject.need(cache_dtype)
        for rng in subject.generators():
            check_copied_slots(subject, Scene(rng, cache_dtype))

    @pytest.mark.parametrize("cache_dtype", CACHE_FORMATS)
    def test_written_blocks_serve_as_the_originals(self, subject, cache_dtype):
        subject.need(cache_dtype)
        scene = Scene(np.random.default_rng(2), cache_dtype, head_size=32, block_size=16)
        rig = subject.rig(scene.build, **scene.cache)
        original, copy = Sequence(scene, 30), Sequence(scene, 30)
        rig.run(scene.step(original.chunk(29)), qkv=scene.qkv(29))
        rig.backend.write_blocks(copy.blocks, rig.backend.read_blocks(original.blocks))
        copy.position, qkv = 29, np.repeat(scene.qkv(1), 2, axis=0)
        y = rig.run(scene.step(original.chunk(1), copy.chunk(1)), qkv=qkv)["y"]
        assert np.array_equal(y[0], y[1])

    @pytest.mark.parametrize("cache_dtype", ["int8", "float16"])
    def test_groups_of_other_shapes_share_one_pool(self, subject, cache_dtype):
        """Their blocks alternate, and neither steps nor edits of one group touch the other's."""
        subject.need(cache_dtype)
        rng, alike = np.random.default_rng(0), {"block_size": 16, "groups": 1, "window": None}
        scenes = [
            Scene(rng, cache_dtype, head_size=size, kv_heads=heads, **alike)
            for size, heads in ((64, 1), (32, 3))
        ]
        groups = tuple(scene.cache["layout"].groups[0] for scene in scenes)
        layout = replace(scenes[0].cache["layout"], groups=groups)

        def build(backend):
            layers = [replace(scene.layer(backend), group=n) for n, scene in enumerate(scenes)]

            def forward(ops, rig):
                for name, scene, layer in zip("ab", scenes, layers, strict=True):
                    queries = ops.rope_store(rig.feed(ops, name, scene.width), layer)
                    rig.tap(ops, name, ops.attention(queries, layer))

            return forward

        def step(first_block, position, count):
            tables = [array("i", range(first_block + n, first_block + 6, 2)) for n in range(2)]
            segments = [[Segment(table, 0, position + count, position)] for table in tables]
            return Step(chunks=[Chunk([0] * count, position, segments)])

        prompt, last = ({n: s.qkv(k) for n, s in zip("ab", scenes, strict=True)} for k in (40, 1))
        outputs = []
        for rig in subject.beside_reference(build, layout=layout, num_blocks=12):
            rig.run(step(0, 0, 40), **prompt)
            for group in range(2):
                slots = [(group + i // 16 * 2) * 16 + i % 16 for i in range(40)]
                rig.backend.copy_slots(slots, [slot + 6 * 16 for slot in slots], group)
            rig.backend.zero_blocks(range(6))
            assert rig.backend.read_blocks(range(6)) == bytes(6 * layout.block_bytes)
            outputs.append(rig.run(step(6, 40, 1), **last))
        for name in "ab":
            assert_within(outputs[0][name], outputs[1][name], 0.07)
