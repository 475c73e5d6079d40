"""agentr import."""

import shlex
from typing import Any

import click

from agentr.cli.options import emit, flags, overrides
from agentr.errors import UsageError
from agentr.wording import amount


@click.command("import")
@click.argument("path")
@click.option("--out", required=True, metavar="RUN", help="The run folder to make.")
@click.option("--env", metavar="NAME", help="A label for the environment, such as textcraft. None is started.")
@click.option("--format", metavar="NAME", help="The logs' format, such as langfuse. By default it is recognised.")
@click.option(
    "--reward",
    metavar="X",
    help="A number for every episode, the name of a score or field, or a file that maps task ids to rewards.",
)
@click.option("--errors", metavar="REGEX", help="In logs, a result in which this is found also marks a failed call.")
@click.option(
    "--reward-range",
    type=(float, float),
    default=(0, 1),
    metavar="LOW HIGH",
    help="The scale of the logs' rewards. By default 0 1.",
)
@flags("alpha", "beta")
def import_command(
    path: str,
    out: str,
    env: str | None,
    format: str | None,
    reward: str | None,
    errors: str | None,
    reward_range: tuple[float, float],
    as_json: bool,
    **given: Any,
) -> None:
    """Make a run from logged episodes, or from the Agent-R authors' tree files.

    PATH is a file or a folder of logs: of SWE-agent, mini-swe-agent, OpenHands, tau-bench, tau2-bench, Harbor,
    Inspect, verifiers, Claude Code, Langfuse, LangSmith, OpenTelemetry, a gateway or agentr eval, or conversations in
    any form that train reads. Or it is one search_results_N.json, or a folder of them.
    """
    from agentr.commands.import_logs import import_logs
    from agentr.commands.import_trees import holds_trees, import_trees
    from agentr.commands.runs import portable
    from agentr.config import load_settings

    settings = portable(load_settings(given["config"], overrides(given)))
    if format or not holds_trees(path):
        result = import_logs(path, out, settings, env, errors, reward_range, reward, format)
        emit(result, as_json, _logs_text(result, out))
    elif errors or reward:
        flag = "--errors" if errors else "--reward"
        raise UsageError(f"{flag} is for logged episodes, and {path} holds trees. Leave it out.")
    else:
        result = import_trees(path, out, env, settings)
        emit(result, as_json, _trees_text(result, out))


def _logs_text(result: dict[str, Any], out: str) -> str:
    from agentr.importers.formats import OWN

    lines = [
        f"Imported {amount(result['episodes'], 'episode')} into {out}. Format: {result['format']}. "
        f"Tasks: {result['tasks']:,}.",
        f"Good rows: {result['good']:,}. Steps in them that failed, and get no loss: {result['masked_steps']:,}, "
        f"in {amount(result['masked_episodes'], 'episode')}.",
        f"Pairs of a success and a failure of one task: {result['pairs']:,}. Failures that part from a success at a "
        f"reply of the agent: {result['forks']:,}.",
        f"Revisions, not replayed: {result['revision']:,}. Preference pairs: {result['preference']:,}.",
        *(f"{count:>7,} dropped: {reason}" for reason, count in result["dropped"].items()),
        *(f"{count:>7,} {reason}" for reason, count in result["changed"].items()),
    ]
    if result["unrewarded"]:
        lines.append(
            f"Episodes with no reward, which give no rows: {result['unrewarded']:,}. To add one, import again with "
            "--reward 1 if all are successes, --reward NAME for a score or a field, or --reward FILE for a file of "
            "task ids and rewards."
        )
    if result["scores"]:
        lines.append(
            f"Their scores and fields: {', '.join(result['scores'])}. High must mean good in the one you name."
        )
    if result["format"] == OWN and result["good"]:
        lines.append("These are an evaluation's tasks. Once you train on them, evaluate on others.")
    if result["good"]:
        lines.append(f"Next: agentr train {shlex.quote(out)} --model MODEL")
    else:
        lines.append(f"Next: agentr diagnose {shlex.quote(out)}")
    return "\n".join(lines)


def _trees_text(result: dict[str, Any], out: str) -> str:
    lines = [
        f"Imported into {out}. Trees: {result['trees']:,} ({result['solved_tasks']:,} solved). "
        f"Nodes: {result['nodes']:,}. Scores were read as 0 to {result['full_score']}.",
        f"Leaves: {result['finished_leaves']:,} finished, and {result['unfinished_leaves']:,} unfinished, "
        "which are never paired.",
        *(f"{reason}: {count:,}" for reason, count in result["counts"].items()),
        f"Next: agentr splice {shlex.quote(out)} --judge value",
    ]
    return "\n".join(lines)
