"""What is particular to the CPU's 4-bit kernels, and the search for int4 scales."""

import ml_dtypes
import numpy as np
import pytest

from ringserve.backends.cpu import CpuBackend, _native
from ringserve.backends.cpu.int4 import quantize_int4
from ringserve.backends.cpu.machine import ISA_VARIABLE
from ringserve.backends.protocol import FP4_VALUES, INT4_GROUP, QuantizedMatrix
from tests.backends.rig import Subject, normal, plain_step


@pytest.fixture(params=_native.supported_kernel_sets(), autouse=True)
def kernel_set(request, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, request.param)


def values_of(matrix):
    def each(by_group):
        return by_group.repeat(matrix.group, 1)[:, : matrix.codes.shape[1]]

    if matrix.format == "fp4":
        return np.array(FP4_VALUES, np.float32)[matrix.codes] * each(matrix.scales)
    return (matrix.codes.astype(np.float32) - each(matrix.zero_points)) * each(matrix.scales)


@pytest.mark.parametrize("group", [16, 32, 48, 128])
@pytest.mark.parametrize("number_format", ["int4", "fp4"])
def test_codes_are_exact_and_widening_a_tile_changes_no_bit(number_format, group):
    rng, inputs = np.random.default_rng(group), 144
    shape = (75, -(-inputs // group))
    matrix = QuantizedMatrix(
        format=number_format,
        codes=rng.integers(16, size=(75, inputs), dtype=np.uint8),
        scales=normal(rng, *shape),
        group=group,
        zero_points=rng.integers(16, size=shape, dtype=np.uint8),
    )

    def build(backend):
        weight = backend.load_linear([matrix])
        return lambda ops, rig: rig.tap(ops, "y", ops.linear(rig.feed(ops, "x", inputs), weight))

    rig = Subject(create=CpuBackend, threads=2).rig(build)

    def product(x):
        return rig.run(plain_step([0] * len(x)), x=x)["y"]

    np.testing.assert_allclose(product(np.eye(inputs, dtype="f")), values_of(matrix).T, rtol=1e-6)
    x = normal(rng, 40, inputs)
    assert np.array_equal(
        product(x), np.concatenate([product(x[i : i + 5]) for i in range(0, 40, 5)])
    )


def rounded_to_extremes(weights):
    groups = weights.reshape(-1, INT4_GROUP)
    low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    scale = (high - low) / 15
    zero = np.round(-low / scale)
    return ((np.clip(np.round(groups / scale) + zero, 0, 15) - zero) * scale).reshape(weights.shape)


def test_the_search_leaves_less_error_than_rounding_to_the_extremes():
    weights = normal(np.random.default_rng(0), 64, 576)
    matrix = quantize_int4(weights.astype(ml_dtypes.bfloat16))
    assert matrix.codes.max() == 15 and matrix.zero_points.max() <= 15
    assert np.array_equal(matrix.scales.astype(ml_dtypes.bfloat16), matrix.scales)
    searched, plain = values_of(matrix) - weights, rounded_to_extremes(weights) - weights
    assert np.mean(searched**2) < 0.9 * np.mean(plain**2)


def test_important_inputs_get_less_error():
    weights = normal(np.random.default_rng(1), 64, 256)
    importance = np.where(np.arange(256) % INT4_GROUP == 5, 100, 1).astype(np.float32)
    weighted, plain = (values_of(quantize_int4(weights, i)) - weights for i in (importance, None))
    assert np.mean(weighted[:, 5::INT4_GROUP] ** 2) < 0.5 * np.mean(plain[:, 5::INT4_GROUP] ** 2)


def test_zeros_constants_and_a_short_last_group_are_kept():
    weights = np.outer([0, 0.5, -3], np.ones(40)).astype(np.float32)
    np.testing.assert_allclose(values_of(quantize_int4(weights)), weights, rtol=2**-8)
