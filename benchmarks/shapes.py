"""`ringserve bench` in int8, with random weights, on a small published shape of each kind of mixer.

python -m benchmarks.shapes [--shape NAME] [flags of `ringserve bench`]
"""

import argparse
import subprocess
import sys

from benchmarks.gpu.models import model_folder
from tests.support.checkpoints import SMOL

SHAPES = {
    "Qwen3.5-0.8B": {
        **{"model_type": "qwen3_5_text", "vocab_size": 248320, "tie_word_embeddings": True},
        **{"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    },
    "LFM2-350M": {
        **{"model_type": "lfm2", "vocab_size": 65536, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
        **{"num_hidden_layers": 16, "hidden_size": 1024, "block_ff_dim": 6656},
        **{"num_attention_heads": 16, "num_key_value_heads": 8},
    },
    "DeepSeek-V2-Lite": {  # 17 GB in int8
        **{"model_type": "deepseek_v2", "vocab_size": 102400, "max_position_embeddings": 163840},
        **{"num_hidden_layers": 27, "hidden_size": 2048, "intermediate_size": 10944},
        **{"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None},
        **{"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408},
        **{"n_shared_experts": 2, "first_k_dense_replace": 1, "tie_word_embeddings": False},
    },
}
FLAGS = [
    *("--load-format", "dummy", "--quantization", "int8", "--kv-cache-dtype", "int8"),
    *("--max-model-len", "8192", "--kv-cache-memory-bytes", "1G"),
    *("--tokenizer", SMOL),  # the work is token ids, so any will do
    *("--only", "decode", "--only", "prefill"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", action="append", choices=SHAPES, help="may be repeated")
    args, flags = parser.parse_known_args()
    for name in args.shape or SHAPES:
        print(f"\n## {name}\n", flush=True)
        with model_folder(SHAPES[name]) as folder:
            command = [sys.executable, "-m", "ringserve", "bench", str(folder), *FLAGS, *flags]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
