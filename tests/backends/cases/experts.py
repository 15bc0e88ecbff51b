"""Routing, and the grouped matmuls of a mixture of experts."""

import numpy as np
import pytest

from ringserve.backends.protocol import ClampedSwiglu, HostExpert, Router
from tests.backends.cases.products import WEIGHT_FORMATS, fp8_matrix
from tests.backends.rig import ROUNDING, assert_within, normal, pick, plain_step


class Moe:
    """A layer of a random shape. Its router has an input of its own, as Gemma 4's does."""

    def __init__(self, rng, subject, weights, **fixed):
        subject.need(weights)
        self.options = {"dtype": subject.dtype if weights in ("int8", "fp8") else weights}
        self.options["quantization"] = "int8" if weights == "int8" else None
        count, groups = pick(rng, (3, 1), (8, 1), (12, 3), (40, 5))
        self.rule = {
            "top_k": pick(rng, 1, 2, 3),
            "scoring": pick(rng, "softmax", "sigmoid"),
            "renormalize": pick(rng, False, True),
            "num_groups": groups,
            "top_groups": min(groups, 2),
            "group_experts": 1 if count == 12 else 2,
        } | fixed
        self.hidden, size = pick(rng, 32, 64, 100), pick(rng, 16, 40, 96)
        self.router = normal(rng, count, self.hidden, scale=self.hidden**-0.5)
        self.router_bias = pick(rng, None, normal(rng, count))
        self.selection_bias = pick(rng, None, normal(rng, count, scale=0.1))
        self.expert_scales = 1 + normal(rng, count, scale=0.2)
        self.activation = pick(rng, "silu", "gelu_tanh", ClampedSwiglu(1.702, 1.0))
        biased = pick(rng, False, True)

        def matrix(outputs, inputs):
            if weights == "fp8":
                return fp8_matrix(rng, outputs, inputs, inputs if count < 10 else 16)
            return normal(rng, outputs, inputs, scale=inputs**-0.5)

        self.experts = [
            HostExpert(
                gate=matrix(size, self.hidden),
                up=matrix(size, self.hidden),
                down=matrix(self.hidden, size),
                gate_up_bias=normal(rng, 2 * size) if biased else None,
                down_bias=normal(rng, self.hidden) if biased else None,
            )
            for _ in range(count)
        ]
        self.x, self.seen = normal(rng, 2, pick(rng, 1, 5, 70), self.hidden)

    def build(self, backend):
        bias = self.selection_bias
        router = Router(
            weight=backend.load_router(self.router, self.router_bias),
            expert_scales=backend.load_vector(self.expert_scales),
            selection_bias=None if bias is None else backend.load_vector(bias),
            **self.rule,
        )
        experts = backend.load_experts(len(self.experts), self.experts.__getitem__)

        def forward(ops, rig):
            routing = ops.route(rig.feed(ops, "seen", self.hidden), router)
            x = rig.feed(ops, "x", self.hidden)
            rig.tap(ops, "y", ops.experts(x, routing, experts, self.activation))

        return forward

    def run(self, rig, rows=slice(None)):
        inputs = {"x": self.x[rows], "seen": self.seen[rows]}
        return rig.run(plain_step([0] * len(inputs["x"])), **inputs)["y"]

    def show_weights(self):
        """Make expert i answer with a 1 in column i, so that the output lists the weights."""
        zeros = np.zeros((16, self.hidden), np.float32)
        self.experts = [
            HostExpert(
                gate=zeros, up=zeros, down=zeros.T, gate_up_bias=zeros[:, :2].ravel(), down_bias=row
            )
            for row in np.eye(len(self.experts), self.hidden, dtype=np.float32)
        ]


class ExpertCases:
    @pytest.mark.parametrize("weights", WEIGHT_FORMATS)
    def test_experts(self, subject, weights):
        for rng in subject.generators():
            moe = Moe(rng, subject, weights)
            actual, expected = map(moe.run, subject.beside_reference(moe.build, **moe.options))
            # A hidden number near a tie may round the other way.
            tie = ROUNDING[moe.options["quantization"] or moe.options["dtype"]]
            scale = np.abs(expected).max(axis=1, keepdims=True)
            assert_within(actual, expected, (16 * max(tie, subject.rounding) + 1e-5) * scale)

    @pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
    def test_the_router_stays_in_float32_beside_int8(self, subject, scoring):
        for rng in subject.generators():
            moe = Moe(rng, subject, "int8", scoring=scoring)
            moe.show_weights()
            actual, expected = map(moe.run, subject.beside_reference(moe.build, **moe.options))
            assert_within(actual, expected, (4 * subject.rounding + 1e-5) * np.abs(expected))

    def test_equal_scores_choose_the_first_experts(self, subject):
        for rng in subject.generators():
            moe = Moe(rng, subject, subject.dtype, top_k=2)
            moe.show_weights()
            moe.seen[:], moe.router_bias, moe.selection_bias = 0, None, None
            for row in moe.run(subject.rig(moe.build)):
                assert np.flatnonzero(row).tolist() == [0, 1]

    def test_a_token_that_is_not_finite_harms_no_other(self, subject):
        for rng in subject.generators():
            moe = Moe(rng, subject, subject.dtype)
            moe.x, moe.seen = normal(rng, 2, 9, moe.hidden)
            rig = subject.rig(moe.build)
            clean = moe.run(rig)
            moe.x[4] = moe.seen[4] = np.nan
            actual = moe.run(rig)
            assert np.isnan(actual[4]).all()
            assert np.array_equal(np.delete(actual, 4, axis=0), np.delete(clean, 4, axis=0))
