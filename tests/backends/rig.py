"""Runs a few operators on any backend, with arrays passed in and out through `exchange`."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from ringserve.backends.protocol import Backend, BackendOptions
from ringserve.backends.torch import TorchBackend
from ringserve.execution.inputs import prepare_inputs
from ringserve.execution.rope_table import RopeTable
from ringserve.models.rope import Rope
from ringserve.step import Chunk, Segment, Step
from tests.support.layouts import uniform_layout

MAX_TOKENS = 160
MAX_LOGITS_REQUESTS = 32
# Half the distance between neighbouring numbers, relative to their size. For int8 it is relative
# to the largest of the numbers that share a scale.
ROUNDING = {"float32": 2**-24, "float16": 2**-11, "bfloat16": 2**-8, "fp8": 2**-4, "int8": 1 / 254}
_SMALL_LAYOUT = uniform_layout((None,), 1, 1, 16, 16, "float32")


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A backend under test. A test module supplies it as the fixture `subject`."""

    create: Callable[[BackendOptions], Backend]
    dtype: str = "float32"  # for the cases that do not vary it, and beside int8 and FP8
    formats: tuple[str, ...] = tuple(ROUNDING)  # cases in any other are skipped
    rounding: float = ROUNDING["float32"]  # of the tensors that pass between operators
    seeds: int = 6  # random shapes for each case
    threads: int = 1

    def need(self, number_format):
        if number_format not in self.formats:
            pytest.skip(f"this backend has no {number_format} here")

    def generators(self, most=None):
        for seed in range(self.seeds)[:most]:
            print(f"seed {seed}")  # shown if the case fails
            yield np.random.default_rng(seed)

    def beside_reference(self, build, **options):
        """The same rig twice: on this backend, and on the torch backend."""
        options = {"dtype": self.dtype, **options}
        return self.rig(build, **options), Subject(create=TorchBackend).rig(build, **options)

    def rig(self, build, *, dtype=None, quantization=None, **cache):
        options = BackendOptions(
            dtype=dtype or self.dtype,
            quantization=quantization,
            threads=self.threads,
            max_tokens=MAX_TOKENS,
            max_logits_requests=MAX_LOGITS_REQUESTS,
        )
        return Rig(self.create(options), build, **cache)


class Rig:
    """`build(backend)` loads weights and returns `forward(ops, rig)`, which may feed and tap."""

    def __init__(self, backend, build, layout=_SMALL_LAYOUT, num_blocks=16, rotary_size=16):
        self.backend = backend
        self.layout = layout
        self.result = None  # of the last step
        self._inputs, self._outputs = {}, {}
        frequencies = 10000.0 ** -(np.arange(0, rotary_size, 2) / rotary_size)
        self._tables = [RopeTable(Rope(tuple(frequencies), 4096))] * len(layout.group_windows)
        forward = build(backend)
        backend.allocate_cache(layout, num_blocks)
        backend.compile(lambda ops: forward(ops, self))

    def feed(self, ops, name, width, columns=slice(None)):
        """A tensor that holds the array which `run` is given under this name."""

        def link(_, target):
            if name in self._inputs:
                torch.as_tensor(target).copy_(torch.tensor(self._inputs[name][:, columns]))

        return ops.exchange(link, None, width)

    def tap(self, ops, name, x):
        """Have `run` return x under this name."""

        def link(source, _):
            self._outputs[name] = torch.as_tensor(source).float().cpu().numpy().copy()

        return ops.exchange(link, x)

    def run(self, step, **inputs):
        self._inputs, self._outputs = inputs, {}
        self.result = self.backend.run(prepare_inputs(step, self._tables, self.layout.block_size))
        return self._outputs


def plain_step(token_ids, logits_requests=()):
    """A step for a pass without attention."""
    segment = Segment(array("i", range(MAX_TOKENS // 16)), 0, len(token_ids), 0)
    return Step(chunks=[Chunk(token_ids, 0, [[segment]])], logits_requests=list(logits_requests))


def normal(rng, *shape, scale=1.0):
    """Numbers that float16 and bfloat16 both hold, so that a backend receives them unchanged."""
    values = (rng.standard_normal(shape) * scale).astype(np.float32)
    values[np.abs(values) < 2**-14] = 0
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def assert_within(actual, expected, bound):
    assert np.shape(actual) == np.shape(expected)
    excess = np.abs(np.asarray(actual, np.float64) - expected) / (bound + 1e-30)
    assert np.all(excess <= 1), f"an error is {excess.max():.3g} times its bound"
