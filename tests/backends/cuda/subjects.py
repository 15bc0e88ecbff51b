"""The cuda backend as the shared operator cases need it."""

import os
from dataclasses import dataclass, replace

import pytest
import torch

from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.choices import KernelChoices
from ringserve.backends.cuda.gpu import Gpu
from ringserve.backends.cuda.interpreter import PROPERTIES
from tests.backends.cuda.emulator import Emulator
from tests.backends.rig import ROUNDING, Rig, Subject
from tests.support.tools import outside_tool

ON_GPU = os.environ.get("RINGSERVE_TEST_GPU") == "1"
interpreter_only = pytest.mark.skipif(ON_GPU, reason="it looks inside the stand-in for a GPU")


def packages_with(requirement):
    """The folder of packages in an environment that has only this one."""
    return next(outside_tool(requirement).parent.glob("lib/python*/site-packages"))


def open_device(**gpu):
    """The GPU, or the interpreter. `gpu` may claim less than either has."""
    device = Gpu(0) if ON_GPU else Emulator(PROPERTIES)
    if "capability" in gpu:
        gpu["capability"] = min(gpu["capability"], device.gpu.capability)
    device.gpu = replace(device.gpu, **gpu)
    return device


def make_backend(options, device=None, choices=(), **changes):
    """`choices` changes the usual KernelChoices."""
    device = device or open_device()
    scaled_mm = device.gpu.capability >= 90 and (options.dtype == "bfloat16" or not ON_GPU)
    switches = {"scaled_mm": scaled_mm} | dict(choices)
    switches["dependent_launch"] = ON_GPU and device.gpu.capability >= 90
    return CudaBackend(replace(options, **changes), device, KernelChoices(**switches))


class PaddedRig(Rig):
    """Links see a step's rows padded to its shape. The padding is NaN, which must stay there."""

    def feed(self, ops, name, width, columns=slice(None)):
        def link(_, target):
            target.fill_(torch.nan)
            if name in self._inputs:
                target[: len(self._inputs[name])] = torch.tensor(self._inputs[name][:, columns])

        return ops.exchange(link, None, width)

    def run(self, step, **inputs):
        rows = len(step.logits_requests) or sum(len(chunk.token_ids) for chunk in step.chunks)
        return {name: x[:rows] for name, x in super().run(step, **inputs).items()}


@dataclass(frozen=True, kw_only=True)
class CudaSubject(Subject):
    def rig(self, build, **settings):
        """The usual rig, whose links are not yet called, with those for padded rows."""
        rig = super().rig(build, **settings)
        rig.__class__ = PaddedRig
        return rig


def subject_for(dtype, seeds=1, choices=(), **gpu):
    def create(options):
        # The rig's links copy through the host, which a real graph cannot hold.
        return make_backend(options, open_device(**gpu), choices, enforce_eager=ON_GPU)

    # Activations pass between operators in the dtype of the case, which may be the coarsest.
    return CudaSubject(create=create, dtype=dtype, rounding=ROUNDING[dtype], seeds=seeds)
