"""A checkpoint's JSON files, read with errors that name the file and the key."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ringserve.errors import StartupError


@dataclass(frozen=True)
class Settings:
    """A JSON object. A key that is null counts as absent."""

    path: Path
    values: dict[str, Any]
    # Every key that was looked up, here or in the sections and variants made from this object.
    asked: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def read(cls, path: Path) -> "Settings":
        try:
            values = json.loads(path.read_bytes())  # from bytes, it accepts a BOM and UTF-16
        except OSError as error:
            raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
        except json.JSONDecodeError as error:
            raise StartupError(
                f"{path} is not valid JSON at line {error.lineno}; repair it or download it again."
            ) from None
        except ValueError:
            raise StartupError(f"{path} is not UTF-8 text; download it again.") from None
        if not isinstance(values, dict):
            raise StartupError(f"{path} must hold a JSON object; download it again.")
        return cls(path, values)

    def __contains__(self, key: str) -> bool:
        self.asked.add(key)
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def with_defaults(self, defaults: dict[str, Any]) -> "Settings":
        return replace(self, values=defaults | self.values)

    def with_values(self, values: dict[str, Any]) -> "Settings":
        return replace(self, values=self.values | values)

    def overridden(self, overrides: dict[str, Any]) -> "Settings":
        """As vLLM applies --hf-overrides: a nested config is merged, and any other key replaced."""
        values = self.values | overrides
        if "rope_parameters" in overrides:  # the newer name of the same setting
            values["rope_scaling"] = overrides.get("rope_scaling")
        for key in overrides.keys() & self.values.keys():
            if key.endswith("_config") and isinstance(overrides[key], dict):
                values[key] = self.section(key).overridden(overrides[key]).values
        return replace(self, values=values)

    def section(self, key: str) -> "Settings":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return replace(self, values=values)

    def text(self, key: str, default: str) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def count(
        self, key: str, default: int | None = None, *, least: int = 1, most: float = math.inf
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            raise self.invalid(key, f"a whole number of at least {least}")
        if value > most:
            raise self.invalid(key, f"at most {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            raise self.invalid(key, "a number above 0")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.get(key) else None

    def numbers(self, key: str, length: int) -> list[float]:
        values = self.get(key)
        if not (
            isinstance(values, list) and len(values) == length and all(map(_is_positive, values))
        ):
            raise self.invalid(key, f"a list of {length} numbers above 0")
        return values

    def invalid(self, key: str, expected: str) -> StartupError:
        return StartupError(f"In {self.path}, {key} must be {expected}.")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
