"""failures.json: prefixes cut from the starting actor's failed episodes, so that every actor gets the same ones."""

from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from agentr.chat.messages import Call
from agentr.errors import UsageError
from agentr.files import read_json, write_json
from agentr.store.migrations import current
from agentr.types import FORMAT

FAILURES = "failures.json"
MAX_BYTES = 1_000_000_000


class GivenTurn(NamedTuple):
    reply: str
    action: str | None
    observation: str
    recorded: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()


# By environment, then by task. A task that the starting actor played and did not fail has no turns.
Prefixes = dict[str, dict[str, list[GivenTurn]]]
_PREFIXES = TypeAdapter(Prefixes)


def save_failures(path: Path, prefixes: Prefixes) -> None:
    rows = {
        env: {task: [turn._asdict() for turn in turns] for task, turns in tasks.items()}
        for env, tasks in prefixes.items()
    }
    write_json(path, {"format": FORMAT, "prefixes": rows})


def load_failures(path: Path) -> Prefixes:
    try:
        return _PREFIXES.validate_python(current(read_json(path, MAX_BYTES), path).get("prefixes"))
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise UsageError(f"{path} holds no failure prefixes ({problem}). Name a run's {FAILURES}.") from None
