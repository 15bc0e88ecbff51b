"""The host's FP8 arithmetic, against ml_dtypes."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringserve.backends.protocol import QuantizedMatrix
from ringserve.models import fp8, quantized

E4M3 = ml_dtypes.float8_e4m3fn


def as_floats(matrix):
    return quantized.widen(matrix) if isinstance(matrix, QuantizedMatrix) else matrix


def test_encoding_at_and_beside_every_tie():
    ties = np.arange(1 << 14, dtype=np.uint32)[:, None] << 18
    values = (ties + np.array([0, 1, (1 << 18) - 1], np.uint32)).view(np.float32)
    values = values[~np.isnan(values)]
    assert np.array_equal(fp8.encode(values), values.clip(-448, 448).astype(E4M3).view(np.uint8))


def test_every_code_is_decoded_or_found_not_finite():
    for code in np.arange(256, dtype=np.uint8).reshape(-1, 1, 1):
        matrix = QuantizedMatrix(codes=code, scales=np.ones((1, 1), np.float32), group=1)
        value = code.view(E4M3).astype(np.float32)
        assert quantized.is_finite(matrix) == np.isfinite(value)
        assert np.array_equal(quantized.widen(matrix), value, equal_nan=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_each_row_keeps_four_bits_of_its_own(dtype):
    sizes = np.array([0, 1e-2, 1, 1e3] * 50)[:, None]
    matrix = (np.random.default_rng(0).normal(size=(200, 333)) * sizes).astype(dtype)
    encoded, exact = fp8.quantize(matrix), matrix.astype(np.float32)
    assert np.array_equal(encoded.scales, encoded.scales.astype(dtype).astype(np.float32))
    assert (np.abs(quantized.widen(encoded) - exact) <= np.abs(exact) / 16 + sizes * 1e-4).all()
    for bad in (np.inf, np.nan):
        matrix[7, 7] = bad
        assert not quantized.is_finite(fp8.quantize(matrix))


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from([16, 48, 128, 300]), st.sampled_from([1, 16]), st.data())
def test_a_cut_holds_the_same_weights(group, unit, data):
    rng = np.random.default_rng(0)
    matrix = QuantizedMatrix(
        codes=rng.integers(0, 127, (9, 300), np.uint8),
        scales=rng.random((9, math.ceil(300 / group)), np.float32),
        group=group,
    )
    start = data.draw(st.integers(0, 299)) // unit * unit
    columns = slice(start, data.draw(st.integers(start + 1, 300)))
    part = quantized.cut(matrix, columns)
    assert np.array_equal(as_floats(part), quantized.widen(matrix)[:, columns])
    if start % 16 == 0 or group == 300:
        assert part.group == part.shape[1] or part.group % 16 == 0
        assert part.scales.shape == (9, math.ceil(part.shape[1] / part.group))
