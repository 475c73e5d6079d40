"""From a settings file, `--set` and keywords to `Settings`, or to one error that names what is wrong."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agentr.config.fields import Section
from agentr.config.settings import Settings
from agentr.errors import UsageError
from agentr.files import read_text

QUICKSTART = "quickstart"
MAX_CONFIG_BYTES = 1_000_000
MAX_CONFIG_DEPTH = 32
_MAX_KEY_WORK = 10_000_000  # about a second

KeyPath = tuple[str, ...]


def load_settings(
    config: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    base: Mapping[str, Any] | None = None,
) -> Settings:
    """Lay a TOML file (or "quickstart") over `base`, then `overrides`, whose keys may be dotted."""
    values: dict[str, Any] = {}
    for path, value in flatten(base or {}):
        _assign(values, path, value)
    if config is not None:
        for path, value in _read_config(config).items():
            _assign(values, path, value)
    for key, value in (overrides or {}).items():
        *tables, name = key.split(".")
        if isinstance(value, Path):
            value = str(value)
        for path, leaf in flatten({name: value}, tuple(tables)):
            _assign(values, path, leaf)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise UsageError(_explain(error)) from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` strings. A value is TOML where it parses as such, `none` unsets, and the rest is text."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise UsageError(f"--set {_brief(assignment)}: write it as KEY=VALUE, such as search.simulations=4.")
        overrides[key] = _parse_value(text)
    return overrides


def flatten(values: Mapping[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if len(path) > MAX_CONFIG_DEPTH:
        raise _too_deep(path)
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, (*path, key))
        else:
            yield (*path, key), value


def _too_deep(path: KeyPath) -> UsageError:
    return UsageError(f"The settings nest more than {MAX_CONFIG_DEPTH} levels deep, at {_brief('.'.join(path[:3]))}.")


def _assign(values: dict[str, Any], path: KeyPath, value: Any) -> None:
    _require_storable(path, value, depth=len(path) - 1)
    for key in path[:-1]:
        if not isinstance(values.get(key), dict):
            values[key] = {}
        values = values[key]
    values[path[-1]] = value


def _require_storable(path: KeyPath, value: Any, depth: int) -> None:
    """Refuse deep lists and long integers, which a run could not store as JSON."""
    if depth > MAX_CONFIG_DEPTH:
        raise _too_deep(path)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise UsageError(f"Bad setting {_brief('.'.join(path))}: a whole number must fit in 64 bits.")
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _require_storable(path, item, depth + 1)


def _parse_value(text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    try:
        parsed = _parse_toml(f"value = {text}")
    except ValueError:
        return text
    # A date stays text, and so do lines of which only the first is the value.
    if len(parsed) == 1 and isinstance(parsed["value"], str | int | float | list | dict):
        return parsed["value"]
    return text


def _parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML, or raise `ValueError`."""
    dots = [line.count(".") for line in text.split("\n")]
    if max(dots) * (sum(dots) + len(dots)) > _MAX_KEY_WORK:  # tomllib walks a key's parts again for each part and line
        raise ValueError(f"a line has {max(dots):,} dots, and keys nest at most {MAX_CONFIG_DEPTH} levels deep")
    try:
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(text)
        # Text that is copied from a web page has no-break spaces. Those in quotes are the user's own.
        return tomllib.loads(re.sub("(\"[^\"\n]*\"|'[^'\n]*')|\xa0", lambda found: found[1] or " ", text))
    except RecursionError:
        raise ValueError(f"a value nests more than {MAX_CONFIG_DEPTH} levels deep") from None


def _read_config(config: str | Path) -> dict[KeyPath, Any]:
    if str(config) == QUICKSTART:
        text = files("agentr").joinpath("quickstart.toml").read_text(encoding="utf-8")
    else:
        text = read_text(Path(config), MAX_CONFIG_BYTES)
    try:
        parsed = _parse_toml(text)
    except ValueError as error:
        raise UsageError(f"--config {config} is not valid TOML: {_brief(str(error), 200)}") from None
    values = {}
    for written, value in flatten(parsed):
        path = _as_declared(written)
        if path in values:
            raise UsageError(f"--config {config} sets {_brief('.'.join(path))} twice. Remove one of them.")
        values[path] = value
    return values


def _as_declared(path: KeyPath, section: type[Section] = Settings) -> KeyPath:
    """Put Agent-R's own names in a key into lower case. The keys of a table such as `envs` keep their case."""
    name, rest = path[0].lower(), path[1:]
    if name not in section.model_fields:
        return path
    default = section.model_fields[name].default
    if rest and isinstance(default, Section):
        rest = _as_declared(rest, type(default))
    return (name, *rest)


def _setting_names() -> list[str]:
    names = []
    for name, field in Settings.model_fields.items():
        if isinstance(field.default, Section):
            names += [f"{name}.{key}" for key in type(field.default).model_fields]
        else:
            names.append(name)
    return names


def _brief(text: str, length: int = 80) -> str:
    """Return the start of the user's text, with line breaks and control characters written as escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:length])


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    key, given = ".".join(str(part) for part in problem["loc"]), problem["input"]
    if key == "judge":  # the flag's name, and that of the section for another model
        return "Unknown setting judge. Did you mean splice.judge?"
    if problem["type"] == "extra_forbidden":
        if isinstance(given, dict) and given:
            key = ".".join((key, *next(flatten(given))[0]))
        return _explain_unknown(_brief(key))
    names = _setting_names()
    if problem["type"] == "model_type":
        example = next(name for name in names if name.startswith(f"{key}."))
        return f"Bad setting {key}: it is a section, so set one of its keys, such as {example}."
    name = next((name for name in names if f"{key}.".startswith(f"{name}.")), _brief(key))
    reason = problem["msg"].removeprefix("Value error, ")
    shown = "" if name.endswith("server") else f" = {_brief(str(given), 60)}"  # a URL may hold a key
    return f"Bad setting {name}{shown}: {reason[0].lower()}{reason[1:]}."


def _explain_unknown(key: str) -> str:
    names = _setting_names()
    if key in names:
        return f'Unknown setting "{key}". Write it without quotes, which make the dot a part of the name.'
    leaf = key.partition(".")[2]
    if leaf in names:  # TOML puts a key that follows a [section] line into that section
        return f"Unknown setting {key}. Did you mean {leaf}? In a file, write that above the first [section] line."
    same_leaf = [name for name in names if name.endswith(f".{key.lower()}")]
    nearest = same_leaf or difflib.get_close_matches(key.lower(), names, n=1, cutoff=0)
    return f"Unknown setting {key}. Did you mean {nearest[0]}?"
