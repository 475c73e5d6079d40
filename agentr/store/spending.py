"""tokens.json: the prompt and reply tokens that all commands on a run have spent."""

from pydantic import NonNegativeInt

from agentr.store.messages import Stored
from agentr.store.migrations import tokens_in_metrics
from agentr.store.run import Run

SPENDING = "tokens.json"


class _Spending(Stored):
    tokens: NonNegativeInt


def add_spending(run: Run, tokens: int) -> int:
    """Add to the run's tokens, and return the new total. Shards and Ray workers add to it side by side."""
    path = run.folder / SPENDING
    with run.lock("tokens"):
        if path.exists():
            spent = _Spending.load(path, f"Delete it, and the tokens are counted from {run.metrics.name}.").tokens
        else:
            spent = tokens_in_metrics(line.figures() for line in run.read_metrics())
        if tokens or not path.exists():
            _Spending(tokens=spent + tokens).save(path)
    return spent + tokens
