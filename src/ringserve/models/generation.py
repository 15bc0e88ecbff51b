"""Stop tokens and sampling defaults, from generation_config.json."""

from pathlib import Path
from typing import Any

from ringserve.errors import RequestError, StartupError
from ringserve.models.settings import Settings
from ringserve.request import SamplingParams

_FILE = "generation_config.json"
_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def read_generation_config(
    folder: Path, choice: str, vocab_size: int
) -> tuple[frozenset[int], dict[str, Any]]:
    """Return the stop token ids and the sampling defaults. `choice` is --generation-config."""
    if choice in ("auto", "vllm"):
        path = folder / _FILE
        generation = Settings.read(path) if path.exists() else Settings(path, {})
    else:
        path = Path(choice).expanduser() / _FILE
        if not path.is_file():
            raise StartupError(
                f"--generation-config must be auto, vllm or a folder with a {_FILE}; "
                f"there is no {path}."
            )
        generation = Settings.read(path)
    config = Settings.read(folder / "config.json")
    stops = _stop_ids(generation) + (_stop_ids(config) or _stop_ids(config.section("text_config")))
    defaults = {} if choice == "vllm" else _sampling_defaults(generation)
    return frozenset(token for token in stops if 0 <= token < vocab_size), defaults


def _stop_ids(settings: Settings) -> list[int]:
    value = settings.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise settings.invalid("eos_token_id", "a token id or a list of them")
    return ids


def _sampling_defaults(generation: Settings) -> dict[str, Any]:
    defaults = {}
    for key, name in _SAMPLING_NAMES.items():
        if key in generation:
            defaults[name] = generation.get(key)
            if not isinstance(defaults[name], int | float):
                raise generation.invalid(key, "a number")
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(
            f"In {generation.path}, {error} Correct it, or pass --generation-config vllm."
        ) from None
    return defaults
