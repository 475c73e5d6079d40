"""`agentr check`."""

import asyncio
from typing import Any

import click

from agentr.cli.options import MODEL_FLAGS, emit, flags, overrides
from agentr.wording import amount


@click.command("check")
@flags("env", "tasks", "iters", *MODEL_FLAGS)
@click.option("--no-train", is_flag=True, help="Leave out the training steps, for a model that only searches.")
def check_command(as_json: bool, no_train: bool, **given: Any) -> None:
    """Try an environment and a model before a long run.

    With --model, it grows a few small trees, takes two training steps and samples through their adapter. Without,
    only the environment is checked. The exit status is 1 if there is a problem.
    """
    from agentr.commands.check.command import check
    from agentr.config import load_settings

    result = asyncio.run(check(load_settings(given["config"], overrides(given)), trains=not no_train))
    lines = [f"ok       {line}" for line in result["passed"]] + [f"note     {line}" for line in result["notes"]]
    for found in result["problems"]:
        lines += [f"PROBLEM  {found['check']}: {found['problem']}", f"         Remedy: {found['remedy']}"]
    cost = result["forecast"]
    if cost:
        lines.append(
            f"Forecast for the search of {amount(cost['trees'], 'tree')} in {amount(cost['iterations'], 'iteration')}: "
            f"{cost['model_calls']:,} model calls, {cost['prompt_tokens']:,} prompt tokens (mostly cached), "
            f"{cost['completion_tokens']:,} generated tokens and {cost['samples']:,} samples; "
            f"{cost['seconds'] / 60:,.0f} minutes at the pilot's pace, which fuller batches beat. "
            f"With its replays, it starts {cost['env_resets']:,} episodes and takes {cost['env_steps']:,} steps"
            + (f", which run tools {cost['tool_runs']:,} times." if cost["tool_runs"] else ".")
        )
    emit(result, as_json, "\n".join(lines))
    if not result["ok"]:
        click.get_current_context().exit(1)
