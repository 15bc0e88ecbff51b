"""Read a YAML file as editors save it. Errors name the line, and never quote it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from ringserve.errors import StartupError

MAX_FILE_BYTES = 1 << 20

NULL = "tag:yaml.org,2002:null"
_TYPOGRAPHIC_QUOTES = tuple("\u2018\u2019\u201c\u201d\u201e")


def read_yaml(path: Path, flag: str) -> yaml.Node | None:
    text = _read_text(path, flag)
    # A failed export leaves an empty file, and starting without its keys would open the server.
    if not text.strip():
        raise StartupError(f"{flag} {path} is empty. Fill it in, or leave the flag out.")
    root = _compose(path, text)
    return None if root is None or root.tag == NULL else root


def entries(path: Path, node: yaml.Node) -> Iterator[tuple[str, yaml.Node, str]]:
    """Yield a mapping's names and values, each with its file and line for error messages."""
    if not isinstance(node, yaml.MappingNode):
        raise StartupError(f"{_place(path, node)}: write each setting as `name: value`.")
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise StartupError(f"{_place(path, key)}: write each setting as `name: value`.")
        yield key.value.strip(), value, _place(path, key)


def scalar(node: yaml.Node, place: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise StartupError(f"{place}: a list may hold only plain values.")
    if not node.style and node.value.startswith(_TYPOGRAPHIC_QUOTES):
        raise StartupError(f'{place}: the value has typographic quotes. Use straight ones (").')
    return str(node.value if node.style else node.value.strip())


def _place(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _read_text(path: Path, flag: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartupError(f"{flag} {path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise StartupError(f"{flag} {path} is larger than {MAX_FILE_BYTES} bytes.")
    encoding = json.detect_encoding(data)  # YAML and JSON specify the same detection
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise StartupError(
            f"{path}, line {line}: a character cannot be decoded. Save the file as UTF-8."
        ) from None


def _compose(path: Path, text: str) -> yaml.Node | None:
    # PyYAML's own messages quote the line, which may hold an API key, so they are rewritten.
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
        line = marks[0] if error.context and "scanning" in error.context else marks[-1]
        problem = re.sub(r" '[^']{3,}'$", "", str(error.problem))  # the name of an alias or a tag
        if (pasted := text.find(":\u00a0")) >= 0:  # the parser notices it only a line later
            line, problem = text.count("\n", 0, pasted) + 1, "a no-break space follows a colon"
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = "it holds a control character"
    except RecursionError:
        line, problem = 1, "it is nested too deeply"
    else:
        return root
    raise StartupError(
        f"{path}, line {line}: this is not valid YAML ({problem}). "
        "Write `name: value`, and indent with spaces."
    )
