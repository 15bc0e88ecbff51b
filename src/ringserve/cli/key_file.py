"""Read `--api-key-file`: names, each with its keys and limits. No error repeats a value."""

import re
from pathlib import Path

import yaml

from ringserve.cli.yaml_file import NULL, entries, read_yaml, scalar
from ringserve.errors import StartupError
from ringserve.server.http.keys import Key, digest, is_sendable

_NAME = re.compile(r"[\w.@ -]{1,64}")
_RESERVED = re.compile(r"key-\d+")  # for the keys of --api-key
_SETTINGS = ("key", "sha256", "max-streams", "max-concurrent-requests")


def read_keys(path: Path) -> list[Key]:
    root = read_yaml(path, "--api-key-file")
    keys: dict[str, Key] = {}
    known: set[bytes] = set()
    for name, node, place in entries(path, root) if root else ():
        if not _NAME.fullmatch(name) or _RESERVED.fullmatch(name):
            raise StartupError(
                f"{place}: a name has up to 64 letters, digits, spaces and `_.@-`, and is not "
                "`key-` and a number."
            )
        key = _key(path, name, node, place)
        if name in keys or known.intersection(key.digests):
            raise StartupError(f"{place}: this name or its key came before. Keep one.")
        keys[name] = key
        known.update(key.digests)
    if not keys:
        raise StartupError(f"--api-key-file {path} has no key. Write `name: key`.")
    return list(keys.values())


def _key(path: Path, name: str, node: yaml.Node, place: str) -> Key:
    is_long_form = isinstance(node, yaml.MappingNode)
    digests: list[bytes] = []
    limits: dict[str, int] = {}
    for spelling, value, line in entries(path, node) if is_long_form else [("key", node, place)]:
        setting = spelling.replace("_", "-")
        if setting not in _SETTINGS or setting in limits:
            raise StartupError(f"{line}: the settings are {', '.join(_SETTINGS)}, each once.")
        if setting.startswith("max-"):
            limits[setting] = _limit(value, line)
        else:
            items = value.value if isinstance(value, yaml.SequenceNode) else [value]
            digests += [_digest(item, line, hashed=setting == "sha256") for item in items]
    if not digests:
        raise StartupError(f"{place}: this name has no key. Give it `key` or `sha256`.")
    return Key(
        name, tuple(digests), limits.get("max-streams"), limits.get("max-concurrent-requests")
    )


def _digest(node: yaml.Node, place: str, *, hashed: bool) -> bytes:
    text = scalar(node, place).strip()
    if node.tag == NULL or not is_sendable(text):
        raise StartupError(f"{place}: the key is blank or is not printable ASCII.")
    if not hashed:
        return digest(text)
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text) or bytes.fromhex(text) == digest(""):
        raise StartupError(f"{place}: sha256 is the 64 hexadecimal digits of a key's digest.")
    return bytes.fromhex(text)


def _limit(node: yaml.Node, place: str) -> int:
    text = scalar(node, place)
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise StartupError(f"{place}: a limit is a whole number. Leave it out for no limit.")
    return int(text)
