"""tokens.json: the prompt and reply tokens that all commands on a run have spent."""

from typing import Annotated

from pydantic import Field

from agentr.files import write_json
from agentr.store.damage import reading
from agentr.store.messages import Stored
from agentr.store.migrations import read_stored
from agentr.store.run import Run
from agentr.types import FORMAT

SPENDING = "tokens.json"
_KEYS = ("prompt_tokens", "completion_tokens")


class _Spending(Stored):
    tokens: Annotated[int, Field(ge=0)]


def add_spending(run: Run, tokens: int) -> int:
    """Return the new total. Shards and Ray workers add to it side by side."""
    path = run.folder / SPENDING
    with run.lock("tokens"):
        if path.exists():
            with reading(path, f"Delete it, and the tokens are counted from {run.metrics.name}."):
                total = _Spending.model_validate(read_stored(path)).tokens + tokens
        else:  # an older run has only its stages' own counts
            counts = (line.figures().get(key) for line in run.read_metrics() for key in _KEYS)
            total = sum(count for count in counts if isinstance(count, int)) + tokens
        if tokens or not path.exists():
            write_json(path, {"format": FORMAT, "tokens": total})
    return total
