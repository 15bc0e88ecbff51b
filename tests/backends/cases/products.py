"""Matrix products in every format of weights."""

import numpy as np
import pytest
import torch

from ringserve.backends.protocol import QuantizedMatrix
from tests.backends.rig import ROUNDING, assert_within, normal, pick, plain_step

WEIGHT_FORMATS = ["float32", "float16", "bfloat16", "int8", "fp8"]
FINITE_CODES = np.array([code for code in range(256) if code & 0x7F != 0x7F], np.uint8)


def decode(codes):
    return torch.tensor(codes).view(torch.float8_e4m3fn).float().numpy()


class Matmul:
    """A product of a random shape, which ends inside a tile in every direction more often than
    not."""

    def __init__(self, rng, subject, weights, activation=None):
        subject.need(weights)
        self.activation = activation
        self.options = {"dtype": subject.dtype if weights in ("int8", "fp8") else weights}
        self.options["quantization"] = "int8" if weights == "int8" else None
        self.inputs = pick(rng, 20, 32, 100, 192, 272, 576)
        self.x = normal(rng, pick(rng, 1, 2, 5, 13, 31, 70), self.inputs)
        sizes = rng.integers(1, 90, size=rng.integers(1, 4))
        sizes = [sizes[0]] * 2 if activation else sizes
        if weights == "fp8":
            group = pick(rng, self.inputs, self.inputs, 16, 48, 128)
            self.parts = [fp8_matrix(rng, size, self.inputs, group) for size in sizes]
        else:
            self.parts = [normal(rng, size, self.inputs, scale=self.inputs**-0.5) for size in sizes]
        self.bias = None if activation else pick(rng, None, normal(rng, sum(sizes)))
        # A product of inputs that the format holds is exact but for its float32 sum. In int8, each
        # backend rounds both operands in its own way, and those errors add up like a random walk.
        walk = 16 * ROUNDING["int8"] * self.inputs**-0.5
        self.error = 4 * subject.rounding + (walk if weights == "int8" else 1e-6)

    def build(self, backend):
        if self.activation:
            weight = backend.load_gated(*self.parts)
        else:
            weight = backend.load_linear(self.parts, self.bias)

        def forward(ops, rig):
            x = rig.feed(ops, "x", self.inputs)
            gated = self.activation
            rig.tap(
                ops, "y", ops.gated_linear(x, weight, gated) if gated else ops.linear(x, weight)
            )

        return forward

    def run(self, rig, rows=slice(None)):
        return rig.run(plain_step([0] * len(self.x[rows])), x=self.x[rows])["y"]

    def bound(self):
        matrix = np.concatenate([_widen(part) for part in self.parts])
        size = np.outer(np.linalg.norm(self.x, axis=1), np.linalg.norm(matrix, axis=1))
        if not self.activation:
            return self.error * (size + (0 if self.bias is None else np.abs(self.bias)))
        gate, up = np.split(np.abs(self.x @ matrix.T) + self.error * size, 2, axis=1)
        gate_size, up_size = np.split(size, 2, axis=1)
        return self.error * (1.2 * gate_size * up + up_size * gate)


def fp8_matrix(rng, outputs, inputs, group):
    scales = rng.uniform(1e-4, 1e-3, (outputs, -(-inputs // group))).astype(np.float32)
    return QuantizedMatrix(
        codes=rng.choice(FINITE_CODES, (outputs, inputs)), scales=scales, group=group
    )


def _widen(matrix):
    if not isinstance(matrix, QuantizedMatrix):
        return matrix
    return decode(matrix.codes) * matrix.scales.repeat(matrix.group, 1)[:, : matrix.shape[1]]


class ProductCases:
    @pytest.mark.parametrize("activation", [None, "silu", "gelu_tanh"])
    @pytest.mark.parametrize("weights", WEIGHT_FORMATS)
    def test_product(self, subject, weights, activation):
        for rng in subject.generators():
            product = Matmul(rng, subject, weights, activation)
            actual, expected = map(
                product.run, subject.beside_reference(product.build, **product.options)
            )
            assert_within(actual, expected, product.bound())

    def test_the_largest_bytes_do_not_saturate_a_sum(self, subject):
        for rng in subject.generators():
            product = Matmul(rng, subject, "int8")
            product.x = np.sign(product.x) * pick(rng, 1, np.sign(product.x), -np.sign(product.x))
            product.parts = [np.ones_like(part) * pick(rng, 1, -1) for part in product.parts]
            actual, expected = map(
                product.run, subject.beside_reference(product.build, **product.options)
            )
            # Equal inputs are all rounded one way, so their errors add up in full.
            assert_within(actual, expected, 4 * ROUNDING["int8"] * product.inputs)

    @pytest.mark.parametrize("weights", WEIGHT_FORMATS)
    def test_a_product_feeds_the_next(self, subject, weights):
        """A backend may hand the first result over in a form of its own."""
        for rng in subject.generators():
            first = Matmul(rng, subject, weights, "silu")
            width = len(first.parts[0])
            down = normal(rng, 40, width)
            down = fp8_matrix(rng, 40, width, width) if weights == "fp8" else down

            def build(backend, first=first, down=down):
                gate_up, second = backend.load_gated(*first.parts), backend.load_linear([down])

                def forward(ops, rig):
                    hidden = ops.gated_linear(rig.feed(ops, "x", first.inputs), gate_up, "silu")
                    rig.tap(ops, "y", ops.linear(hidden, second))

                return forward

            actual, expected = map(first.run, subject.beside_reference(build, **first.options))
            # A hidden number near a tie may round the other way.
            tie = ROUNDING[first.options["quantization"] or first.options["dtype"]]
            scale = np.abs(expected).max(axis=1, keepdims=True)
            assert_within(actual, expected, (16 * max(tie, subject.rounding) + 1e-5) * scale)

    @pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
    def test_every_finite_fp8_code_is_exact(self, subject, dtype):
        subject.need("fp8")
        subject.need(dtype)
        codes = np.stack([np.roll(FINITE_CODES, shift) for shift in range(32)], axis=1)
        matrix = QuantizedMatrix(codes=codes, scales=np.ones((len(codes), 1), np.float32), group=32)

        def build(backend):
            weight = backend.load_linear([matrix])
            return lambda ops, rig: rig.tap(ops, "y", ops.linear(rig.feed(ops, "x", 32), weight))

        rig, x = subject.rig(build, dtype=dtype), np.eye(32, dtype=np.float32)
        for rows in (1, 32):
            actual = rig.run(plain_step([0] * rows), x=x[:rows])["y"]
            assert np.array_equal(actual, decode(codes).T[:rows])
