"""Embeddings, norms, row selection and exchanges."""

import numpy as np
import pytest
import torch

from ringserve.step import LogitsRequest
from tests.backends.rig import ROUNDING, assert_within, normal, pick, plain_step


class RowCases:
    @pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
    def test_embed(self, subject, dtype):
        subject.need(dtype)
        options = {"quantization": dtype} if dtype == "int8" else {"dtype": dtype}
        for rng in subject.generators():
            table = normal(rng, rng.integers(1, 300), pick(rng, 24, 64, 100, 576))
            tokens = [0, len(table) - 1, *rng.integers(len(table), size=rng.integers(30)).tolist()]

            def build(backend, table=table):
                weight = backend.load_linear([table])
                return lambda ops, rig: rig.tap(ops, "x", ops.embed(weight, 1.5))

            actual = subject.rig(build, **options).run(plain_step(tokens))["x"]
            error = subject.rounding + (1.5 * ROUNDING["int8"] if dtype == "int8" else 0)
            assert_within(actual, table[tokens] * 1.5, 1.5 * error * np.abs(table).max())

    @pytest.mark.parametrize("with_residual", [False, True])
    def test_add_norm(self, subject, with_residual):
        for rng in subject.generators():
            rows, width = rng.integers(1, 40), pick(rng, 7, 64, 100, 576, 2050)
            weight = normal(rng, width)
            inputs = {"x": normal(rng, rows, width, scale=8), "residual": normal(rng, rows, width)}
            inputs["x"][0] = inputs["residual"][0] = 0  # only eps keeps this row finite

            def build(backend, weight=weight, width=width):
                vector = backend.load_vector(weight)

                def forward(ops, rig):
                    residual = rig.feed(ops, "residual", width) if with_residual else None
                    normed, total = ops.add_norm(rig.feed(ops, "x", width), residual, vector, 1e-2)
                    rig.tap(ops, "normed", normed)
                    rig.tap(ops, "total", total)

                return forward

            rigs = subject.beside_reference(build)
            actual, expected = (each.run(plain_step([0] * rows), **inputs) for each in rigs)
            for name in ("normed", "total"):
                bound = (4 * subject.rounding + 1e-6) * (np.abs(expected[name]) + 1e-3)
                assert_within(actual[name], expected[name], bound)

    @pytest.mark.parametrize("activation", [None, "silu", "gelu_tanh"])
    def test_add_and_gate(self, subject, activation):
        for rng in subject.generators():
            x, y = normal(rng, 2, rng.integers(1, 40), pick(rng, 7, 64, 100, 576), scale=3)

            def forward(ops, rig, width=x.shape[1]):
                x, y = rig.feed(ops, "x", width), rig.feed(ops, "y", width)
                rig.tap(ops, "z", ops.gate(x, y, activation) if activation else ops.add(x, y, 0.3))

            rigs = subject.beside_reference(lambda _, forward=forward: forward)
            actual, expected = (rig.run(plain_step([0] * len(x)), x=x, y=y)["z"] for rig in rigs)
            assert_within(actual, expected, (4 * subject.rounding + 1e-6) * (np.abs(expected) + 9))

    def test_select_rows(self, subject):
        def forward(ops, rig):
            rig.tap(ops, "x", ops.select_rows(rig.feed(ops, "x", 70)))

        rig = subject.rig(lambda _: forward)
        for rng in subject.generators():
            x = normal(rng, 50, 70)
            rows = sorted(rng.choice(50, rng.integers(1, 20), replace=False).tolist())
            selected = rig.run(plain_step([0] * 50, map(LogitsRequest, rows)), x=x)["x"]
            assert np.array_equal(selected, x[rows])

    def test_exchange_changes_a_tensor_in_place_or_fills_a_new_one(self, subject):
        def double(_, target):
            torch.as_tensor(target).mul_(2)

        def repeat(source, target):
            torch.as_tensor(target).copy_(torch.as_tensor(source).repeat(1, 3))

        def forward(ops, rig):
            doubled = ops.exchange(double, rig.feed(ops, "x", 33))
            rig.tap(ops, "x", ops.exchange(repeat, doubled, 99))

        x = normal(np.random.default_rng(0), 5, 33)
        actual = subject.rig(lambda _: forward).run(plain_step([0] * 5), x=x)["x"]
        assert np.array_equal(actual, np.tile(2 * x, 3))

    def test_a_failing_link_ends_only_its_step(self, subject):
        failures = []

        def link(*_):
            if failures:
                raise failures.pop()

        def forward(ops, rig):
            rig.tap(ops, "x", ops.exchange(link, rig.feed(ops, "x", 8)))

        rig, x = subject.rig(lambda _: forward), np.ones((1, 8), np.float32)
        failures.append(ConnectionResetError())
        with pytest.raises(ConnectionResetError):
            rig.run(plain_step([0]), x=x)
        assert np.array_equal(rig.run(plain_step([0]), x=x)["x"], x)
