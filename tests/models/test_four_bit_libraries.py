"""GPTQ, AWQ and NVFP4 as their own libraries pack and unpack them."""

import importlib
import sys
from types import ModuleType

import pytest
import torch

from tests.models import four_bit_checkpoints as checkpoints
from tests.models.four_bit_checkpoints import only, round_groups, write
from tests.models.test_four_bit import assert_same_weights
from tests.support.checkpoints import tiny_checkpoint
from tests.support.tools import outside_tool

pytestmark = pytest.mark.slow

# Without their dependencies, which would bring another torch.
LIBRARIES = ("auto-gptq==0.7.1", "autoawq==0.2.7.post3", "nvidia-modelopt==0.49.0")
NEEDED = ("omegaconf", "pulp<4", "scipy", "nvidia-ml-py")


@pytest.fixture
def library(monkeypatch):
    (packages,) = outside_tool("--no-deps", *LIBRARIES, *NEEDED).parent.glob("lib/*/site-packages")
    monkeypatch.setattr(sys, "path", [*sys.path, str(packages)])
    # These packages' __init__ files import model classes that Transformers no longer has.
    for name in ("auto_gptq", "awq", "awq.modules.linear"):
        package = ModuleType(name)
        package.__path__ = [str(packages.joinpath(*name.split(".")))]
        monkeypatch.setitem(sys.modules, name, package)
    return importlib.import_module


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    shape = {"hidden_size": 128, "intermediate_size": 256}
    return tiny_checkpoint(tmp_path_factory.mktemp("plain"), **shape)


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


@pytest.mark.parametrize("group, act_order", [(32, False), (64, True), (-1, False)])
def test_auto_gptq(library, plain, tmp_path, group, act_order):
    quant_linear = library("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def encode(_, weight):
        _, zeros, scales, groups, rounded = round_groups(weight, group, act_order)
        layer = quant_linear(4, group, *weight.shape[::-1], bias=False)
        layer.pack(linear_of(rounded), scales, zeros, groups)
        return layer.state_dict(), layer(torch.eye(weight.shape[1])).T

    config = checkpoints.gptq(group, act_order)[1]
    assert_same_weights(*write(plain, tmp_path, only(encode, "_proj"), config))


def test_autoawq(library, plain, tmp_path):
    gemm = library("awq.modules.linear.gemm")

    def encode(_, weight):
        _, zeros, scales, _, rounded = round_groups(weight, 64)
        pack = gemm.WQLinear_GEMM.from_linear
        layer = pack(linear_of(rounded), 4, 64, scales=scales.T, zeros=zeros.T)
        unpacked = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 64)
        return layer.state_dict(), unpacked.T

    assert_same_weights(*write(plain, tmp_path, only(encode, "_proj"), checkpoints.awq(64)[1]))


def test_modelopt(library, plain, tmp_path):
    nvfp4 = library("modelopt.torch.quantization.qtensor").NVFP4QTensor

    def encode(_, weight):
        packed, scale, whole = nvfp4.quantize(weight, 16)
        stored = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": whole}
        return stored, packed.dequantize(scale=scale, double_scale=whole, block_sizes={-1: 16})

    config = checkpoints.modelopt_nvfp4()[1]
    assert_same_weights(*write(plain, tmp_path, only(encode, "_proj"), config), rtol=1e-6)
