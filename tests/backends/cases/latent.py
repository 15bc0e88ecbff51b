"""Latent attention, and the matmul by heads that goes with it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.cases.attention import compare, tolerance_of
from tests.backends.cases.cache import check_copied_slots
from tests.backends.cases.scenes import CACHE_FORMATS, Scene, Sequence, count_tokens
from tests.backends.rig import ROUNDING, assert_within, normal, pick, plain_step


class LatentScene(Scene):
    """A row of `qkv` holds the queries, then the key and the latent."""

    def __init__(self, rng, cache_dtype, **fixed):
        shape = {
            "head_size": pick(rng, 8, 16, 64),
            "latent_size": pick(rng, 24, 64, 128),
            "sharing": pick(rng, 1, 2, 7),
        }
        plain = {"kv_heads": 1, "normed": False, "soft_cap": None, "window": None}
        super().__init__(rng, cache_dtype, **plain | shape | fixed)
        self.query_size = self.head_size + self.latent_size
        self.width = (self.heads + 1) * self.query_size
        layout = self.cache["layout"]
        groups = tuple(replace(spec, latent_size=self.latent_size) for spec in layout.groups)
        self.cache |= {"layout": replace(layout, groups=groups), "rotary_size": self.head_size}
        self.norm = 1 + normal(rng, self.latent_size, scale=0.1)

    def build(self, backend):
        norm = backend.load_vector(self.norm)
        layer = replace(self.layer(backend), scale=self.query_size**-0.5, value_norm=norm)
        edge = self.heads * self.query_size

        def forward(ops, rig):
            ops.store_latent(rig.feed(ops, "qkv", self.query_size, slice(edge, None)), layer)
            rig.tap(ops, "y", ops.attention(rig.feed(ops, "qkv", edge, slice(edge)), layer))

        return forward


class LatentCases:
    @pytest.mark.parametrize("cache_dtype", CACHE_FORMATS)
    def test_latent_attention(self, subject, cache_dtype):
        subject.need(cache_dtype)
        for rng in subject.generators(most=2):
            scene = LatentScene(rng, cache_dtype, sharing=2)
            sinks = Sequence(scene, 4)
            ring = Sequence(scene, 84, 70, [sinks])
            chunks = [sinks.chunk(4), *map(ring.chunk, (80, 3, 1))]
            bound = tolerance_of(subject, cache_dtype)
            compare(subject, scene, map(scene.step, chunks), scene.qkv, bound)

    @pytest.mark.parametrize(("block_size", "heads"), [(8, 16), (256, 50)])
    def test_latent_attention_at_the_published_size(self, subject, block_size, heads):
        shape = {"head_size": 64, "latent_size": 512, "block_size": block_size, "sharing": heads}
        scene = LatentScene(np.random.default_rng(0), subject.dtype, groups=1, **shape)
        rigs, sequence = subject.beside_reference(scene.build, **scene.cache), Sequence(scene, 6)
        bound = tolerance_of(subject, subject.dtype)
        for step in (scene.step(sequence.chunk(count, probe=True)) for count in (5, 1)):
            qkv = scene.qkv(count_tokens(step))
            assert_within(*(rig.run(step, qkv=qkv)["y"] for rig in rigs), bound)
            actual, expected = (np.array(rig.result.attention) for rig in rigs)
            assert_within(actual, expected, bound * expected)

    def test_a_large_rotated_key_leaves_the_latent_its_precision_in_int8(self, subject):
        scene = LatentScene(np.random.default_rng(0), "int8", sharing=2)
        qkv = scene.qkv(8)
        qkv[:, -scene.query_size : -scene.latent_size] *= 1024
        step = scene.step(Sequence(scene, 8, window=1).chunk(8))  # each sees only itself
        y = subject.rig(scene.build, **scene.cache).run(step, qkv=qkv)["y"]
        latents = qkv[:, -scene.latent_size :]
        normed = latents / np.sqrt((latents**2).mean(axis=1, keepdims=True)) * scene.norm
        assert_within(y, np.tile(normed, 2), 0.04)

    @pytest.mark.parametrize("cache_dtype", ["bfloat16", "int8"])
    def test_copied_latents_serve_as_the_originals(self, subject, cache_dtype):
        subject.need(cache_dtype)
        for rng in subject.generators(most=2):
            check_copied_slots(subject, LatentScene(rng, cache_dtype, sharing=2))

    @pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8"])
    def test_a_matrix_for_each_head(self, subject, weights):
        subject.need(weights)
        options = {"quantization": "int8"} if weights == "int8" else {"dtype": weights}
        for rng in subject.generators():
            heads, kept = pick(rng, 1, 3), pick(rng, 0, 8, 64)
            outputs, inputs = pick(rng, 24, 128), pick(rng, 16, 40, 160)
            matrices = normal(rng, heads, outputs, inputs, scale=inputs**-0.5)
            x = normal(rng, pick(rng, 1, 110), heads, kept + inputs)

            def build(backend, matrices=matrices, width=x[0].size):
                weight = backend.load_heads(matrices)
                return lambda ops, rig: rig.tap(
                    ops, "y", ops.head_linear(rig.feed(ops, "x", width), weight)
                )

            step = plain_step([0] * len(x))
            y = subject.rig(build, **options).run(step, x=x.reshape(len(x), -1))["y"]
            y = y.reshape(len(x), heads, -1)
            assert np.array_equal(y[..., :kept], x[..., :kept])
            expected = np.einsum("thi,hoi->tho", x[..., kept:], matrices)
            bound = 24 * max(ROUNDING[weights], subject.rounding) + 1e-5
            assert_within(y[..., kept:], expected, bound)
