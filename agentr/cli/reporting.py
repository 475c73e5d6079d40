"""`agentr report`, `agentr show` and `agentr audit`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from agentr.cli.options import emit, flags, harmless, json_option, overrides
from agentr.cli.summaries import table
from agentr.errors import UsageError

_run = click.argument("run", type=click.Path(path_type=Path))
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
    """Write one HTML file, which works offline, about a run or a comparison."""
    from agentr.commands.report import write_report

    result = write_report(run, to, max_megabytes)
    emit(result, as_json, f"Report: {result['path']} ({result['bytes'] / 1e6:.1f} MB, {result['trees']:,} trees)")


@click.command("show")
@click.argument("source", metavar="RUN|FILE")
@click.option("--id", metavar="ID", help="A row's id, or its start.")
@click.option("--task", metavar="T", help="Show this task's first revision or, with --failures, its episodes.")
@click.option("--failures", is_flag=True, help="Show the episodes that an evaluation's actor failed.")
@click.option("--limit", metavar="N", type=click.IntRange(1), default=5, show_default=True, help="How many failures.")
@click.option("--iteration", metavar="N", type=click.IntRange(0), help="Default: the newest that has a match.")
@flags("model")
def show_command(
    source: str,
    id: str | None,
    task: str | None,
    failures: bool,
    limit: int,
    iteration: int | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Print a run's revision or, with --model, a file's rows as they would be trained. What carries loss is marked.

    With --failures, or for a folder of agentr eval --out, print the episodes that the actor failed.
    """
    from agentr.report.episodes import is_evaluation

    if failures and (id is not None or any(given.values())):
        raise UsageError("--failures reads stored transcripts. It goes only with --task, --iteration and --limit.")
    if failures or (os.path.isdir(source) and is_evaluation(Path(source))):  # noqa: PTH112  (never raises)
        _show_failures(Path(source).expanduser(), task, iteration, limit, as_json)
        return
    if not (any(given.values()) or os.path.isfile(source)):  # noqa: PTH113  (never raises)
        _show_revision(Path(source), id, task, iteration, as_json)
        return
    if (id, task, iteration) != (None, None, None):
        raise UsageError("--id, --task and --iteration choose a revision of a run. They do not go with a file's rows.")
    from agentr.commands.show import lines_of, show

    shown = show(source, given["config"], overrides(given))
    emit(shown.as_json(), as_json, "" if as_json else "\n".join(_styled(lines_of(shown))), styled=True)


def _styled(lines: Iterable[tuple[str, str]]) -> list[str]:
    if os.environ.get("NO_COLOR"):
        return [harmless(text) for _, text in lines]
    return [click.style(harmless(text), **_STYLES[style]) for style, text in lines]


def _show_failures(folder: Path, task: str | None, iteration: int | None, limit: int, as_json: bool) -> None:
    from agentr.report.episodes import failure_lines, failures_in, find_transcripts
    from agentr.store.transcripts import as_row

    path = find_transcripts(folder, iteration)
    found = failures_in(path, task, limit)
    result = {"path": str(path), "episodes": found.episodes, "failed": found.total}
    result["transcripts"] = [as_row(each) for each in found.shown]
    emit(result, as_json, "\n".join(_styled(failure_lines(found))), styled=True)


def _show_revision(run: Path, id: str | None, task: str | None, iteration: int | None, as_json: bool) -> None:
    from agentr.report.transcript import find_row, sample_lines

    row, matches = find_row(run, id, task, iteration)
    lines = _styled(sample_lines(row))
    if matches > 1:
        kind = "revisions" if row.kind == "revision" else "good rows"
        lines.append(f"\nThe first of {matches:,} {kind}. Choose another with --task or --id.")
    emit(row.as_row() | {"matches": matches}, as_json, "\n".join(lines), styled=True)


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
