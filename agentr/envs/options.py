"""Checks on an environment's options. Each raises `ValueError`, which is reported under the setting's table."""

import math
import re
from collections.abc import Collection
from typing import Any


def whole(name: str, value: object, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}.")
    return value


def number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return value


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    choice = str(value).strip().lower().replace("_", "-")
    if choice not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return choice


def as_list(value: Any) -> list[Any]:
    """Take one value, or a list of them."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def number_range(name: str, value: object) -> tuple[float, float]:
    match value:
        case (int() | float() as low, int() | float() as high) if 0 < high - low < math.inf:
            return low, high
    raise ValueError(f"{name} must be two finite numbers, low then high, not {value!r}.")


def check_split(split: str, splits: Collection[str]) -> None:
    if split not in splits:
        raise ValueError(f"there is no split {split!r}. Choose from {', '.join(splits)}.")


def pattern(name: str, value: object) -> re.Pattern[str] | None:
    if value is None:
        return None
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be a regular expression, such as '^Error'.")
    try:
        return re.compile(value)
    except re.error as error:
        raise ValueError(f"{name} is not a regular expression: {error}.") from None
