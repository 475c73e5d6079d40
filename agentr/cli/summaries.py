"""Results as text for a person."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agentr.wording import amount

Result = Mapping[str, Any]
_TASKS_NAMED = 5
_VALUES_SHOWN = 20
_ROW_COUNTS = {
    "revisions": "revision",
    "corrections": "correction",
    "good": "good",
    "verdicts": "verdict",
    "earlier": "earlier_rows",
}


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)) for line in lines)


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items()) or "none"


_MEASURES = ["score (95%)", "recovery (95%)", "from failure (95%)"]


def _estimate(mean: float | None, span: Sequence[float] | None) -> str:
    return "-" if mean is None or span is None else f"{mean:.2f} ({span[0]:.2f}-{span[1]:.2f})"


def _measures(result: Result) -> list[str]:
    later = [_estimate(result.get(k), result.get(f"{k}_interval")) for k in ("recovery", "revision_from_failure")]
    return [_estimate(result["score"], result["interval"]), *later]


def _behaviour(result: Result) -> list[str]:
    shares = {
        "invalid actions": result.get("invalid_share"),
        "reflects after a wrong step": result.get("reflects_after_wrong"),
        "reflects after a right step": result.get("reflects_after_right"),
    }
    lines = ["; ".join(f"{name} {share:.0%}" for name, share in shares.items() if share is not None).capitalize()]
    if result.get("tokens_per_solved"):
        lines.append(f"Generated tokens for each solved task: {result['tokens_per_solved']:,.0f}")
    if result.get("loops"):
        lines.append(f"Longest loop of 1 to 5 actions, in failures: {', '.join(f'{n:.1f}' for n in result['loops'])}")
    lines.append(", ".join(f"{name} {mean:.3f}" for name, mean in result.get("measures", {}).items()))
    searched = result.get("search")
    if searched:
        found = _estimate(searched["score"], searched["interval"])
        lines.append(f"With search at test time: {found}, in {searched['model_calls']:,} more model calls")
    return [f"{line}." for line in lines if line]


def evaluation(result: Result) -> str:
    parts = dict(result["envs"])
    if len(parts) > 1:
        parts["all"] = result
    rows = [[name, part["tasks"], *_measures(part)] for name, part in parts.items()]
    lines = [table(["environment", "tasks", *_MEASURES], rows), *_behaviour(result)]
    if "by" in result:
        lines += ["", breakdown(result["by"])]
    if "against" in result:
        lines += _against(result)
    if result.get("transcripts"):
        folder = Path(result["transcripts"]).parent
        lines += [
            f"To read the failures: agentr show {folder} --failures",
            f"To find their causes: agentr diagnose {folder}",
        ]
    elif "transcripts" in result:
        lines.append("To keep the transcripts and read the failures, add --out DIR.")
    return "\n".join(lines)


def breakdown(by: Result) -> str:
    """Tabulate `--by`, the lowest scores first."""
    scores = by["scores"]
    rows = [
        [
            " ".join(each["value"].split())[:40],
            each["episodes"],
            each["failed"],
            _estimate(each["score"], each["interval"]),
        ]
        for each in scores[:_VALUES_SHOWN]
    ]
    text = table([by["field"], "episodes", "failed", _MEASURES[0]], rows)
    return text if len(rows) == len(scores) else f"{text}\n{len(scores) - len(rows):,} more values are in --json."


def _against(result: Result) -> list[str]:
    other = result["against"]
    lines = ["", f"Against {other['name']}, on {amount(result['paired_tasks'], 'task')}:"]
    for name, key in (("score", "difference"), ("recovery", "recovery_difference")):
        if result[key] is not None:
            low, high = result[f"{key}_interval"]
            verdict = _verdict(low, high)
            lines.append(
                f"{name.capitalize()} {result[key]:+.2f} (95%: {low:+.2f} to {high:+.2f}), which is {verdict}. "
                f"The other has {other[name]:.2f}."
            )
    for key in ("won", "lost"):
        lines.append(f"{key.capitalize()} {_some_of([each['task'] for each in result[key]])}.")
    return lines


def _verdict(low: float, high: float) -> str:
    if low <= 0 <= high:
        return "within the noise"
    return "better" if low > 0 else "worse"


def _some_of(tasks: list[str]) -> str:
    """Count the tasks, and name the first few."""
    text = f"{len(tasks):,}"
    if tasks:
        text += f": {', '.join(tasks[:_TASKS_NAMED])}"
    if len(tasks) > _TASKS_NAMED:
        text += f" and {len(tasks) - _TASKS_NAMED:,} more"
    return text


def comparison(result: Result) -> str:
    rows = [
        [name, f"{arm['rows']:.0f}", f"{arm['steps']:.0f}", *_measures(arm)] for name, arm in result["arms"].items()
    ]
    shown = table(["arm", "distinct rows", "steps", *_MEASURES], rows)
    return "\n".join([shown, "", *result["summary"], f"Next: agentr report {result['run']}"])


def rl(result: Result) -> str:
    rows = [[name, *_measures(result[name])] for name in ("before", "after")]
    lines = [
        table([f"{result['algorithm']}, {amount(result['steps'], 'step')}", *_MEASURES], rows),
        *_behaviour(result["after"]),
    ]
    lines.append(f"Rollouts left out: {counted(result['dropped'])}.")
    if result["starts"].keys() - {"plain"}:
        lines.append(f"Groups by their start: {counted(result['starts'])}.")
    if result["stopped"]:
        lines.append(f"Stopped early. {result['stopped']}")
    best = result["best"]
    if best:
        recovery = "" if best["recovery"] is None else f", recovery {best['recovery']:.2f}"
        lines.append(
            f"Best on validation: step {best['step']}, score {best['score']:.2f}{recovery}, in {best['adapter']}"
        )
    if not result["adapter"]:
        return "\n".join([*lines, "No step did as well as the model that the run started from. Keep using that."])
    return "\n".join([*lines, f"Adapter: {result['adapter']}"])


def _validation(row: Result) -> str:
    figures = row["validation"] or {}
    shown = " / ".join(f"{figures[key]:.2f}" for key in ("score", "recovery") if figures.get(key) is not None)
    return shown or "-"


def _choice(result: Result) -> list[str]:
    """Say which adapter to use, and why."""
    newest, best = result["last_adapter"], result["best_adapter"]
    if result["best"] is None:
        if not newest:
            return ["Adapter: none yet"]
        return [
            "No iteration was validated, so this is the newest adapter, and maybe not the best.",
            f"Adapter: {newest}",
        ]
    lines = [row["harm"] for row in result["iterations"] if row["harm"]]
    if newest and not best:
        return [*lines, "No iteration did as well as the model that the run started from. Keep using that."]
    scores = [row["validation"]["score"] for row in result["iterations"] if row["validation"]]
    if len(scores) > 1 and None not in scores and max(scores[1:]) <= scores[0] < 1:
        lines.append(f"No iteration raised the validation score. To see what fails: agentr diagnose {result['run']}")
    return [*lines, f"Best on validation tasks: iteration {result['best']}.", f"Adapter: {best or 'none yet'}"]


def _iteration_cells(row: Result) -> dict[str, object]:
    """Fill one line of the table, by column. Iteration 0 has no trees and no samples."""
    cells: dict[str, object] = {"iteration": row["iteration"], **dict(zip(_MEASURES, _measures(row), strict=True))}
    cells |= {"validation": _validation(row), "trees solved": "-"}
    cells |= {column: row.get(key, "-") for column, key in _ROW_COUNTS.items()}
    cells["loss"] = "-" if row.get("loss") is None else f"{row['loss']:.3f}"
    if "trees" in row:
        cells["trees solved"] = f"{row['solved_tasks']}/{row['trees']}"
    return cells


def self_train(result: Result) -> str:
    rows = list(map(_iteration_cells, result["iterations"]))
    header = [column for column in rows[0] if column != "validation" or result["best"] is not None]
    parts = [table(header, [[row[column] for column in header] for row in rows])]
    if len(result["iterations"][-1]["envs"]) > 1:
        parts.append(evaluation(result["iterations"][-1]))
    return "\n\n".join([*parts, "\n".join(_choice(result))])


def build_trees(result: Result) -> str:
    replies = {key.replace("_", " "): count for key, count in result.items() if key.startswith("replies_")}
    return (
        f"{amount(result['trees'], 'tree')} with {amount(result['nodes'], 'node')}; "
        f"{amount(result['solved_tasks'], 'task')} solved.\n"
        f"{result['model_calls']:,} model calls, {result['env_steps']:,} environment steps. "
        f"Flawed replies: {counted(replies)}.\nNext: agentr splice {result['run']}"
    )


def splice(result: Result) -> str:
    lines = [
        f"{amount(result['revision'], 'revision')} ({result['cuts_found']:,} with a found cut) and "
        f"{result['correction']:,} corrections from {result['pairs']:,} pairs; "
        f"{result['good']:,} good rows, {result['verdict']:,} verdict rows, {result['preference']:,} preference pairs.",
        f"Dropped: {counted(result['dropped'])}. Unfinished paths, never paired: {result['unfinished_paths']:,}.",
    ]
    if result["guided_revision"] or result["guided_good"]:
        revisions, good = result["guided_revision"], result["guided_good"]
        lines.append(f"A guide played {revisions:,} of those revisions and {good:,} of the good rows.")
    if result["hindsight"]:
        lines.append(f"{result['hindsight']:,} of the good rows are failures that solve another task, in hindsight.")
    if result["grafts"]:
        lines.append(
            f"{result['grafts']:,} of the good rows are grafts: searches that end as another task's success did."
        )
    length = result.get("revision_length")
    if length:
        lines.append(f"Cuts fall {length['from_start']:.1f} steps in, {length['from_fork']:.1f} after the fork.")
    if result["verdicts"]:
        lines.append(f"Verdicts: {counted(result['verdicts'])} ({result['judge_calls']:,} new judge calls).")
    for env, counts in result["replay"].items():
        tried = sum(counts.values())
        if tried:
            lines.append(f"Replay in {env}: {counted(counts)} ({counts['possible'] / tried:.0%} passed as spliced).")
    if result["correction"] and any(counts.get("dropped") for counts in result["replay"].values()):
        lines.append("Where no way back from an error replays, a correction trains the better reply alone.")
    return "\n".join([*lines, f"Samples: {result['samples']}"])


def train(result: Result) -> str:
    sources = result["sources"]
    earlier = f", of which {result['earlier_rows']:,} are earlier good rows" if result["earlier_rows"] else ""
    return (
        f"{amount(result['rows'], 'row')} ({sources['agent']:,} agent{earlier}; {sources['general']:,} general), "
        f"{result['trained_tokens']:,} trained tokens, {amount(result['steps'], 'step')}, loss {result['loss']:.3f}.\n"
        f"Dropped or cut: {counted(result['dropped'])}.\nAdapter: {result['adapter']}"
    )
