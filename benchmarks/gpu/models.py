"""Llama's shapes, for runs with random weights."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ringserve.models.config import ModelConfig, read_model_config

LLAMA = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256},
    **{"num_key_value_heads": 8, "num_attention_heads": 32, "max_position_embeddings": 8192},
    "tie_word_embeddings": False,
}
SHAPES = {
    "1B": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
SHAPES["1B"]["tie_word_embeddings"] = True


@contextmanager
def model_folder(settings: dict) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        yield Path(folder)


def model_of(settings: dict) -> ModelConfig:
    with model_folder(settings) as folder:
        return read_model_config(folder)
