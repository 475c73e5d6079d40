"""The kinds of value that settings share, and the ways in which each may be written."""

from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), use_attribute_docstrings=True
    )


def scheduled(values: list[T], iteration: int) -> T:
    """A schedule's value in an iteration, counted from 1. The last value holds from then on."""
    return values[min(iteration, len(values)) - 1]


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _count_or_file(choice: Any) -> Any:
    """Digits are a count even in quotes. A file of such a name is written ./8."""
    if isinstance(choice, bool):
        raise ValueError("give a number of tasks or a file of ids")
    if isinstance(choice, str) and choice.strip().removeprefix("-").isdecimal():
        return int(choice)
    return choice


def _task_choices(value: Any) -> Any:
    if isinstance(value, dict):
        return {env: _count_or_file(choice) for env, choice in value.items() if choice is not None}
    return _count_or_file(value)


def _base_url(url: str) -> str:
    """No message quotes the URL, which may hold a key."""
    url = url.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        addressed = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        addressed = False
    if not addressed or "#" in url or " " in url or not url.isprintable():
        raise ValueError("write the server's base URL, such as http://HOST:PORT/v1")
    if "@" in parts.netloc or "?" in url:
        raise ValueError(
            "the URL may hold no user, password or query. Put the key in the variable that engine.api_key_env names"
        )
    if parts.path.endswith("/completions"):
        raise ValueError("leave /chat/completions or /completions off the URL, since Agent-R adds the route")
    return url


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
OneOrMore = BeforeValidator(_as_list)
NoneIsAChoice = BeforeValidator(lambda value: "none" if value is None else value)  # --set reads the word as no value
NoneIsEmpty = BeforeValidator(lambda value: {} if value is None else value)

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Table = Annotated[dict[str, Any], NoneIsEmpty]
TaskChoice = int | str  # how many, or a file of ids
Tasks = Annotated[TaskChoice | dict[str, TaskChoice] | None, BeforeValidator(_task_choices)]
Backend = Annotated[Literal["auto", "vllm", "vllm-server", "openai", "transformers"], AnyCase]
Servers = Annotated[list[Annotated[str, AfterValidator(_base_url)]], OneOrMore]
