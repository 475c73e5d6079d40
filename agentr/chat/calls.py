"""The ways in which models write a tool call, and how to tell which one a chat template uses."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from agentr.chat.messages import Call
from agentr.files import sanitize

MAX_DEPTH = 32
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
_DECODER = json.JSONDecoder(strict=False)
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_BARE_CALL = re.compile(r'^[ \t]*(?=\{\s*"(?:name|type)"\s*:)', re.MULTILINE)
_LAST_TAG = re.compile(r"<[^<>]+>$")


@dataclass(frozen=True, slots=True)
class BadCall:
    """A call that cannot be read."""

    reason: str  # for the model


class Found(NamedTuple):
    """Where a call lies in a text."""

    start: int
    end: int
    call: Call | BadCall


def to_json(value: Any) -> str:
    return sanitize(_ENCODER.encode(value))


def as_text(value: Any) -> str:
    """Return a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else to_json(value)


def read_json_at(text: str, position: int) -> tuple[Any, int]:
    """Read the value at `position`, and return it with its end. Raises `ValueError` unless JSON can hold it."""
    try:
        value, end = _DECODER.raw_decode(text, position)
    except RecursionError:
        raise ValueError(f"it nests more than {MAX_DEPTH} levels deep") from None
    except json.JSONDecodeError as error:
        raise ValueError(error.msg.removesuffix(" at").removesuffix(" starting")) from None
    except ValueError:
        raise ValueError("a number is too long") from None
    if _nests_too_deeply(value, MAX_DEPTH):
        raise ValueError(f"it nests more than {MAX_DEPTH} levels deep")
    try:
        return json.loads(to_json(value)), end  # which also mends lone surrogates
    except ValueError:
        raise ValueError("a number is not finite") from None


def _nests_too_deeply(value: Any, levels: int) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return levels == 0 or (isinstance(value, list) and any(_nests_too_deeply(item, levels - 1) for item in value))


def json_or_text(text: str) -> Any:
    try:
        value, end = read_json_at(text, 0)
    except ValueError:
        return text
    return value if end == len(text) else text


def call_of(value: Any) -> Call | BadCall:
    """Read the call in an object with a name and arguments."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return BadCall('the call must be a JSON object with a "name"')
    arguments: Any = next((value[key] for key in _ARGUMENT_KEYS if value.get(key) is not None), {})
    for _ in range(2):  # chat servers write them as JSON text, and some encode that again
        if isinstance(arguments, str):
            arguments = json_or_text(arguments.strip() or "{}")
    if not isinstance(arguments, dict):
        return BadCall("the arguments must be a JSON object")
    return Call(sanitize(value["name"]), arguments)


def _loose(piece: str) -> str:
    """Make a pattern for `piece` with any spacing."""
    return r"\s*".join(map(re.escape, piece.split()))


def _skip_space(text: str, position: int) -> int:
    return len(text) - len(text[position:].lstrip())


class CallSyntax(ABC):
    @property
    @abstractmethod
    def stop(self) -> tuple[str, ...]:
        """The text that closes a call, if there is any."""

    @property
    def allows_several(self) -> bool:
        """Whether a reply may hold more than one call."""
        return True

    @abstractmethod
    def write(self, call: Call) -> str: ...

    def appended(self, text: str, calls: Iterable[Call]) -> str:
        """Write `text`, then each call on a line of its own."""
        return "\n".join(filter(None, (text, *map(self.write, calls))))

    @abstractmethod
    def find(self, text: str, schemas: Mapping[str, Any]) -> Found | None:
        """Find the first call. `schemas` holds each tool's parameters, for a syntax whose values have no types."""


@dataclass(frozen=True)
class JsonSyntax(CallSyntax):
    """A JSON object, between two marks (Agent-R1, Qwen) or alone on its line (Llama)."""

    before: str = "<tool_call>\n"
    after: str = "\n</tool_call>"
    key: str = "arguments"

    @property
    def stop(self) -> tuple[str, ...]:
        return tuple(_LAST_TAG.findall(self.after))

    @property
    def allows_several(self) -> bool:
        return bool(self.before)  # Llama's template refuses a second call

    def write(self, call: Call) -> str:
        return f"{self.before}{to_json({'name': call.name, self.key: call.arguments})}{self.after}"

    def find(self, text: str, schemas: Mapping[str, Any]) -> Found | None:
        opening = re.search(_loose(self.before) or _BARE_CALL, text)
        if opening is None:
            return None
        position = _skip_space(text, opening.end())
        try:
            value, end = read_json_at(text, position)
            call = call_of(value)
        except ValueError as error:
            call = BadCall(f"the call is not valid JSON ({error})")
            end = position if self.after else len(text)
        if not self.after:
            return Found(opening.start(), end, call)
        closing = re.compile(_loose(self.after)).search(text, end)
        if isinstance(call, Call) and not (closing and closing.start() == _skip_space(text, end)):
            call = BadCall(f"{self.after.strip()} must follow the JSON object")
        return Found(opening.start(), closing.end() if closing else len(text), call)


