"""What two replicas must have in common for a stream's blocks and tokens to mean the same."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from ringserve.frontend.engine import Engine
from ringserve.server.fleet.messages import HandoverError

_SAMPLES = 1024  # of each file of weights; reading all of a large model would double its start
_SAMPLE_BYTES = 1024


def fingerprint(engine: Engine) -> dict[str, str]:
    """By the name under which a refusal reports it. Paths and the model's name play no part."""
    config, ready, layout, tokenizer = engine.config, engine.ready, engine.layout, engine.tokenizer
    folder = Path(ready.model_folder)
    files = [] if config.load_format == "dummy" else sorted(folder.glob("*.safetensors"))
    template = tokenizer.chat_template
    return {
        "model": _digest(
            (folder / "config.json").read_bytes(), config.hf_overrides, *map(_sample, files)
        ),
        "tokenizer": _digest(*map(tokenizer.token_bytes, range(engine.vocab_size))),
        "chat template": _digest(template and template.source, config.default_chat_template_kwargs),
        "weight format": ready.weight_format,
        "--kv-cache-dtype": layout.dtype,
        "--block-size": str(layout.block_size),
        "recurrent state (num_speculative_tokens)": str(layout.state and layout.state.lag - 1),
        "backend": ready.backend,
        "--tensor-parallel-size": str(config.tensor_parallel_size),
        "--pipeline-parallel-size": str(config.pipeline_parallel_size),
        "--tool-call-parser": str(config.tool_call_parser),
        "--reasoning-parser": str(config.reasoning_parser),
    }


def check_match(ours: Mapping[str, str], theirs: Mapping[str, str]) -> None:
    for name, value in ours.items():
        if (other := theirs.get(name, "unknown")) != value:
            raise HandoverError(
                f"The stream cannot move between replicas that differ in their {name}: "
                f"{other[:32]} and {value}. Resume it on the replica that has it.",
                "handover_refused",
            )


def _digest(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        digest.update(len(data).to_bytes(8) + data)
    return digest.hexdigest()[:16]


def _sample(path: Path) -> bytes:
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
