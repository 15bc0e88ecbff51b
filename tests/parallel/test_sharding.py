"""Which rank holds what, checked without any weights."""

import json
from collections import defaultdict

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringserve.backends.protocol import QuantizedMatrix
from ringserve.errors import StartupError
from ringserve.models.config import read_model_config
from ringserve.models.loader import load_decoder
from ringserve.models.sharding import cache_layout, plan_shards

ALL = slice(None)
LLAMA_70B = {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
FP8_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def model_of(folder, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | LLAMA_70B | config))
    return read_model_config(folder)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(1, 8), st.integers(1, 7), st.integers(64, 3000), st.integers(1, 9), st.data())
def test_any_shape_is_covered_once(tmp_path_factory, kv_heads, sharing, mlp, layers, data):
    heads = kv_heads * sharing
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 16}
    shape |= {"intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": 1001}
    model = model_of(tmp_path_factory.getbasetemp(), **shape)
    size, stages = data.draw(st.integers(1, heads)), data.draw(st.integers(1, layers))
    shards = plan_shards(model, size, stages)

    assert [n for shard in shards[::size] for n in shard.layers] == list(range(layers))
    attention, stage = model.layers[0].attention, shards[-size:]
    assert [n for shard in stage for n in shard.heads(attention)[0]] == list(range(heads))
    assert [n for shard in stage for n in shard.mlp(mlp)] == list(range(mlp))
    assert [n for shard in stage for n in shard.vocabulary] == list(range(1001))
    for shard in shards:
        own_heads, own_kv_heads = shard.heads(attention)
        assert shard.layers and own_heads and shard.mlp(mlp) and shard.vocabulary
        # The rank's own numbering must pair each query head with the KV head that it had.
        own_sharing = len(own_heads) // len(own_kv_heads)
        paired = [own_kv_heads[n // own_sharing] for n in range(len(own_heads))]
        assert paired == [head // sharing for head in own_heads]
        assert shard.mlp(mlp).start % 32 == 0 or mlp < 32 * size


def test_fp8_blocks_are_not_cut_in_the_mlp(tmp_path):
    shards = plan_shards(model_of(tmp_path, intermediate_size=1280, **FP8_BLOCKS), 3)
    assert [len(shard.mlp(1280)) for shard in shards] == [512, 384, 384]


def test_impossible_sizes_are_refused(tmp_path):
    model = model_of(tmp_path)
    with pytest.raises(StartupError, match=r"--tensor-parallel-size 65 .* 64 attention heads"):
        plan_shards(model, 65)
    with pytest.raises(StartupError, match=r"--pipeline-parallel-size 81 .* 80 layers"):
        plan_shards(model, 1, 81)


def hollow(shape, dtype):
    return np.broadcast_to(np.zeros((), dtype), shape)


class HollowWeights:
    """Tensors that take no memory, and a record of the parts that were asked for."""

    def __init__(self):
        self.shapes, self.parts = {}, defaultdict(list)

    def read(self, name, *shape, rows=ALL, columns=ALL, dtype=ml_dtypes.bfloat16):
        cuts = (rows, columns)[: len(shape)]
        self.shapes[name] = shape
        self.parts[name].append([range(size)[cut] for size, cut in zip(shape, cuts, strict=True)])
        return hollow(shape, dtype)[cuts]

    def matrix(self, module, *shape, **cuts):
        if module == "lm_head":
            return self.read(f"{module}.weight", *shape, **cuts)
        codes = self.read(f"{module}.weight", *shape, **cuts, dtype=np.uint8)
        assert all(run.start % 128 == 0 for run in self.parts[f"{module}.weight"][-1])
        scales = hollow((len(codes), codes.shape[1] // 128), np.float32)
        return QuantizedMatrix(codes=codes, scales=scales, group=128)

    def cache_scales(self, attention):
        return 1.0, 1.0


class Scales:
    """A backend that only weighs what it is given."""

    weight_bytes = 0

    def load_vector(self, values):
        self.weight_bytes += values.nbytes

    def load_linear(self, parts, bias=None):
        for part in parts:
            arrays = (part.codes, part.scales) if isinstance(part, QuantizedMatrix) else (part,)
            self.weight_bytes += sum(array.nbytes for array in arrays)

    def load_gated(self, *parts):
        self.load_linear(parts)


@pytest.fixture(scope="module")
def tensors_of_70b():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        tensors = LlamaForCausalLM(LlamaConfig(**LLAMA_70B)).state_dict()
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


@pytest.mark.parametrize(("size", "stages"), [(8, 1), (4, 2)])
def test_llama_70b_in_fp8_is_covered_and_fits_eight_gpus(tmp_path, tensors_of_70b, size, stages):
    model, source = model_of(tmp_path, **FP8_BLOCKS), HollowWeights()
    whole = cache_layout(model, 16, "bfloat16")
    for shard in plan_shards(model, size, stages):
        backend = Scales()
        load_decoder(model, source, backend, shard, progress=False)
        assert 9.0e9 < backend.weight_bytes < 9.5e9
        assert shard.layout(model, whole).block_bytes == whole.block_bytes / 8
        cache = 128 * 8192 // 16 * shard.layout(model, whole).block_bytes  # 128 full sequences
        assert backend.weight_bytes + cache < 80e9

    assert source.shapes == tensors_of_70b
    for name, shape in source.shapes.items():
        parts = source.parts[name]
        if len(shape) == 1:
            assert all(part == [range(shape[0])] for part in parts), name
            continue
        axis = 1 if len(parts[0][0]) == shape[0] else 0
        assert all(part[1 - axis] == range(shape[1 - axis]) for part in parts), name
        edges = [(part[axis].start, part[axis].stop) for part in parts]
        assert [start for start, _ in edges] == [0, *(stop for _, stop in edges[:-1])], name
        assert (len(edges), edges[-1][1]) == (size, shape[axis]), name
