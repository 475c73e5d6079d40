"""A tool's JSON schema as its author wrote it, and the check of a call's arguments against it."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]
from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.protocols import Validator
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from agentr.errors import EnvironmentFault

_PARAMETER_KEYS = ("parameters", "inputSchema", "input_schema")  # OpenAI's, MCP's and Anthropic's


class GivenSchema(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]
    validator: Validator

    def problems(self, arguments: dict[str, Any]) -> list[str]:
        errors: list[ValidationError] = []
        try:
            with suppress(re.error):  # jsonschema reads the keys of patternProperties with `re`
                errors.extend(self.validator.iter_errors(arguments))
        except Unresolvable as error:
            raise EnvironmentFault(f"A tool's schema refers to {error.ref}, which it does not hold.") from None
        return [f"{'.'.join(map(str, error.path))[:80] or 'arguments'}: {error.message[:200]}" for error in errors]


def _check_pattern(_: Validator, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    r"""A schema's patterns are ECMAScript's, with `\p{L}` and `(?<name>...)`. One that `regex` lacks is the tool's."""
    with suppress(regex.error):
        if isinstance(value, str) and not regex.search(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")


def read_schema(schema: Mapping[str, Any]) -> GivenSchema:
    """Read the schema of an object, alone or in a tool's definition. Raises `ValueError` unless it is valid."""
    if not isinstance(schema, Mapping):
        raise ValueError(f"A tool's schema must be a dict, not {type(schema).__name__}.")
    try:
        return _read(json.dumps(dict(schema), allow_nan=False))
    except TypeError as error:
        raise ValueError(f"A tool's schema must be plain JSON: {error}.") from None


@lru_cache(maxsize=1024)  # every instance of an environment makes its tools anew
def _read(text: str) -> GivenSchema:
    schema = json.loads(text)
    tool = schema["function"] if isinstance(schema.get("function"), dict) else schema
    if "name" in tool or tool.keys() & _PARAMETER_KEYS:
        parameters = next((tool[key] for key in _PARAMETER_KEYS if tool.get(key)), {"type": "object", "properties": {}})
    else:
        parameters = tool
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ValueError('A tool\'s parameters must be a schema with "type": "object".')
    kind = validator_for(parameters, default=Draft202012Validator)
    try:
        kind.check_schema(parameters, format_checker=None)  # which would hold patterns to Python's syntax
    except SchemaError as error:
        raise ValueError(f"A tool's schema is not valid at {error.json_path}: {error.message[:200]}.") from None
    kind = extend(kind, {"pattern": _check_pattern})
    own = {key: value for key, value in parameters.items() if key != "$schema"}  # or `$ref: #` would undo that
    validator = kind(own, registry=Registry())  # with an empty registry, no `$ref` is ever fetched
    return GivenSchema(str(tool.get("name") or ""), str(tool.get("description") or ""), parameters, validator)
