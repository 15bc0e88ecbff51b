"""argparse with vLLM's conventions: underscores in flags, dotted JSON fields and `--config`."""

import argparse
import difflib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ringserve.cli.config_file import Setting, read_settings
from ringserve.cli.idle_flags import take_idle_flags
from ringserve.cli.missing_flags import missing_feature
from ringserve.cli.values import json_object
from ringserve.errors import StartupError


class FlagParser(argparse.ArgumentParser):
    _place = ""  # the line of the config file that is being read, for errors
    takes_idle_flags = False  # vLLM's; their notices are kept in `idle_notices`

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {self._place}{message}\n")

    def parse_flags(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parse a command line over the settings of its `--config` file, if it names one.

        The line itself is kept in `arguments`, for a command that passes it on.
        """
        arguments = self._expand_dotted_flags([_with_dashes(argument) for argument in arguments])
        flags = self._parse(arguments, argparse.Namespace(arguments=arguments))
        if getattr(flags, "config", None) is None:
            return flags
        try:
            settings = read_settings(Path(flags.config))
        except StartupError as error:
            self.error(str(error))
        flags = argparse.Namespace(arguments=arguments)
        for setting in settings:
            self._place = f"{setting.place}: "
            self._apply(setting, flags)
        self._place = ""
        return self._parse(arguments, flags)

    def _expand_dotted_flags(self, arguments: list[str]) -> list[str]:
        """`--flag.name value` sets one field of a flag that takes a JSON object."""
        plain: list[str] = []
        objects: dict[str, dict[str, Any]] = {}
        rest = iter(arguments)
        for argument in rest:
            path, equals, value = argument.partition("=")
            flag, _, name = path.partition(".")
            action = self._option_string_actions.get(flag)
            if not name or action is None or action.type is not json_object:
                plain.append(argument)
                continue
            if not equals and not (value := next(rest, "")):
                self.error(f"{path} needs a value.")
            *sections, name = name.split(".")
            fields = objects.setdefault(action.dest, {})
            for section in sections:
                if not isinstance(fields.get(section), dict):
                    fields[section] = {}
                fields = fields[section]
            fields[name] = _json_or_text(value)
            plain.append(f"{flag}={json.dumps(objects[action.dest])}")  # argparse keeps the last
        return plain

    def _parse(self, arguments: list[str], flags: argparse.Namespace) -> argparse.Namespace:
        if self.takes_idle_flags:
            arguments, notices = take_idle_flags(arguments, self._option_string_actions)
            flags.idle_notices = [*getattr(flags, "idle_notices", ()), *notices]
        flags, rest = self.parse_known_args(arguments, flags)
        for argument in rest:
            if argument.startswith("-"):
                self._refuse(argument.partition("=")[0])
        if rest:
            # The arguments are not printed, since one may be an API key whose flag was forgotten.
            self.error(f"{len(rest)} of the arguments belong to no flag. See --help.")
        return flags

    def _apply(self, setting: Setting, flags: argparse.Namespace) -> None:
        flag = f"--{setting.name}"
        action = self._option_string_actions.get(flag)
        if action is None:
            if setting.switch is False and flag.startswith("--enable-") and missing_feature(flag):
                return  # turning off a feature that ringserve lacks is harmless
            line = [f"{flag}={setting.value}"]
            if not self.takes_idle_flags or take_idle_flags(line, ())[0]:
                self._refuse(flag)
            self._parse(line, flags)
            return
        if action.dest in ("config", "help"):
            self.error(f"{flag} belongs on the command line.")
        if setting.value is None:
            return
        if action.nargs == 0:
            if setting.switch is None:
                self.error(f"{setting.name} must be true or false.")
            opposite = f"--{setting.name[3:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
            if setting.switch:
                self._parse([flag], flags)
            elif opposite in self._option_string_actions or "enable-" in flag:
                self._parse([opposite], flags)  # this is an error for a feature that is always on
        elif isinstance(setting.value, str):
            self._parse([f"{flag}={setting.value}"], flags)
        elif action.nargs == "+":
            self._parse([flag, *setting.value], flags)
        else:
            self.error(f"{setting.name} takes one value, not a list.")

    def _refuse(self, flag: str) -> NoReturn:
        if feature := missing_feature(flag):
            self.error(f"{flag} is not supported: ringserve has no {feature}. Remove it.")
        close = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.85)
        remedy = f"Did you mean {close[0]}?" if close else "Remove it; --help lists the flags."
        self.error(f"{flag} is not supported. {remedy}")


def _with_dashes(argument: str) -> str:
    if not argument.startswith("--"):
        return argument
    return re.sub(r"^[^.=]*", lambda flag: flag[0].replace("_", "-"), argument)


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
