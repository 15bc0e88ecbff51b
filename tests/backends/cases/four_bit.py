"""Products with int4 and FP4 weights, against numpy."""

from dataclasses import replace

import numpy as np
import pytest

from ringserve.backends.protocol import QuantizedMatrix
from tests.backends.cases.experts import Moe
from tests.backends.rig import ROUNDING, assert_within, normal, pick, plain_step

KINDS = ["int4", "int4 with zero points", "fp4"]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def random_order(rng, inputs, padded):
    columns = inputs + (-inputs % 16 + 32) * padded
    return rng.permutation(np.arange(inputs - columns, inputs).clip(-1)).astype(np.int32)


def four_bit_matrix(rng, kind, outputs, inputs, group, order=None):
    columns = inputs if order is None else len(order)
    group = min(group, columns)
    groups = outputs, -(-columns // group)
    return QuantizedMatrix(
        format=kind.split()[0],
        codes=rng.integers(16, size=(outputs, columns), dtype=np.uint8),
        scales=normal(rng, *groups, scale=0.25 * inputs**-0.5),
        group=group,
        zero_points=rng.integers(16, size=groups, dtype=np.uint8) if "zero" in kind else None,
        input_order=order,
    )


def weights_of(matrix):
    def spread(by_group):
        return by_group.repeat(matrix.group, 1)[:, : matrix.codes.shape[1]]

    zero = 8 if matrix.zero_points is None else spread(matrix.zero_points)
    values = E2M1[matrix.codes] if matrix.format == "fp4" else matrix.codes.astype("f") - zero
    values = values * spread(matrix.scales)
    if matrix.input_order is None:
        return values
    return values @ (matrix.input_order[:, None] == np.arange(matrix.shape[1])).astype("f")


def exact_in_int8(rng, rows, inputs, order):
    """Activations of -1, 0 and 1. AVX2's scale covers a pair's sum, so no pair adds up to 2."""
    x = rng.integers(-1, 2, (rows, inputs)).astype(np.float32)
    columns = range(inputs) if order is None else order
    for left, right in zip(columns[::2], columns[1::2], strict=False):
        if min(left, right) >= 0:
            x[x[:, left] == x[:, right], right] = 0
    return x


def _linear(parts, bias):
    def build(backend):
        weight, inputs = backend.load_linear(parts, bias), parts[0].shape[1]
        return lambda ops, rig: rig.tap(ops, "y", ops.linear(rig.feed(ops, "x", inputs), weight))

    return build


class FourBitCases:
    @pytest.mark.parametrize("order", ["plain", "shuffled", "padded"])
    @pytest.mark.parametrize("kind", KINDS)
    def test_four_bit_product(self, subject, kind, order):
        for seed, _ in enumerate(subject.generators()):
            rng = np.random.default_rng([seed, len(kind), len(order)])
            inputs, group = pick(rng, 21, 64, 100, 272, 576), pick(rng, 16, 32, 48, 128, 1000)
            own = None if order == "plain" else random_order(rng, inputs, order == "padded")
            sizes = rng.integers(1, 60, size=rng.integers(1, 4))
            parts = [four_bit_matrix(rng, kind, size, inputs, group, own) for size in sizes]
            bias = pick(rng, None, normal(rng, sum(sizes)))
            x = exact_in_int8(rng, pick(rng, 1, 5, 31, 70), inputs, own)
            actual = subject.rig(_linear(parts, bias)).run(plain_step([0] * len(x)), x=x)["y"]
            matrix, bias = np.concatenate([*map(weights_of, parts)]), 0 if bias is None else bias
            size = np.abs(x) @ np.abs(matrix).T + np.abs(bias)
            assert_within(actual, x @ matrix.T + bias, (2 * subject.rounding + 1e-6) * size)

    @pytest.mark.parametrize("kind", KINDS)
    def test_every_four_bit_code_is_exact(self, subject, kind):
        matrix = four_bit_matrix(np.random.default_rng(0), kind, 16, 32, 32)
        codes = np.add.outer(np.arange(16), np.arange(32)).astype(np.uint8) % 16
        matrix = replace(matrix, codes=codes, scales=np.ones((16, 1), np.float32))
        rig, x = subject.rig(_linear([matrix], None)), np.eye(32, dtype=np.float32)
        actual = rig.run(plain_step([0] * 32), x=x)["y"]
        np.testing.assert_allclose(actual, weights_of(matrix).T, rtol=1e-6)

    @pytest.mark.parametrize("kind, ordered", [("fp4", False), (KINDS[1], True)])
    def test_four_bit_experts(self, subject, kind, ordered):
        """Each expert has its own order. The same weights in floats are the reference."""
        for rng in subject.generators():
            moe, group = Moe(rng, subject, subject.dtype), pick(rng, 16, 32)
            quantised, widened = [], []
            for expert in moe.experts:
                inward, outward = (
                    random_order(rng, each.shape[1], True) if ordered else None
                    for each in (expert.gate, expert.down)
                )
                parts = {
                    name: four_bit_matrix(rng, kind, *getattr(expert, name).shape, group, order)
                    for name, order in (("gate", inward), ("up", inward), ("down", outward))
                }
                quantised.append(replace(expert, **parts))
                widened.append(replace(expert, **{n: weights_of(m) for n, m in parts.items()}))
            moe.experts = quantised
            actual = moe.run(subject.rig(moe.build))
            moe.experts = widened
            expected = moe.run(subject.beside_reference(moe.build)[1])
            scale = np.abs(expected).max(axis=1, keepdims=True)
            assert_within(actual, expected, 16 * ROUNDING["int8"] * scale)
