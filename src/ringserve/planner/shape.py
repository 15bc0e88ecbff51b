"""A model's shape without its weights, and the bytes that those would take."""

import re
from dataclasses import dataclass
from pathlib import Path

from ringserve.errors import StartupError
from ringserve.models.checkpoint import resolve_model
from ringserve.models.config import ModelConfig, read_model_config
from ringserve.models.formats import Formats
from ringserve.models.parameters import Parameters, weight_bytes
from ringserve.models.sharding import Shard

# Each is a folder in shapes/, named in lower case with a dash for the space.
BUILT_IN = {
    name.lower().replace(" ", "-"): name
    for name in (
        *("SmolLM2 135M", "SmolLM2 360M", "Llama 1B", "SmolLM2 1.7B"),
        *("Llama 8B", "Sarvam 30B", "Llama 70B", "Sarvam 105B", "Llama 405B"),
    )
}


def find_shape(name: str, revision: str | None = None) -> ModelConfig:
    """From a folder or its config.json, a built-in shape, or a Hugging Face name."""
    path = Path(name).expanduser()
    if path.name == "config.json" and path.is_file():
        return read_model_config(path.parent)
    if "/" in name or (name and path.exists()):
        return read_model_config(resolve_model(name, revision, weights=False, progress=False))
    key = re.sub(r"[\s_-]+|(?:(?<=llama)|(?<=sarvam))(?=\d)", "-", name.strip().lower())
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
    """One rank's parameters, and the bytes that they take."""

    parameters: Parameters
    bytes: Parameters

    @classmethod
    def of(cls, model: ModelConfig, formats: Formats, shard: Shard) -> "Weights":
        return cls(Parameters.of(model, shard), weight_bytes(model, formats, shard))

    @property
    def total_bytes(self) -> int:
        return self.bytes.total
