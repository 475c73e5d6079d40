"""Arrow gives every object in a column the keys of all the others, as nulls. This takes them out again.

The nulls are removed from schemas and arguments, also in a JSON file that was written from Arrow. A schema's
`"default": null` stays, unless another tool gives the same parameter a default and this one's type allows no null.
Arrow cannot tell a null argument from padding, so store `arguments` as JSON text if your calls have them.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from agentr.importers.fields import Fields, json_value

_NULLABLE = ("default", "const")  # the keys of a JSON schema for which null is a value


def without_padding(value: Any, column: Any) -> Any:
    """Remove the padding from a value that was read from an Arrow column of the type `column`."""
    import pyarrow

    if isinstance(column, pyarrow.JsonType) and value is not None:  # it is kept as text, so its nulls are its own
        return json.loads(value)
    if isinstance(value, list) and hasattr(column, "value_type"):
        return [without_padding(item, column.value_type) for item in value]
    if not (isinstance(value, dict) and pyarrow.types.is_struct(column)):
        return value
    kept = {}
    for field in column:
        # A key that holds nothing but nulls cannot have come from another object's value.
        may_be_real = field.name in _NULLABLE and (pyarrow.types.is_null(field.type) or _admits_null(value))
        if value[field.name] is not None or may_be_real:
            kept[field.name] = without_padding(value[field.name], field.type)
    return kept


def _admits_null(schema: Fields) -> bool:
    return bool(schema.get("nullable")) or "'null'" in repr([schema.get("type"), schema.get("anyOf")])


def without_copied_padding(row: Fields, notes: Counter[str]) -> Fields:
    """Remove the nulls from a row of a JSON file that was written from Arrow."""
    if not (_has_null_parameter(row.get("tools")) or _has_padded_calls(row.get("messages"))):
        return row
    notes["changed: nulls that Arrow added were removed"] += 1
    return row | {key: _without_nulls(json_value(value)) for key, value in row.items() if isinstance(value, list)}


def _has_null_parameter(tools: Any) -> bool:
    """Whether a tool has a null in place of a parameter's schema, which only padding explains."""
    return any(None in properties.values() for properties in _objects_under("properties", tools))


def _has_padded_calls(messages: Any) -> bool:
    """Whether a call has a null argument, in a row where the user's message has a null for calls as well."""
    if not isinstance(messages, list):
        return False
    users = (message for message in messages if isinstance(message, dict) and message.get("role") == "user")
    if not any(message.get("tool_calls", ()) is None for message in users):
        return False
    return any(None in arguments.values() for arguments in _objects_under("arguments", messages))


def _objects_under(key: str, value: Any) -> Iterator[Fields]:
    """Yield the objects that lie under `key`, at any depth."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            if isinstance(item.get(key), dict):
                yield item[key]
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key in _NULLABLE}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
