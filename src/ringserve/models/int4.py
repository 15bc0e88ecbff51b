"""What `--quantization int4` and `ringserve quantize --scheme int4` do to a model."""

import re

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import INT4_GROUP, HostArray, QuantizedMatrix
from ringserve.models.config import ModelConfig
from ringserve.models.quantization import Scheme
from ringserve.models.tensor_names import is_projection

SCHEME = Scheme("int4", block=(1, INT4_GROUP), symmetric=False)
_SAMPLED_ROWS = 256


def becomes_int4(module: str, model: ModelConfig) -> bool:
    """The others are loaded in int8. Fused matrices, such as Q, K and V, need one answer.

    The queries, keys and values of the first layers are small and suffer most from rounding. In
    SmolLM2-1.7B, those of the first sixth cause a quarter of the error in log-probabilities.
    """
    attention = re.fullmatch(r"model\.layers\.(\d+)\.self_attn\.(?!o_proj)\w+", module)
    is_early = attention is not None and int(attention[1]) < model.num_layers // 6
    return is_projection(module) and not is_early


def quantize(matrix: HostArray, values: HostArray | None = None) -> QuantizedMatrix:
    """`values` is the value projection that reads the same inputs, if there is one."""
    from ringserve.backends.cpu.int4 import quantize_int4  # a GPU's host need not build it

    return quantize_int4(matrix, None if values is None else _importance(values))


def _importance(values: HostArray) -> npt.NDArray[np.float32]:
    """Estimate the mean square of each of attention's inputs, without running the model.

    A few inputs are tens of times larger than the rest, and training leaves the value projection
    with tiny weights for just those. Counting their errors more takes a quarter to two fifths off
    the error of SmolLM2-1.7B's queries, keys and values, nearly as much as the true sizes would.
    """
    sample = values[:: max(1, len(values) // _SAMPLED_ROWS)].astype(np.float32)
    with np.errstate(all="ignore"):  # the caller reports weights that are not finite
        squares = np.mean(sample**2, axis=0)
        relative = np.nan_to_num(squares / np.median(squares), nan=1)
    importance: npt.NDArray[np.float32] = relative.clip(0.02, 2) ** -2
    return importance
