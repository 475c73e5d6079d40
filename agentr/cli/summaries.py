"""Results as text for a person."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Result = Mapping[str, Any]
_TASKS_NAMED = 5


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
    if searched := result.get("search"):
        found = _estimate(searched["score"], searched["interval"])
        lines.append(f"With search at test time: {found}, in {searched['model_calls']:,} more model calls")
    return [f"{line}." for line in lines if line]


def evaluation(result: Result) -> str:
    parts = {**result["envs"], "all": result} if len(result["envs"]) > 1 else result["envs"]
    rows = [[name, part["tasks"], *_measures(part)] for name, part in parts.items()]
    lines = [table(["environment", "tasks", *_MEASURES], rows), *_behaviour(result)]
    if "against" in result:
        lines += _against(result)
    if result.get("transcripts"):
        lines.append(f"To read the failures: agentr show {Path(result['transcripts']).parent} --failures")
    elif "transcripts" in result:
        lines.append("To keep the transcripts and read the failures, add --out DIR.")
    return "\n".join(lines)


def _against(result: Result) -> list[str]:
    other = result["against"]
    lines = ["", f"Against {other['name']}, on {result['paired_tasks']:,} tasks:"]
    for name, key in (("score", "difference"), ("recovery", "recovery_difference")):
        if result[key] is not None:
            low, high = result[f"{key}_interval"]
            verdict = "better" if low > 0 else "worse" if high < 0 else "within the noise"
            lines.append(
                f"{name.capitalize()} {result[key]:+.2f} (95%: {low:+.2f} to {high:+.2f}), which is {verdict}. "
                f"The other has {other[name]:.2f}."
            )
    for key in ("won", "lost"):
        tasks = [each["task"] for each in result[key]]
        more = f" and {len(tasks) - _TASKS_NAMED:,} more" if len(tasks) > _TASKS_NAMED else ""
        lines.append(f"{key.capitalize()} {len(tasks):,}{': ' * bool(tasks)}{', '.join(tasks[:_TASKS_NAMED])}{more}.")
    return lines


def comparison(result: Result) -> str:
    rows = [
        [name, f"{arm['rows']:.0f}", f"{arm['steps']:.0f}", *_measures(arm)] for name, arm in result["arms"].items()
    ]
    shown = table(["arm", "distinct rows", "steps", *_MEASURES], rows)
    return "\n".join([shown, "", *result["summary"], f"Next: agentr report {result['run']}"])


def rl(result: Result) -> str:
    rows = [[name, *_measures(result[name])] for name in ("before", "after")]
    lines = [table([f"{result['algorithm']}, {result['steps']} steps", *_MEASURES], rows), *_behaviour(result["after"])]
    lines.append(f"Rollouts left out: {counted(result['dropped'])}.")
    if result["starts"].keys() - {"plain"}:
        lines.append(f"Groups by their start: {counted(result['starts'])}.")
    if result["stopped"]:
        lines.append(f"Stopped early. {result['stopped']}")
    if best := result["best"]:
        recovery = "" if best["recovery"] is None else f", recovery {best['recovery']:.2f}"
        lines.append(
            f"Best on validation: step {best['step']}, score {best['score']:.2f}{recovery}, in {best['adapter']}"
        )
    return "\n".join([*lines, f"Adapter: {result['adapter']}"])


def _validation(row: Result) -> str:
    figures = row["validation"] or {}
    shown = " / ".join(f"{figures[key]:.2f}" for key in ("score", "recovery") if figures.get(key) is not None)
    return shown or "-"


def _choice(result: Result) -> list[str]:
    """Which adapter to use, and why."""
    newest, best = result["adapter"], result["best_adapter"]
    if result["best"] is None:
        return ["No iteration was validated, so this is the newest adapter, and maybe not the best."] * bool(newest) + [
            f"Adapter: {newest or 'none yet'}"
        ]
    lines = [row["harm"] for row in result["iterations"] if row["harm"]]
    if newest and not best:
        return [*lines, "No iteration did as well as the model that the run started from. Keep using that."]
    return [*lines, f"Best on validation tasks: iteration {result['best']}.", f"Adapter: {best or 'none yet'}"]


def self_train(result: Result) -> str:
    validated = result["best"] is not None
    rows = [
        [
            row["iteration"],
            *_measures(row),
            *([_validation(row)] if validated else []),
            f"{row['solved_tasks']}/{row['trees']}" if "trees" in row else "-",
            *(row.get(kind, "-") for kind in ("revision", "good", "verdict", "earlier_rows")),
            f"{row['loss']:.3f}" if row.get("loss") is not None else "-",
        ]
        for row in result["iterations"]
    ]
    header = ["iteration", *_MEASURES, *["validation"] * validated]
    header += ["trees solved", "revisions", "good", "verdicts", "earlier", "loss"]
    parts = [table(header, rows)]
    if len(result["iterations"][-1]["envs"]) > 1:
        parts.append(evaluation(result["iterations"][-1]))
    return "\n\n".join([*parts, "\n".join(_choice(result))])


def build_trees(result: Result) -> str:
    replies = {key.replace("_", " "): count for key, count in result.items() if key.startswith("replies_")}
    return (
        f"{result['trees']:,} trees with {result['nodes']:,} nodes; {result['solved_tasks']:,} tasks solved.\n"
        f"{result['model_calls']:,} model calls, {result['env_steps']:,} environment steps. "
        f"Flawed replies: {counted(replies)}.\nNext: agentr splice {result['run']}"
    )


def splice(result: Result) -> str:
    lines = [
        f"{result['revision']:,} revisions ({result['cuts_found']:,} with a found cut) from {result['pairs']:,} pairs; "
        f"{result['good']:,} good rows, {result['verdict']:,} verdict rows, {result['preference']:,} preference pairs.",
        f"Dropped: {counted(result['dropped'])}. Unfinished paths, never paired: {result['unfinished_paths']:,}.",
    ]
    if result["guided_revision"] or result["guided_good"]:
        revisions, good = result["guided_revision"], result["guided_good"]
        lines.append(f"A guide played {revisions:,} of those revisions and {good:,} of the good rows.")
    if length := result.get("revision_length"):
        lines.append(f"Cuts fall {length['from_start']:.1f} steps in, {length['from_fork']:.1f} after the fork.")
    if result["verdicts"]:
        lines.append(f"Verdicts: {counted(result['verdicts'])} ({result['judge_calls']:,} new judge calls).")
    for env, counts in result["replay"].items():
        if tried := sum(counts.values()):
            lines.append(f"Replay in {env}: {counted(counts)} ({counts['possible'] / tried:.0%} passed as spliced).")
    return "\n".join([*lines, f"Samples: {result['samples']}"])


def train(result: Result) -> str:
    sources = result["sources"]
    earlier = f", of which {result['earlier_rows']:,} are earlier good rows" if result["earlier_rows"] else ""
    return (
        f"{result['rows']:,} rows ({sources['agent']:,} agent{earlier}; {sources['general']:,} general), "
        f"{result['trained_tokens']:,} trained tokens, {result['steps']:,} steps, loss {result['loss']:.3f}.\n"
        f"Dropped or cut: {counted(result['dropped'])}.\nAdapter: {result['adapter']}"
    )
