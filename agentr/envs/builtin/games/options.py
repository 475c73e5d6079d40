"""Checks on the games' settings. Each raises `ValueError`, which the engine reports under the setting's table."""

from collections.abc import Collection, Mapping, Sequence


def whole(name: str, value: object, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")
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


def symbol_set(value: object, named: Mapping[str, str], meanings: Sequence[str]) -> str:
    """A set's name, or a character for each meaning."""
    if isinstance(value, str):
        if value.strip().lower() in named:
            return named[value.strip().lower()]
        if len(value) == len(set(value)) == len(meanings) and value.isprintable() and " " not in value:
            return value
    raise ValueError(
        f"symbols must be {' or '.join(named)}, or {len(meanings)} different visible characters for "
        f"{', '.join(meanings)}; not {value!r}."
    )
