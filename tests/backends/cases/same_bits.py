"""A fixed order of summation: a row's bits depend on nothing but its own inputs."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.cases.experts import Moe
from tests.backends.cases.latent import LatentScene
from tests.backends.cases.products import WEIGHT_FORMATS, Matmul
from tests.backends.cases.recurrent import RecurrentScene
from tests.backends.cases.scenes import CACHE_FORMATS, Scene, Sequence
from tests.backends.rig import normal, pick


def _attend(rig, scene, spans, window, qkv, sizes, neighbour=None):
    """One sequence's outputs, in blocks of its own and in chunks of random sizes."""
    sequence = Sequence(scene, len(qkv), window, spans, rng=np.random.default_rng(len(qkv)))
    outputs = []
    while len(qkv):
        own = sequence.chunk(pick(scene.rng, *sizes), probe=bool(neighbour))
        count = len(own.token_ids)
        others = [neighbour.chunk(pick(scene.rng, 1, 2))] if neighbour else []
        padding = scene.qkv(sum(len(chunk.token_ids) for chunk in others))
        y = rig.run(scene.step(*others, own), qkv=np.concatenate([padding, qkv[:count]]))["y"]
        outputs.append(y[-count:])
        qkv = qkv[count:]
    return np.concatenate(outputs)


def _check_attention(subject, scene):
    rng, sinks = scene.rng, Sequence(scene, 4)
    fill, sink_qkv = scene.step(sinks.chunk(4)), scene.qkv(4)
    window, qkv = pick(rng, None, 40, 300), scene.qkv(rng.integers(520, 600))
    spans = [sinks] if window else []
    results = []
    for threads, sizes, neighbour in (
        (1, [80], None),
        (3, [1, 1, 2, 5, 16, 49], Sequence(scene, 500)),
    ):
        rig = replace(subject, threads=threads).rig(scene.build, **scene.cache)
        rig.run(fill, qkv=sink_qkv)
        results.append(_attend(rig, scene, spans, window, qkv, sizes, neighbour).tobytes())
    assert results[0] == results[1]


class SameBitsCases:
    @pytest.mark.parametrize("activation", [None, "silu"])
    @pytest.mark.parametrize("weights", WEIGHT_FORMATS)
    def test_a_products_row_ignores_the_batch_and_the_threads(self, subject, weights, activation):
        for rng in subject.generators():
            product = Matmul(rng, subject, weights, activation)
            product.x = normal(rng, 150, product.inputs)
            whole = product.run(replace(subject, threads=3).rig(product.build, **product.options))
            rig = replace(subject, threads=1).rig(product.build, **product.options)
            for count in range(1, 15):
                rows = rng.permutation(len(whole))[:count]
                assert product.run(rig, rows).tobytes() == whole[rows].tobytes()

    @pytest.mark.parametrize("weights", ["bfloat16", "int8", "fp8"])
    def test_a_tokens_experts_ignore_the_batch_and_the_threads(self, subject, weights):
        for rng in subject.generators():
            moe = Moe(rng, subject, weights)
            moe.x, moe.seen = normal(rng, 2, 150, moe.hidden)
            whole = moe.run(replace(subject, threads=3).rig(moe.build, **moe.options))
            rig = replace(subject, threads=1).rig(moe.build, **moe.options)
            for count in (1, 2, 7, 40):
                rows = rng.permutation(len(whole))[:count]
                assert moe.run(rig, rows).tobytes() == whole[rows].tobytes()

    @pytest.mark.parametrize("cache_dtype", CACHE_FORMATS)
    def test_attention_ignores_chunks_blocks_neighbours_and_threads(self, subject, cache_dtype):
        for rng in subject.generators():
            _check_attention(subject, Scene(rng, cache_dtype, head_size=pick(rng, 32, 64, 80)))

    @pytest.mark.parametrize("cache_dtype", CACHE_FORMATS)
    def test_so_does_latent_attention(self, subject, cache_dtype):
        for rng in subject.generators(most=1):
            _check_attention(subject, LatentScene(rng, cache_dtype))

    @pytest.mark.parametrize("is_delta_net", [False, True])
    def test_recurrent_layers_keep_their_bits(self, subject, is_delta_net):
        for rng in subject.generators():
            scene = RecurrentScene(rng, is_delta_net)
            sequences, results = [scene.inputs(90), scene.inputs(40)], []
            for threads, count, sizes in ((1, 1, [90]), (3, 2, [1, 1, 2, 5, 33])):
                rig = replace(subject, threads=threads).rig(scene.build, **scene.cache)
                results.append(scene.run(rig, sequences[:count], sizes)[0].tobytes())
            assert results[0] == results[1]
