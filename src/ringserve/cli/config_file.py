"""Read a `--config` file, keeping each setting's line for errors."""

import json
from dataclasses import dataclass
from pathlib import Path

import yaml

from ringserve.cli.yaml_file import NULL, entries, read_yaml, scalar
from ringserve.errors import StartupError


@dataclass(frozen=True)
class Setting:
    """A flag's value, kept as text because YAML would read a revision `0123` as the number 83."""

    name: str  # the flag, with dashes between its words and none before it
    value: str | list[str] | None
    place: str  # the file and the line, for errors

    @property
    def switch(self) -> bool | None:
        """The value as true or false, if it is one."""
        spellings = yaml.SafeLoader.bool_values | {"1": True, "0": False}
        return spellings.get(self.value.lower()) if isinstance(self.value, str) else None


def read_settings(path: Path) -> list[Setting]:
    root = read_yaml(path, "--config")
    settings: dict[str, Setting] = {}
    for key, node, place in entries(path, root) if root else ():
        name = key.lstrip("-").replace("_", "-")
        if name in settings:
            raise StartupError(f"{place}: {name} is set twice. Keep one.")
        settings[name] = Setting(name, _value(node, place), place)
    return list(settings.values())


def _value(node: yaml.Node, place: str) -> str | list[str] | None:
    if node.tag == NULL:
        if not node.value:  # a key that a template left blank must not open the server
            raise StartupError(f"{place}: the setting has no value. Give it one, or write null.")
        return None
    if isinstance(node, yaml.SequenceNode):
        return [scalar(item, place) for item in node.value]
    if isinstance(node, yaml.MappingNode):  # stands for a flag that takes a JSON object
        try:
            return json.dumps(yaml.SafeLoader("").construct_document(node))
        except (yaml.YAMLError, TypeError, ValueError, LookupError, AttributeError):
            raise StartupError(f"{place}: the value cannot be written as JSON.") from None
    return scalar(node, place)
