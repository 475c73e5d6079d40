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
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_BARE_CALL = re.compile(r'^[ \t]*\{\s*"(?:name|type)"\s*:', re.MULTILINE)
_LAST_TAG = re.compile(r"<[^<>]+>$")
_SPACE = re.compile(r"\s*")


class Found(NamedTuple):
    """Where a call lies in a text. `call` is a string, saying what is wrong, if it cannot be read."""

    start: int
    end: int
    call: Call | str


def to_json(value: Any) -> str:
    return sanitize(json.dumps(value, ensure_ascii=False, allow_nan=False))


def read_json_at(text: str, position: int) -> tuple[Any, int]:
    """The value at `position`, and its end. Raises `ValueError` unless it could be written out again."""
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text, position)
    except RecursionError:
        raise ValueError(f"it nests more than {MAX_DEPTH} levels deep") from None
    except json.JSONDecodeError as error:
        raise ValueError(error.msg.removesuffix(" at").removesuffix(" starting")) from None
    except ValueError:
        raise ValueError("a number is too long") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [item for items in inner for item in items]):
            break
    else:
        raise ValueError(f"it nests more than {MAX_DEPTH} levels deep")
    try:
        return json.loads(to_json(value)), end  # which also mends lone surrogates
    except ValueError:
        raise ValueError("a number is not finite") from None


def json_or_text(text: str) -> Any:
    try:
        value, end = read_json_at(text, 0)
    except ValueError:
        return text
    return value if end == len(text) else text


def call_of(value: Any) -> Call | str:
    """The call in an object with a name and arguments, or what is wrong with it."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return 'the call must be a JSON object with a "name"'
    arguments: Any = next((value[key] for key in _ARGUMENT_KEYS if value.get(key) is not None), {})
    for _ in range(2):  # chat servers write them as JSON text, and some encode that again
        if isinstance(arguments, str):
            arguments = json_or_text(arguments.strip() or "{}")
    if not isinstance(arguments, dict):
        return "the arguments must be a JSON object"
    return Call(sanitize(value["name"]), arguments)


def _loose(piece: str) -> str:
    """A pattern for `piece` with any spacing."""
    return r"\s*".join(map(re.escape, piece.split()))


def _skip_space(text: str, position: int) -> int:
    spaces = _SPACE.match(text, position)
    return spaces.end() if spaces else position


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
        """`text`, then each call on a line of its own."""
        return "\n".join(filter(None, (text, *map(self.write, calls))))

    @abstractmethod
    def find(self, text: str, schemas: Mapping[str, Any]) -> Found | None:
        """The first call. `schemas` holds each tool's parameters, for a syntax whose values have no types."""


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
        opening = re.search(_loose(self.before), text) if self.before else _BARE_CALL.search(text)
        if opening is None:
            return None
        end = position = _skip_space(text, opening.end() if self.before else opening.start())
        try:
            value, end = read_json_at(text, position)
            call = call_of(value)
        except ValueError as error:
            call = f"the call is not valid JSON ({error})"
        if not self.after:
            return Found(opening.start(), end if end > position else len(text), call)
        closing = re.compile(_loose(self.after)).search(text, end)
        if isinstance(call, Call) and not (closing and closing.start() == _skip_space(text, end)):
            call = f"{self.after.strip()} must follow the JSON object"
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
        fields = (f"{k}{self.value}{v if isinstance(v, str) else to_json(v)}" for k, v in call.arguments.items())
        return f"{self.head}{call.name}{self.first_key}{self.next_key.join(fields)}{self.tail}"

    def find(self, text: str, schemas: Mapping[str, Any]) -> Found | None:
        opening = re.search(_loose(self.head), text)
        if opening is None:
            return None
        closing = text.find(self.stop[0], opening.end())
        end = closing + len(self.stop[0]) if closing >= 0 else len(text)
        call = self._read(text[opening.end() : end].strip(), schemas)
        return Found(opening.start(), end, call or f"write the call as {self.write(Call('NAME', {'KEY': 'VALUE'}))}")

    def _read(self, body: str, schemas: Mapping[str, Any]) -> Call | None:
        if bare := re.fullmatch(rf"([\w.-]+)\s*{_loose(self.bare_tail)}", body):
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
            # Only the syntax's own line breaks go: the indent of a line of code is part of the value.
            value = rest[0].removeprefix("\n").removesuffix("\n") if self.value.endswith("\n") else rest[0]
            is_text = _takes_text(parameters.get("properties", {}).get(key.strip()), parameters)
            arguments[key.strip()] = value if is_text else json_or_text(value.strip())
        return Call(whole[1], arguments)


def _takes_text(schema: Any, root: Mapping[str, Any], depth: int = 0) -> bool:
    if not isinstance(schema, dict) or depth > 4:  # a schema may refer to itself
        return False
    types = schema.get("type")
    referred = root.get("$defs", {}).get(str(schema.get("$ref")).rpartition("/")[2])
    choices = [referred, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    is_text = "string" in (types if isinstance(types, list) else [types])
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
        value, closed, after = rest.partition(self.stop[0])
        call = Call(self.name, {self.key: value.strip()}) if closed else f"{self.stop[0]} is missing"
        return Found(len(before), len(text) - len(after), call) if opened else None


STANDARD = JsonSyntax()  # Agent-R1's
BARE = JsonSyntax("", "")
PROBE_CALL = Call("probe_tool", {"probe_key1": "probe value 1", "probe_key2": "probe value 2"})


def syntax_of(written: str, written_bare: str) -> CallSyntax | None:
    """The syntax that writes `PROBE_CALL` as `written`, and as `written_bare` without its arguments."""
    candidates: list[CallSyntax] = []
    for key in _ARGUMENT_KEYS:
        before, found, after = written.partition(JsonSyntax("", "", key).write(PROBE_CALL))
        candidates += [JsonSyntax(before, after, key)] if found else []
    pieces = re.split(r"probe_tool|probe_key\d|probe value \d", written)
    if len(pieces) == 6 and all(piece.strip() for piece in pieces) and _LAST_TAG.search(pieces[5]):
        head, first_key, value, next_key, _, tail = pieces
        candidates.append(FieldSyntax(head, first_key, value, next_key, tail, written_bare.partition("probe_tool")[2]))
    for syntax in candidates:
        if syntax.write(PROBE_CALL) == written and syntax.find(written, {}) == (0, len(written), PROBE_CALL):
            return syntax
    return None
