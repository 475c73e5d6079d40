"""The values in a row, and the two ways in which a row can fail."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from agentr.chat.calls import read_json_at, to_json

Fields = dict[str, Any]
_WORDS = {"true": 1.0, "false": 0.0}
_DECIMAL_COMMA = re.compile(r"(?<=^0),|,(?=\d\d?$)")  # as spreadsheets write it; 1,000 could mean either


class BadRow(Exception):
    """The row is wrong, and reading stops. The caller adds its file and line."""


class SkippedRow(Exception):
    """The row cannot be trained faithfully. The message is the reason under which it is counted."""


def fields_of(value: Any, what: str) -> Fields:
    """Return an object's fields under lower-case names. Null counts as absent."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} must be an object, not {shown(value)}")
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def first_key(fields: Fields, keys: Iterable[str]) -> str | None:
    return next((key for key in keys if key in fields), None)


def first_value(fields: Fields, *keys: str) -> Any:
    """The value of the first of `keys` that is not empty, or None."""
    return next((fields[key] for key in keys if fields.get(key) not in (None, "", [], {})), None)


def shown(value: Any) -> str:
    return {list: "a list", dict: "an object", type(None): "null"}.get(type(value)) or ascii(value)[:60]


def shown_keys(fields: Fields) -> str:
    return ", ".join(map(shown, list(fields)[:12])) or "no fields"


def number_of(value: Any) -> float:
    """Read a number or a truth value, also as text. Anything else gives NaN."""
    if isinstance(value, str):
        value = _WORDS.get(value.strip().lower(), _DECIMAL_COMMA.sub(".", value))
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def word(value: Any) -> str:
    """Spell a role or a kind in one way."""
    return str(value or "").strip().lower()


def one_of(value: Any, words: Sequence[str], what: str) -> str:
    if word(value) not in words:
        raise BadRow(f"{what} is {shown(value)}. Use {', '.join(words)}")
    return word(value)


def weight_of(value: Any, key: str) -> float:
    """Read a flag as a number. One that cannot be read is an error, never a default."""
    weight = number_of(value)
    if not 0 <= weight < math.inf:
        raise BadRow(f"{key} must be true, false, 1 or 0, not {shown(value)}")
    return weight


def decoded(value: Any) -> Any:
    """Parse the list or object that a text holds, as JSON or as pandas prints it. Return any other value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes
                return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def json_value(value: Any) -> Any:
    """Copy a value into one that a chat template can write out as JSON."""
    try:
        return read_json_at(to_json(value), 0)[0]
    except (TypeError, ValueError, RecursionError):
        raise SkippedRow("value that is not plain JSON, or that nests too deeply") from None
