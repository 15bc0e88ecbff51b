"""Reads a checkpoint's tokenizer files."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ringserve.errors import StartupError


@dataclass(frozen=True)
class TokenizerFiles:
    spec: dict[str, Any]  # tokenizer.json
    config: dict[str, Any]  # tokenizer_config.json, over special_tokens_map.json
    templates: dict[str, str]  # by name: "default", and perhaps "tool_use"

    @classmethod
    def read(cls, folder: Path, chat_template: str | None) -> "TokenizerFiles":
        if not (folder / "tokenizer.json").is_file():
            raise StartupError(
                f"{folder} has no tokenizer.json. Save the tokenizer with Transformers, "
                "or name a folder that has one with --tokenizer."
            )
        config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).is_file():
                config |= _read_json(folder / name)
        if chat_template is None:
            templates = _own_templates(folder, config)
        else:
            templates = {"default": _chosen_template(chat_template)}
        return cls(_read_json(folder / "tokenizer.json"), config, templates)

    @property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and their kin, as templates see them."""
        spellings = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self.config.items()
            if name.endswith("_token")
        }
        return {name: value for name, value in spellings.items() if isinstance(value, str)}


def read_vocabulary(folder: Path) -> object:
    """tokenizer.json's tokens and their ids, without the added ones; None if there is no file."""
    path = folder / "tokenizer.json"
    model = _read_json(path).get("model") if path.is_file() else None
    return model.get("vocab") if isinstance(model, dict) else None


def _own_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: _read_text(path) for name, path in paths.items()}
    inline = config.get("chat_template") or {}
    if isinstance(inline, str):
        return {"default": inline}
    if isinstance(inline, list):
        return {entry["name"]: entry["template"] for entry in inline}
    return dict(inline)


def _chosen_template(path_or_text: str) -> str:
    if os.path.isfile(path_or_text):  # unlike Path.is_file, it takes a name that is too long
        return _read_text(Path(path_or_text))
    if "{{" in path_or_text or "{%" in path_or_text:
        return path_or_text
    raise StartupError(f"--chat-template {path_or_text} is neither a file nor a Jinja template.")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(_read_text(path))
    except json.JSONDecodeError as error:
        raise StartupError(
            f"{path} is damaged or cut short at line {error.lineno}. Download it again."
        ) from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} does not hold a JSON object. Download it again.")
    return value
