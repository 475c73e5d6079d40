"""What a format's module is given, and what it yields: whole episodes, or the spans of traces."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from agentr.importers.fields import Fields

Kind = Literal["model", "tool", "grader", "other"]


class Part(NamedTuple):
    """Messages that the agent saw in one context, in any dialect that `read_messages` takes."""

    messages: list[Any]
    tools: Any = None


class Span(NamedTuple):
    """One timed step of a trace. Its fields are plain JSON."""

    trace: str
    kind: Kind = "other"
    id: str = ""
    parent: str = ""
    start: float = 0.0
    name: str = ""
    failed: bool = False
    call_id: str = ""  # of a tool's span: the call that it ran
    request: Any = None  # of a model call, as `exchanges.request_of` takes it
    response: Any = None
    tools: Any = None  # if the request does not list them
    fields: Fields | None = None  # scores and metadata, which may name the task and the reward


@dataclass
class Logged:
    """One episode. Its messages are in `parts`, in `spans`, or in a `row` of any shape that `train` reads."""

    parts: Sequence[Part] = ()
    spans: Sequence[Span] = ()
    row: Fields | None = None
    task: Any = ""
    id: Any = ""  # the episode's own, by which a file of rewards may name it too
    env: Any = ""
    reward: Any = None  # the log's own; a truth value is not scaled
    scores: Fields = field(default_factory=dict)  # what `--reward NAME` may name
    metadata: Fields = field(default_factory=dict)  # what else describes it
    notes: Counter[str] = field(default_factory=Counter)  # what was changed, by reason
    skipped: str = ""  # why it cannot be read


@dataclass
class LogFile:
    path: Path
    rows: Iterator[Any]


class Format(NamedTuple):
    name: str
    recognises: Callable[[Fields, Path], bool]  # by a file's first row
    read: Callable[[LogFile], Iterable[Logged | Span]]
