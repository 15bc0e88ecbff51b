"""The recurrent layers against their definitions in float64, however a sequence is cut up."""

from array import array
from dataclasses import replace

import numpy as np
import pytest

from ringserve.backends.protocol import RecurrentLayer
from ringserve.config import StateSpec
from ringserve.step import StateRun
from tests.backends.rig import assert_within, normal, pick, plain_step
from tests.support.layouts import uniform_layout


def _silu(x):
    return x / (1 + np.exp(-x))


def _unit(x):
    return x / np.sqrt(np.square(x).sum() + 1e-6)


class RecurrentScene:
    """The second layer of a state whose blocks are scattered, and cut across its rows."""

    def __init__(self, rng, is_delta_net):
        self.rng = rng
        spec = StateSpec(
            num_layers=2, channels=pick(rng, 48, 272), taps=pick(rng, 1, 3, 4), lag=pick(rng, 2, 5)
        )
        if is_delta_net:
            keys, sizes = pick(rng, 1, 2), pick(rng, (16, 32), (48, 80))
            heads = keys * pick(rng, 1, 3)
            spec = replace(spec, key_heads=keys, value_heads=heads)
            spec = replace(spec, key_size=sizes[0], value_size=sizes[1])
            spec = replace(spec, channels=2 * keys * sizes[0] + heads * sizes[1])
        layout = uniform_layout((None,), 3, 2, 16, 8, pick(rng, "int8", "float32"))
        size = -(-spec.num_bytes // layout.block_bytes)
        self.spec, self.layout = spec, replace(layout, state=spec, state_blocks=size)
        self.cache = {"layout": self.layout, "num_blocks": 16 + 3 * size}
        self.width = spec.channels + (spec.value_heads * spec.value_size or 2 * spec.channels)
        self.vectors = {"conv": normal(rng, spec.taps * spec.channels, scale=0.5)}
        if is_delta_net:
            self.vectors["decay_rates"] = abs(normal(rng, spec.value_heads, scale=0.1))
            self.vectors["decay_bias"] = normal(rng, spec.value_heads)
            self.vectors["norm"] = normal(rng, spec.value_size)
        else:
            self.vectors["conv_bias"] = normal(rng, spec.channels)

    def build(self, backend):
        vectors = {name: backend.load_vector(values) for name, values in self.vectors.items()}
        layer, gates = RecurrentLayer(index=1, norm_eps=0.01, **vectors), 2 * self.spec.value_heads

        def forward(ops, rig):
            x = rig.feed(ops, "x", self.width)
            if gates:
                rig.tap(ops, "y", ops.delta_net(x, rig.feed(ops, "gates", gates), layer))
            else:
                rig.tap(ops, "y", ops.short_conv(x, layer))

        return forward

    def inputs(self, count):
        return normal(self.rng, count, self.width + 2 * self.spec.value_heads)

    def expected(self, inputs):
        spec, vectors, inputs = self.spec, self.vectors, inputs.astype(np.float64)
        if not spec.value_heads:
            b, c, x = np.split(inputs, 3, axis=1)
            return c * (self._convolve(b * x) + vectors["conv_bias"])
        qkv, z, b, a = np.split(inputs, [spec.channels, self.width, -spec.value_heads], axis=1)
        q, k, v = np.split(
            _silu(self._convolve(qkv)), np.array([1, 2]) * spec.key_heads * spec.key_size, axis=1
        )
        q, k = (x.reshape(len(x), spec.key_heads, -1) for x in (q, k))
        v = v.reshape(len(v), spec.value_heads, -1)
        decay = np.exp(-vectors["decay_rates"] * np.logaddexp(0, a + vectors["decay_bias"]))
        y = np.empty_like(v)
        for head in range(spec.value_heads):
            matrix = np.zeros((spec.key_size, spec.value_size))
            shared = head // (spec.value_heads // spec.key_heads)
            for t in range(len(v)):
                key, matrix = _unit(k[t, shared]), matrix * decay[t, head]
                matrix += np.outer(key, v[t, head] - key @ matrix) / (1 + np.exp(-b[t, head]))
                y[t, head] = _unit(q[t, shared]) @ matrix / spec.key_size**0.5
        y *= vectors["norm"] / np.sqrt(np.square(y).mean(axis=2, keepdims=True) + 0.01)
        return y.reshape(len(y), -1) * _silu(z)

    def run(self, rig, sequences, sizes):
        """Their outputs. Each step also has wrong guesses, and one state moves after each."""
        rng, size, lag = self.rng, self.layout.state_blocks, self.spec.lag
        *tables, spare = (
            rng.permutation(self.cache["num_blocks"])[: 3 * size].reshape(3, -1).tolist()
        )
        origin, settled, outputs = pick(rng, 0, 1 << 40), [0, 0], [[], []]
        while live := [i for i, each in enumerate(sequences) if len(outputs[i]) < len(each)]:
            step, rows, kept = plain_step([]), [], []
            step.chunks.clear()
            for i in live:
                start, guesses = len(outputs[i]), pick(rng, 0, 1, lag - 1)
                own = sequences[i][start : start + pick(rng, *sizes)]
                certain = max(settled[i], start + len(own) - rng.integers(lag - guesses + 1))
                kept.append(range(len(rows), len(rows) + len(own)))
                rows += [*own, *self.inputs(guesses)]
                (chunk,) = plain_step([0] * (len(own) + guesses)).chunks
                lags = start - settled[i], certain - settled[i]
                state = StateRun(array("i", tables[i]), len(chunk.token_ids), *lags)
                step.chunks.append(replace(chunk, position=origin + start, state=state))
                settled[i] = certain
            x, gates = np.split(np.array(rows), [self.width], axis=1)
            y = rig.run(step, x=x, gates=gates)["y"]
            for i, own in zip(live, kept, strict=True):
                outputs[i] += list(y[own])
            rig.backend.copy_blocks(tables[0], spare)
            rig.backend.zero_blocks(tables[0])
            tables[0], spare = spare, tables[0]
        return [np.array(each) for each in outputs[: len(sequences)]]

    def _convolve(self, x):
        weights = self.vectors["conv"].reshape(self.spec.taps, -1)
        padded = np.pad(x, ((self.spec.taps - 1, 0), (0, 0)))
        return sum(weight * padded[tap : tap + len(x)] for tap, weight in enumerate(weights))


class RecurrentCases:
    @pytest.mark.parametrize("is_delta_net", [False, True])
    def test_recurrent_layers(self, subject, is_delta_net):
        longest = 80 if subject.seeds > 2 else 9  # Triton's interpreter is slow
        for rng in subject.generators():
            scene = RecurrentScene(rng, is_delta_net)
            sequences = [scene.inputs(longest), scene.inputs(4)]
            rig = subject.rig(scene.build, **scene.cache)
            outputs = scene.run(rig, sequences, [1, 2, longest // 2])
            for inputs, actual in zip(sequences, outputs, strict=True):
                expected = scene.expected(inputs)
                assert_within(actual, expected, 2e-5 + 4 * subject.rounding * abs(expected))
