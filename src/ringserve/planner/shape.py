"""A model's shape without its weights, and the bytes that those would take."""

import re
from dataclasses import dataclass
from pathlib import Path

from ringserve.errors import StartupError
from ringserve.models.checkpoint import resolve_model
from ringserve.models.config import ModelConfig, read_model_config
from ringserve.models.formats import Formats
from ringserve.models.parameters import Parameters
from ringserve.models.sharding import Shard

# Each is a folder in shapes/, named in lower case with a dash for the space.
BUILT_IN = {
    name.lower().replace(" ", "-"): name
    for name in (
        *("SmolLM2 135M", "SmolLM2 360M", "Llama 1B", "SmolLM2 1.7B"),
        *("Llama 8B", "Llama 70B", "Llama 405B"),
    )
}
_INT8_BYTES = 1 + 2 / 32  # a 16-bit scale for each 32 weights


def find_shape(name: str, revision: str | None = None) -> ModelConfig:
    """From a folder or its config.json, a built-in shape, or a Hugging Face name."""
    path = Path(name).expanduser()
    if path.name == "config.json" and path.is_file():
        return read_model_config(path.parent)
    if "/" in name or (name and path.exists()):
        return read_model_config(resolve_model(name, revision, weights=False, progress=False))
    key = re.sub(r"[\s_-]+|(?<=llama)(?=\d)", "-", name.strip().lower())
    key = re.sub(r"(?<=^llama-)3(\.\d)?-|-instruct$", "", key)
    if key not in BUILT_IN:
        raise StartupError(
            f"There is no folder {name!r}. Give a model's folder, a Hugging Face name as "
            f"owner/model, or a built-in shape: {', '.join(BUILT_IN)}."
        )
    return built_in_shape(key)


def built_in_shape(key: str) -> ModelConfig:
    return read_model_config(Path(__file__).with_name("shapes") / key)


@dataclass(frozen=True)
class Weights:
    """One rank's parameters, and the bytes that each takes."""

    parameters: Parameters
    layer_bytes: float  # of a parameter in the layers
    table_bytes: float  # of one in an embedding or the output head, which FP8 leaves alone

    @classmethod
    def of(cls, model: ModelConfig, formats: Formats, shard: Shard) -> "Weights":
        plain = 4 if formats.dtype == "float32" else 2
        layer_bytes = {"int8": _INT8_BYTES, "fp8": 1}.get(formats.weights, plain)
        table_bytes = _INT8_BYTES if formats.weights == "int8" else plain
        return cls(Parameters.of(model, shard), layer_bytes, table_bytes)

    @property
    def total_bytes(self) -> int:
        counts = self.parameters
        in_layers, in_tables = counts.dense + counts.experts, counts.head + counts.tables
        return int(in_layers * self.layer_bytes + in_tables * self.table_bytes)
