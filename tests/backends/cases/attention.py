"""RoPE, storing and attention over segments."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.cases.scenes import CACHE_FORMATS, Scene, Sequence, conversation, count_tokens
from tests.backends.rig import ROUNDING, assert_within


def tolerance_of(subject, cache_dtype):
    """For values of unit variance. A backend may round queries and probabilities as it does keys,
    though to no fewer than 8 bits."""
    return 16 * max(min(ROUNDING[cache_dtype], 2**-8), subject.rounding) + 2e-5


def compare(subject, scene, steps, make_qkv, tolerance):
    rigs = subject.beside_reference(scene.build, **scene.cache)
    for step in steps:
        qkv = make_qkv(count_tokens(step))
        actual, expected = (rig.run(step, qkv=qkv)["y"] for rig in rigs)
        assert_within(actual, expected, tolerance)
        assert np.abs(actual - expected).mean() < tolerance / 8


class AttentionCases:
    @pytest.mark.parametrize("cache_dtype", CACHE_FORMATS)
    def test_attention(self, subject, cache_dtype):
        subject.need(cache_dtype)
        for rng in subject.generators():
            scene = Scene(rng, cache_dtype)
            tolerance = tolerance_of(subject, cache_dtype)
            compare(subject, scene, conversation(scene), scene.qkv, tolerance)

    @pytest.mark.parametrize("head_size", [8, 96, 256, 512])
    def test_attention_at_a_head_size(self, subject, head_size):
        scene = Scene(np.random.default_rng(head_size), subject.dtype, head_size=head_size)
        sequence = Sequence(scene, 71)
        steps = [scene.step(sequence.chunk(count)) for count in (70, 1)]
        compare(subject, scene, steps, scene.qkv, tolerance_of(subject, subject.dtype))

    @pytest.mark.parametrize("cache_dtype", CACHE_FORMATS)
    def test_each_query_sees_exactly_its_keys(self, subject, cache_dtype):
        """With equal scores and values of 1 and -1, one key too many or too few among hundreds
        shows even in the coarsest format."""
        subject.need(cache_dtype)
        for rng in subject.generators():
            scene = Scene(rng, cache_dtype, head_size=32)

            def make_qkv(tokens, scene=scene):
                qkv = np.where(scene.qkv(tokens) < 0, np.float32(-1), np.float32(1))
                qkv[:, : scene.heads * scene.head_size] = 0
                return qkv

            compare(subject, scene, conversation(scene), make_qkv, 1e-4 + 2 * subject.rounding)

    @pytest.mark.parametrize(
        "feature", [{"uses_rope": False}, {"sink_logits": True}, {"value_norm": True}], ids=str
    )
    def test_attention_with_a_familys_feature(self, subject, feature):
        for rng in subject.generators():
            scene = Scene(rng, subject.dtype, head_size=32, **feature)
            tolerance = tolerance_of(subject, subject.dtype)
            compare(subject, scene, conversation(scene), scene.qkv, tolerance)

    def test_a_layer_reads_the_keys_and_values_of_another(self, subject):
        scene = Scene(np.random.default_rng(0), subject.dtype, head_size=32, normed=True)
        width = scene.heads * scene.head_size

        def build(backend):
            owner = scene.layer(backend)
            sharer = replace(owner, shares_kv=True, key_norm=None)

            def forward(ops, rig):
                for layer, name, size in ((owner, "qkv", scene.width), (sharer, "q", width)):
                    queries = ops.rope_store(rig.feed(ops, name, size), layer)
                    rig.tap(ops, name, ops.attention(queries, layer))

            return forward

        rig, sequence = subject.rig(build, **scene.cache), Sequence(scene, 41)
        for count in (40, 1):
            qkv = scene.qkv(count)
            outputs = rig.run(scene.step(sequence.chunk(count)), qkv=qkv, q=qkv[:, :width])
            assert outputs["q"].any() and np.array_equal(outputs["q"], outputs["qkv"])

    def test_probes_report_each_keys_share(self, subject):
        for seed, rng in enumerate(subject.generators()):
            scene = Scene(rng, subject.dtype, groups=1, head_size=32, sink_logits=seed % 2 == 0)
            rigs = subject.beside_reference(scene.build, **scene.cache)
            for step in conversation(scene, probe=True):
                qkv = scene.qkv(count_tokens(step))
                for rig in rigs:
                    rig.run(step, qkv=qkv)
                for actual, expected in zip(*(rig.result.attention for rig in rigs), strict=True):
                    bound = tolerance_of(subject, subject.dtype) * np.array(expected)
                    assert_within(actual, expected, bound)
