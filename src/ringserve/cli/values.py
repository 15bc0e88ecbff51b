"""argparse types for the values of flags."""

import json
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from ringserve.request import MAX_COUNT


def count(low: int, high: int = MAX_COUNT) -> Callable[[str], int]:
    """A whole number, in which `8k` is 8,000 and `8K` is 8,192; likewise m, g and t."""

    def parse(text: str) -> int:
        match = re.fullmatch(r"([+-]?\d[\d_]{0,30}(?:\.\d+)?)([kmgtKMGT]?)", text.strip())
        if match:
            digits, suffix = match.groups()
            power = "kmgt".index(suffix.lower()) + 1 if suffix else 0
            value = Decimal(digits) * (1024 if suffix.isupper() else 1000) ** power
            # A fraction without a suffix may be a thousands separator, as in 8.000.
            if (suffix or "." not in digits) and low <= value <= high:
                return int(value)
        bounds = f"of at least {low}" if high == MAX_COUNT else f"from {low} to {high}"
        raise ArgumentTypeError(f"{text!r} is not a whole number {bounds} (8k is 8000, 8K is 8192)")

    return parse


def count_or_auto(text: str) -> int | None:
    return None if text.strip().lower() in ("auto", "-1") else count(1)(text)


def number(low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and low <= value <= high):
            bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ArgumentTypeError(f"{text!r} is not a number {bounds}")
        return value

    return parse


def one_of(*choices: str, lacking: tuple[str, ...] = ()) -> Callable[[str], str]:
    """A choice. The values in `lacking` are refused as missing features, not as mistakes."""

    def parse(text: str) -> str:
        if text.lower() in choices:
            return text.lower()
        verdict = "not supported" if text.lower().startswith(lacking) else "unknown"
        raise ArgumentTypeError(f"{text!r} is {verdict}; choose from {', '.join(choices)}")

    return parse


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ArgumentTypeError('expected a JSON object, such as {"name": 1}')
    return value


def words(text: str) -> list[str]:
    """One word, or several as a JSON list, which is how vLLM takes them."""
    if not text.lstrip().startswith('["') and text.strip() != "[]":
        return [text]
    try:
        return [str(word) for word in json.loads(text)]
    except (ValueError, RecursionError):
        raise ArgumentTypeError('expected a JSON list, such as ["one", "two"]') from None


def joined(values: list[list[str]] | None) -> list[str]:
    """All the `words` of a flag that takes several values."""
    return [word for value in values or () for word in value]
