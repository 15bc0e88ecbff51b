"""What `--quantization int4` and `ringserve quantize --scheme int4` do to a model."""

import numpy as np

from ringserve.backends.protocol import HostArray, QuantizedMatrix
from ringserve.models.config import ModelConfig
from ringserve.models.quantization import Scheme
from ringserve.models.tensor_names import is_projection

GROUP = 32
SCHEME = Scheme("int4", block=(1, GROUP), symmetric=False)


def becomes_int4(module: str, model: ModelConfig) -> bool:
    """The others are loaded in int8. Fused matrices, such as Q, K and V, need one answer."""
    return is_projection(module)


def quantize(matrix: HostArray) -> QuantizedMatrix:
    """Each group's codes span its smallest and its largest weight."""
    import ml_dtypes

    outputs, inputs = matrix.shape
    padded = np.pad(matrix.astype(np.float32), ((0, 0), (0, -inputs % GROUP)))
    groups = padded.reshape(outputs, -1, GROUP)
    low, high = groups.min(axis=2, initial=0), groups.max(axis=2, initial=0)
    scales = ((high - low) / 15).clip(1e-30).astype(ml_dtypes.bfloat16).astype(np.float32)
    with np.errstate(invalid="ignore"):
        zero_points = (-low / scales).round().clip(0, 15).astype(np.uint8)
        codes = ((groups / scales[..., None]).round() + zero_points[..., None]).clip(0, 15)
        codes = codes.astype(np.uint8).reshape(outputs, -1)[:, :inputs]
    return QuantizedMatrix(
        format="int4", codes=codes, scales=scales, group=GROUP, zero_points=zero_points
    )
