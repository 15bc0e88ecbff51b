"""What `--quantization int4` and `ringserve quantize --scheme int4` do to a model."""

import re

from ringserve.backends.cpu.int4 import INT4_GROUP, quantize_int4
from ringserve.backends.protocol import HostArray, QuantizedMatrix
from ringserve.models.config import ModelConfig
from ringserve.models.quantization import Scheme
from ringserve.models.tensor_names import is_projection

GROUP = INT4_GROUP
SCHEME = Scheme("int4", block=(1, GROUP), symmetric=False)


def becomes_int4(module: str, model: ModelConfig) -> bool:
    """The others are loaded in int8. Fused matrices, such as Q, K and V, need one answer.

    The queries, keys and values of the first layers are small and suffer most from rounding. In
    SmolLM2-1.7B, those of the first sixth cause a quarter of the error in log-probabilities.
    """
    attention = re.fullmatch(r"model\.layers\.(\d+)\.self_attn\.(?!o_proj)\w+", module)
    is_early = attention is not None and int(attention[1]) < model.num_layers // 6
    return is_projection(module) and not is_early


def quantize(matrix: HostArray) -> QuantizedMatrix:
    return quantize_int4(matrix)
