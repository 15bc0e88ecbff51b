"""Llama's shapes, for runs with random weights."""

import json
import tempfile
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


def model_of(settings: dict) -> ModelConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        return read_model_config(Path(folder))
