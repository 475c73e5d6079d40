"""A typed function or class as a tool: its JSON schema, and the check of a call's arguments.

The model never sees what a `partial` binds. It does see an exception's message, in which the secrets of the
settings are masked. Arguments are checked and converted before the tool runs, so `"3"` passes as an `int`.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from agentr.chat.messages import Call, tool_schema
from agentr.envs.tools.grammar import call_action

if TYPE_CHECKING:
    from agentr.envs.tools.schemas import GivenSchema

_NAME = re.compile(r"[A-Za-z_][\w-]{0,63}", re.ASCII)
_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Raises|Examples?):[ \t]*$", re.MULTILINE)
_ENTRY = re.compile(r"^[ \t]+(\w+)(?: \([^)\n]*\))?:", re.MULTILINE)
_PROBLEMS_SHOWN = 3


class BadArguments(ValueError):
    """A call's arguments do not fit the tool's schema."""


def _bad_arguments(problems: list[str]) -> BadArguments:
    shown, more = problems[:_PROBLEMS_SHOWN], problems[_PROBLEMS_SHOWN:]
    if more:
        shown.append(f"and {len(more)} more")
    return BadArguments("; ".join(shown))


class Tool:
    """`Tool(function)`, or a subclass that defines `run`. Either may be `async`.

    A subclass is named after its class, in snake case, and may set `name`, `description` and `repeatable`.

    Each parameter needs a name, and an annotation that pydantic can turn into a JSON schema. The docstring is the
    description, and its `Args:` section or `Annotated[int, Field(...)]` describes the parameters. A string result is
    shown as it is, and any other as JSON.

    `Tool(function, schema=...)` takes a JSON schema instead: a tool in OpenAI's, Anthropic's or MCP's form, or its
    parameters alone. The function then gets the checked arguments as keywords, and needs no annotations.

    With `repeatable=False` a call runs once. Its result is stored with the turn, and a replay uses that.
    """

    name: str = ""
    description: str = ""
    repeatable: bool = True
    _given: "GivenSchema | None" = None

    def __init__(
        self,
        function: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
        description: str | None = None,
        repeatable: bool | None = None,
        schema: Mapping[str, Any] | None = None,
    ) -> None:
        if function is not None:
            if not callable(function) or isinstance(function, type):
                raise ValueError(f"A tool must be a function, a bound method or a Tool instance, not {function!r}.")
            self.run = function  # type: ignore[method-assign]
            self.name = self.name or getattr(_unwrapped(function), "__name__", "")
        if schema is not None:
            from agentr.envs.tools.schemas import read_schema  # late, since jsonschema is slow to import

            self._given = given = read_schema(schema)
            self.name, self.description = given.name or self.name, given.description or self.description
        self.name = name or self.name
        self.description = description or self.description
        if repeatable is not None:
            self.repeatable = repeatable

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls) and "run" in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def run(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.run(*arguments, **keywords)

    @cached_property
    def _signature(self) -> "_Signature":
        function = getattr(self.run, "__func__", self.run)
        if function is Tool.run:
            raise ValueError(f"{type(self).__name__} has nothing to run. Give it a function, or define run().")
        if not _NAME.fullmatch(self.name):
            raise ValueError(f"{self.name!r} cannot name a tool. Pass name= with up to 64 letters, digits, _ or -.")
        if self._given:
            described = inspect.getdoc(_unwrapped(function)) or ""
            return _Signature(None, self._given.parameters, _read_docstring(described)[0])
        try:
            return _signature(function, inspect.ismethod(self.run))
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0].removesuffix(".")
            raise ValueError(f"The tool {self.name} has no JSON schema: {reason}.") from error

    @property
    def schema(self) -> dict[str, Any]:
        """In the OpenAI function format. Raises `ValueError` if the tool cannot have one."""
        signature = self._signature
        description = self.description or signature.description
        if not description and type(self) is not Tool:
            description = inspect.cleandoc(type(self).__doc__ or "")
        return tool_schema(self.name, description, signature.parameters)

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert a call's arguments to the annotated types, and fill in defaults. Raises `BadArguments`."""
        model = self._signature.model
        if model is None:
            problems = self._given and self._given.problems(arguments)
            if problems:
                raise _bad_arguments(problems)
            return arguments
        try:
            values = model.model_validate(arguments)
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, p['loc']))[:80]}: {p['msg']}" for p in error.errors()]
            raise _bad_arguments(problems) from None
        return {str(field.alias): getattr(values, key) for key, field in model.model_fields.items()}

    def action(self, /, **arguments: Any) -> str:
        """Write the action that calls this tool, for `demonstration()` and `wrong_actions()`."""
        return call_action(Call(self.name, to_jsonable_python(arguments)))


class _Signature(NamedTuple):
    model: type[BaseModel] | None  # None where the schema was given
    parameters: dict[str, Any]
    description: str


class _Untitled(GenerateJsonSchema):
    """A title only repeats its name, and would lengthen every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    return function


@lru_cache(maxsize=1024)  # every instance of an environment makes its tools anew
def _signature(function: Callable[..., Any], bound: bool) -> _Signature:
    description, notes = _read_docstring(inspect.getdoc(_unwrapped(function)) or "")
    fields: dict[str, Any] = {}
    for name, parameter in list(inspect.signature(function, eval_str=True).parameters.items())[bound:]:
        if isinstance(function, partial) and name in function.keywords:
            continue  # the author's choice, and often a key: the model may neither see nor change it
        if name == "self":
            raise ValueError(f"list the bound method in __init__, as self.tools = [self.{function.__name__}]")
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not named or parameter.annotation is parameter.empty:
            raise ValueError(f"{name} must be a named parameter with a type annotation")
        # An alias, since a parameter may be named like one of a model's own attributes.
        field = Field(alias=name, description=notes[name]) if name in notes else Field(alias=name)
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"parameter {len(fields)}"] = (Annotated[parameter.annotation, field], default)
    model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
    schema = model.model_json_schema(schema_generator=_Untitled)
    parameters: dict[str, Any] = {
        key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema
    }
    return _Signature(model, parameters, description)


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Return the text before any section, and what its `Args:` section says of each parameter."""
    description, *sections = _SECTION.split(text)
    notes: dict[str, str] = {}
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title in ("Args", "Arguments", "Parameters"):
            _, *entries = _ENTRY.split(body)
            notes |= {name: " ".join(note.split()) for name, note in zip(entries[::2], entries[1::2], strict=True)}
    return description.strip(), notes
