"""agentr import."""

import shlex

import click

from agentr.cli.options import emit, json_option


@click.command("import")
@click.argument("path")
@click.option("--out", required=True, metavar="RUN", help="The run folder to make.")
@click.option("--env", metavar="NAME", help="A label for the trees' environment, such as textcraft. None is started.")
@json_option
def import_command(path: str, out: str, env: str | None, as_json: bool) -> None:
    """Make a run from the Agent-R authors' tree files.

    PATH is one search_results_N.json, or a folder of them.
    """
    from agentr.commands.import_trees import import_trees

    result = import_trees(path, out, env)
    lines = [
        f"Imported into {out}. Trees: {result['trees']:,} ({result['solved_tasks']:,} solved). "
        f"Nodes: {result['nodes']:,}. Scores were read as 0 to {result['full_score']}.",
        f"Leaves: {result['finished_leaves']:,} finished, and {result['unfinished_leaves']:,} unfinished, "
        "which are never paired.",
        *(f"{reason}: {count:,}" for reason, count in result["counts"].items()),
        f"Next: agentr splice {shlex.quote(out)} --judge value",
    ]
    emit(result, as_json, "\n".join(lines))
