"""From a model's name to a folder on this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ringserve.errors import StartupError
from ringserve.models.config import read_model_config
from ringserve.models.quantization import METHOD_FILES
from ringserve.models.tensor_files import INDEX_FILE, weight_files

_SMALL_FILES = [
    *("config.json", "generation_config.json", "adapter_config.json", "modules.json", INDEX_FILE),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *METHOD_FILES),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]


def resolve_model(
    name: str,
    revision: str | None = None,
    *,
    weights: bool = True,
    progress: bool = True,
    download_dir: str | None = None,
    overrides: dict[str, Any] | None = None,
) -> Path:
    """Return the folder that `name` is, or that holds the Hugging Face model of that name.

    The network is used only for a name that is neither a folder nor complete in the cache.
    """
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return path
    if os.path.exists(path) and name:
        raise StartupError(
            f"{name} is a file; name the folder that holds config.json and the safetensors "
            "(GGUF is not supported)."
        )
    no_folder = StartupError(
        f"There is no folder {name!r}; give a model's folder, or a hub name as owner/model."
    )
    owner, _, model = name.partition("/")
    if not owner or not model or "/" in model or owner[0] in ".~":
        raise no_folder

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    cache = download_dir and os.path.expanduser(download_dir)
    with _hub_errors(name, revision):
        if cached := _find_cached(name, revision, weights, cache):
            return cached
        if os.path.isdir(owner):  # a mistyped models/name must not be sent to a hub
            raise no_folder
        folder = _download(name, revision, _SMALL_FILES, progress, cache)
        if weights:
            # An unsupported model is refused before its gigabytes come.
            read_model_config(folder, overrides)
            files = [file.name for file in weight_files(folder)]
            _download(name, folder.name, files, progress, cache)
        return folder


def _find_cached(name: str, revision: str | None, weights: bool, cache: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    anchor = "config.json" if weights else "tokenizer.json"
    found = try_to_load_from_cache(name, anchor, cache_dir=cache, revision=revision)
    if not isinstance(found, str):
        return None
    folder = Path(found).parent
    needed = weight_files(folder) if weights else [folder / "tokenizer_config.json"]
    return folder if all(file.exists() for file in needed) else None


def _download(
    name: str, revision: str | None, files: list[str], progress: bool, cache: str | None
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    silence = not progress and not are_progress_bars_disabled()
    if silence:
        disable_progress_bars()
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=files, cache_dir=cache)
        )
    finally:
        if silence:
            enable_progress_bars()


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except StartupError:
        raise
    except errors.HFValidationError:
        raise StartupError(f"{name!r} is neither a folder nor a Hugging Face name.") from None
    except errors.GatedRepoError:
        raise StartupError(
            f"{name} is gated: accept its licence on Hugging Face, and set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise StartupError(
            f"{name} is neither a folder nor a model on Hugging Face; "
            "check the spelling, or set HF_TOKEN if it is private."
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{name} has no revision {revision!r}; check --revision.") from None
    except errors.LocalEntryNotFoundError:
        raise StartupError(
            f"{name} is not in the cache, and Hugging Face cannot be reached; "
            "check the network and HF_HUB_OFFLINE, or give a folder."
        ) from None
    except Exception as error:  # the hub's HTTP clients and the disk share no base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(
            f"Downloading {name} failed ({cause}); check the network and the disk, and try again."
        ) from None
