"""The commands beyond one Agent-R run: the comparison with baselines, and online RL."""

from typing import Any

import click

from agentr import api
from agentr.cli import summaries
from agentr.cli.options import MODEL_FLAGS, SPLICE_FLAGS, emit, flags, overrides


@click.command("compare")
@flags("iters", "arms", "seeds", "env", "tasks", *MODEL_FLAGS, *SPLICE_FLAGS, "ray", "out")
def compare(as_json: bool, **given: Any) -> None:
    """Run the method beside its baselines, from one actor and on one budget.

    With no --config, --env or --model, this uses the quickstart's settings. The same command resumes.
    """
    result = api.compare(given["config"], **overrides(given))
    emit(result, as_json, summaries.comparison(result))


@click.command("rl")
@flags("algorithm", "steps", "env", "tasks", *MODEL_FLAGS, "out")
def rl(as_json: bool, **given: Any) -> None:
    """Train online by multi-turn reinforcement learning, from the model or from --adapter.

    The same command resumes, and with more --steps it trains on.
    """
    result = api.rl(given["config"], **overrides(given))
    emit(result, as_json, summaries.rl(result))


COMMANDS = (compare, rl)
