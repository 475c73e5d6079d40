"""`agentr diagnose`, and its result as text."""

import shlex
import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from agentr.api import run_blocking
from agentr.cli.options import MODEL_FLAGS, NumberOrBest, emit, flags, overrides, say
from agentr.cli.summaries import Result, breakdown
from agentr.errors import BudgetSpent, UsageError
from agentr.wording import amount

_GROUPS_SHOWN = 8
_WIDTH = 110


@click.command("diagnose")
@click.argument("source", metavar="[FOLDER]", required=False)
@click.option("--iteration", type=NumberOrBest(), help="Which adapter of a run. Default: the best.")
@click.option("--split", metavar="S", help="test, validation or train. Training can start from a diagnosis of train.")
@click.option("--by", metavar="FIELD", help="Also score each value of this field of the tasks.")
@click.option("--against", metavar="DIR", help="Count each group in this earlier diagnosis too.")
@click.option("--yes", "-y", is_flag=True, help="Start without asking.")
@flags("env", "tasks", *MODEL_FLAGS, "out")
def diagnose_command(
    source: str | None,
    iteration: int | str | None,
    by: str | None,
    against: str | None,
    yes: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Find the step that lost each failed episode, and group the findings.

    Give the options of eval, or a folder that eval, build-trees, self-train or import wrote. Failures are replayed with
    sampling, so tools really run again. Nothing is trained. The same command resumes.
    """
    from agentr.commands.diagnose import run_diagnose
    from agentr.commands.diagnosed import Question

    changed = overrides(given, tasks="eval.tasks", split="eval.split")
    question = Question(source, given["config"], changed, iteration, against, by)
    try:
        result = run_blocking(run_diagnose(question, lambda: None if yes else _ask()))
    except BudgetSpent as stopped:
        if stopped.result and not as_json:
            say("\n".join(_findings(stopped.result)))
        raise
    emit(result, as_json, "\n".join([*_findings(result), "", *_next_steps(result)]))


def _ask() -> None:
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # the event loop's would leave us waiting
    try:
        click.confirm("Start?", default=True, abort=True, err=True)
    except click.Abort:
        raise UsageError("Nothing was played. To start without this question, add --yes.") from None
    finally:
        signal.signal(signal.SIGINT, handler)


def _findings(result: Result) -> Iterator[str]:
    yield _headline(result)
    groups = result["groups"]
    examples: dict[int, Result] = {}
    for finding, details in zip(result["findings"], result["details"], strict=True):
        examples.setdefault(finding["group"], finding | details)
    for index, group in enumerate(groups[:_GROUPS_SHOWN]):
        yield from ("", f"{index + 1}. {_one_line(group['name'])}", f"   {_size(group, result)}")
        yield from (f"   {_one_line(line)}" for line in _example(examples[index]))
    if rest := groups[_GROUPS_SHOWN:]:
        yield f"\n{len(rest):,} smaller groups hold {sum(group['episodes'] for group in rest):,} more episodes."
    if result["by"]:
        yield from ("", breakdown(result["by"]))
    if result["against"]:
        yield from _against(result["against"])


def _headline(result: Result) -> str:
    failed, episodes = result["failed"], result["episodes"]
    if result["score"] is None and not result["replayed"]:
        return f"The logs hold no reward. {failed:,} of {episodes:,} episodes have an error that was never mended."
    if not failed:
        return f"None of the {episodes:,} episodes failed."
    text = f"{failed:,} of {amount(episodes, 'episode')} failed."
    if not result["replayed"]:
        return f"{text} They cannot be replayed, so every finding is unconfirmed."
    confirmed = sum(finding["confirmed"] for finding in result["findings"])
    return f"{text} Replay confirmed the step to blame in {confirmed:,} of them, with {result['requests']:,} requests."


def _size(group: Result, result: Result) -> str:
    count = group["episodes"]
    parts = [amount(count, "episode")]
    if result["score"] is not None:
        parts.append(f"{group['reward_lost'] / result['episodes']:.2f} of the score")
    if group["cause"] != "step":
        parts.append("no step is to blame")
    elif result["replayed"] and group["confirmed"] < count:
        parts.append(f"{count - group['confirmed']:,} unconfirmed")
    return ", ".join(parts)


def _example(finding: Result) -> Iterator[str]:
    if finding["step"] is None:
        yield f"Task {finding['task']}: {finding['detail']}"
    elif finding["before"] is None:
        yield f"Task {finding['task']}, step {finding['step']}: {finding['detail']}"
    else:
        fall = f"the chance of success falls from {finding['before']:.0%} to {finding['after']:.0%}"
        yield f"Task {finding['task']}, step {finding['step']}: {fall}."
    for heading, key in (("Wrote: ", "wrote"), ("Better:", "instead"), ("Reason:", "reason")):
        if finding[key]:
            yield f"{heading} {finding[key]}"


def _one_line(text: str) -> str:
    flat = " ".join(text.splitlines())
    return flat if len(flat) <= _WIDTH else f"{flat[: _WIDTH - 3]}..."


def _against(other: Result) -> Iterator[str]:
    basis = f"on the {amount(other['tasks'], 'task')} that both played" if other["tasks"] else "which shares no task"
    yield from ("", f"Against {other['name']}, {basis}:", "then   now")
    for group in other["groups"]:
        trend = "" if group["trend"] == "same" else group["trend"]
        yield f"{group['then']:>4}  {group['now']:>4}  {trend:<6}  {_one_line(group['name'])}"


def _next_steps(result: Result) -> Iterator[str]:
    folder = shlex.quote(result["run"])
    if not result["failed"]:
        yield "To find failures, diagnose more tasks, or harder ones."
        return
    yield f"To read every finding: agentr report {folder}"
    if not result["replayed"]:
        yield "To confirm them by replay: agentr diagnose --env agent, with your agent's program and tasks."
    elif result["trees"]:
        yield f"To train on these replays: agentr splice {folder} && agentr train {folder}"
    elif result["split"] != "train":
        yield "To train on such mistakes, diagnose training tasks first: add --split train, and another --out."
    if result["replayed"]:
        yield f"To see what a change has mended: diagnose again, with --against {folder}"
