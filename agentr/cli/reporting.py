"""`agentr report`, `agentr show` and `agentr audit`."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from agentr.cli.options import emit, emit_streamed, flags, harmless, json_option, overrides
from agentr.cli.summaries import table
from agentr.errors import UsageError

_run = click.argument("run", type=click.Path(path_type=Path))
_EPISODES, _ROWS = 5, 20  # that are shown by default
_STYLES: dict[str, dict[str, Any]] = {"heading": {"bold": True}, "trained": {"fg": "green"}, "context": {}}


@click.command("report")
@_run
@click.option("--to", metavar="FILE", type=click.Path(path_type=Path), help="Default: RUN/report.html.")
@click.option(
    "--max-megabytes",
    type=click.IntRange(0, 400),
    default=40,
    show_default=True,
    help="The most room that trees may take in the file.",
)
@json_option
def report_command(run: Path, to: Path | None, max_megabytes: int, as_json: bool) -> None:
    """Write one HTML file, which works offline, about a run, a diagnosis, an evaluation or a comparison."""
    from agentr.commands.report import write_report

    result = write_report(run, to, max_megabytes)
    held = "".join(f", {result[name]:,} {name}" for name in ("episodes", "rows", "trees") if result[name])
    emit(result, as_json, f"Report: {result['path']} ({result['bytes'] / 1e6:.1f} MB{held})")


@click.command("show")
@click.argument("source", metavar="RUN|FILE")
@click.option("--id", metavar="ID", help="A row's id, or its start.")
@click.option("--task", metavar="T", help="Show this task's first revision or, with --failures, its episodes.")
@click.option("--failures", is_flag=True, help="Show the episodes that an evaluation's actor failed.")
@click.option("--limit", metavar="N", type=click.IntRange(1), help="How many episodes (5) or a file's rows (20).")
@click.option("--all", "every", is_flag=True, help="Show every episode or row, as --json does for a file's rows.")
@click.option("--iteration", metavar="N", type=click.IntRange(0), help="Default: the newest that has a match.")
@flags("model")
def show_command(
    source: str,
    id: str | None,
    task: str | None,
    failures: bool,
    limit: int | None,
    every: bool,
    iteration: int | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Print a run's revision or, with --model, a file's rows as they would be trained. What carries loss is marked.

    With --failures, or for a folder that has episodes and no rows, print the episodes that the actor failed.
    """
    folder = Path(os.path.expanduser(source))  # noqa: PTH111  (never raises)
    if failures and (id is not None or any(given.values())):
        raise UsageError("--failures reads stored transcripts. It goes only with --task, --iteration and --limit.")
    if any(given.values()) or os.path.isfile(source):  # noqa: PTH113  (never raises)
        if (id, task, iteration) != (None, None, None):
            raise UsageError(
                "--id, --task and --iteration choose a revision of a run. They do not go with a file's rows."
            )
        _show_rows(source, given, None if every else limit or (None if as_json else _ROWS), as_json)
    elif failures or (id is None and _has_only_episodes(folder)):
        _show_failures(folder, task, iteration, sys.maxsize if every else limit or _EPISODES, as_json)
    else:
        _show_revision(folder, id, task, iteration, as_json)


def _has_only_episodes(folder: Path) -> bool:
    from agentr.store.diagnosis import has_diagnosis
    from agentr.store.evaluations import EVALUATION

    if not os.path.isdir(folder) or any(folder.glob("iter-*/samples.jsonl")):  # noqa: PTH112  (never raises)
        return False
    return has_diagnosis(folder) or (folder / EVALUATION).exists() or any(folder.glob("iter-*/transcripts.jsonl"))


def _print(lines: Iterable[tuple[str, str]]) -> None:
    """Print lines as they come. Whatever is found later must not hold back the first."""
    coloured = not os.environ.get("NO_COLOR")
    for style, text in lines:
        emit({}, False, click.style(harmless(text), **_STYLES[style]) if coloured else harmless(text), styled=True)


def _show_rows(source: str, given: Mapping[str, Any], most: int | None, as_json: bool) -> None:
    from agentr.commands.show import lines_of, show

    shown = show(source, given["config"], overrides(given), most)
    if as_json:
        emit_streamed("rows", (row.as_json() for row in shown.rows), lambda: shown.reasons)
    else:
        _print(lines_of(shown))


def _show_failures(folder: Path, task: str | None, iteration: int | None, limit: int, as_json: bool) -> None:
    from agentr.report.episodes import Chosen

    chosen = Chosen(folder, iteration, task, limit)
    if as_json:
        emit(chosen.as_json(), True, "")
    else:
        _print(chosen.lines())


def _show_revision(run: Path, id: str | None, task: str | None, iteration: int | None, as_json: bool) -> None:
    from agentr.report.transcript import find_row, found_lines

    found = find_row(run, id, task, iteration)
    if as_json:
        emit(found.row.as_row() | {"matches": found.count_matches()}, True, "")
    else:
        _print(found_lines(found))


@click.command("audit")
@_run
@click.option("--iteration", metavar="N", type=click.IntRange(0), help="Default: every one that was spliced.")
@json_option
def audit_command(run: Path, iteration: int | None, as_json: bool) -> None:
    """Check the judge's verdicts and cuts against the trees' values and TextCraft's solver. Needs no model."""
    from agentr.stages.audit import audit_run

    result = audit_run(run, iteration)
    emit(result, as_json, "\n\n".join(map(_audit_text, result["iterations"])))


def _audit_text(stored: Mapping[str, Any]) -> str:
    from agentr.report.figures import Audited
    from agentr.report.findings import class_table, findings, references
    from agentr.report.printing import escaped

    audit = Audited.model_validate(stored)
    heading = escaped(f"Iteration {audit.iteration}, judge {audit.judge_model or audit.judge}")
    parts = ["\n".join([heading, *findings(audit)])]
    parts += (f"By {name}:\n{table(*class_table(reference))}" for name, reference in references(audit))
    return "\n\n".join([*parts, f"Audit: {stored['path']}"])


COMMANDS = (report_command, show_command, audit_command)