@dataclass(frozen=True)
class FieldSyntax(CallSyntax):
    """A tag for each argument (Qwen3-Coder, GLM). The fields are the text around the name, the keys and the values."""

    head: str
    first_key: str
    value: str
    next_key: str
    tail: str
    bare_tail: str  # after the name of a call without arguments

    @property
    def stop(self) -> tuple[str, ...]:
        return tuple(_LAST_TAG.findall(self.tail))

    def write(self, call: Call) -> str:
        if not call.arguments:
            return f"{self.head}{call.name}{self.bare_tail}"
        fields = (f"{key}{self.value}{as_text(value)}" for key, value in call.arguments.items())
        return f"{self.head}{call.name}{self.first_key}{self.next_key.join(fields)}{self.tail}"

    def find(self, text: str, schemas: Mapping[str, Any]) -> Found | None:
        opening = re.search(_loose(self.head), text)
        if opening is None:
            return None
        body, closing, rest = text[opening.end() :].partition(self.stop[0])
        call: Call | BadCall | None = self._read((body + closing).strip(), schemas)
        call = call or BadCall(f"write the call as {self.write(Call('NAME', {'KEY': 'VALUE'}))}")
        return Found(opening.start(), len(text) - len(rest), call)

    def _read(self, body: str, schemas: Mapping[str, Any]) -> Call | None:
        bare = re.fullmatch(rf"([\w.-]+)\s*{_loose(self.bare_tail)}", body)
        if bare:
            return Call(bare[1], {})
        whole = re.fullmatch(rf"([\w.-]+)\s*{_loose(self.first_key)}(.*){_loose(self.tail)}", body, re.DOTALL)
        if whole is None:
            return None
        arguments = {}
        parameters = schemas.get(whole[1], {})
        for field in re.split(_loose(self.next_key), whole[2]):
            key, *rest = re.split(_loose(self.value), field, maxsplit=1)
            if not rest:
                return None
            key, value = key.strip(), rest[0]
            if not _takes_text(parameters.get("properties", {}).get(key), parameters):
                value = json_or_text(value.strip())
            elif self.value.endswith("\n"):  # only the syntax's own line breaks go: an indent is part of the value
                value = value.removeprefix("\n").removesuffix("\n")
            arguments[key] = value
        return Call(whole[1], arguments)


def _takes_text(schema: Any, root: Mapping[str, Any], depth: int = 0) -> bool:
    if not isinstance(schema, dict) or depth > 4:  # a schema may refer to itself
        return False
    types = schema.get("type")
    referred = root.get("$defs", {}).get(str(schema.get("$ref")).rpartition("/")[2])
    choices = [referred, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    is_text = types == "string" or (isinstance(types, list) and "string" in types)
    return is_text or any(_takes_text(choice, root, depth + 1) for choice in choices)


@dataclass(frozen=True)
class TagSyntax(CallSyntax):
    """The shortest one, for a single tool with a single text argument: `<search>words</search>`."""

    name: str
    key: str

    @property
    def stop(self) -> tuple[str, ...]:
        return (f"</{self.name}>",)

    def write(self, call: Call) -> str:
        if call.name != self.name or call.arguments.keys() != {self.key}:
            return STANDARD.write(call)
        return f"<{self.name}>{call.arguments[self.key]}</{self.name}>"

    def find(self, text: str, schemas: Mapping[str, Any]) -> Found | None:
        before, opened, rest = text.partition(f"<{self.name}>")
        if not opened:
            return None
        value, closed, after = rest.partition(self.stop[0])
        if not closed:
            return Found(len(before), len(text), BadCall(f"{self.stop[0]} is missing"))
        return Found(len(before), len(text) - len(after), Call(self.name, {self.key: value.strip()}))


STANDARD = JsonSyntax()  # Agent-R1's
BARE = JsonSyntax("", "")
PROBE_CALL = Call("probe_tool", {"probe_key1": "probe value 1", "probe_key2": "probe value 2"})


def unread_call(name: Any, arguments: str) -> str:
    """Write a call whose arguments may be malformed, so that the grammar tells the model what is wrong."""
    return f'{STANDARD.before}{{"name": {to_json(name)}, "arguments": {arguments}}}{STANDARD.after}'


def syntax_of(written: str, written_bare: str) -> CallSyntax | None:
    """Find the syntax that writes `PROBE_CALL` as `written`, and as `written_bare` without its arguments."""
    candidates: list[CallSyntax] = []
    for key in _ARGUMENT_KEYS:
        before, found, after = written.partition(JsonSyntax("", "", key).write(PROBE_CALL))
        if found:
            candidates.append(JsonSyntax(before, after, key))
    pieces = re.split(r"probe_tool|probe_key\d|probe value \d", written)
    if len(pieces) == 6 and all(piece.strip() for piece in pieces) and _LAST_TAG.search(pieces[5]):
        head, first_key, value, next_key, _, tail = pieces
        candidates.append(FieldSyntax(head, first_key, value, next_key, tail, written_bare.partition("probe_tool")[2]))
    for syntax in candidates:
        if syntax.write(PROBE_CALL) == written and syntax.find(written, {}) == (0, len(written), PROBE_CALL):
            return syntax
    return None
