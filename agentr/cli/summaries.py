"""Results as text for a person."""

from collections.abc import Mapping, Sequence
from typing import Any

Result = Mapping[str, Any]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)) for line in lines)


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items()) or "none"


def _measures(result: Result) -> list[str]:
    pairs = ((result["score"], result["interval"]), (result["recovery"], result["recovery_interval"]))
    return ["-" if mean is None else f"{mean:.2f} ({span[0]:.2f}-{span[1]:.2f})" for mean, span in pairs]


def evaluation(result: Result) -> str:
    parts = {**result["envs"], "all": result} if len(result["envs"]) > 1 else result["envs"]
    rows = [[name, part["tasks"], *_measures(part)] for name, part in parts.items()]
    return table(["environment", "tasks", "score (95%)", "recovery (95%)"], rows)


def self_train(result: Result) -> str:
    rows = [
        [
            row["iteration"],
            *_measures(row),
            f"{row['solved_tasks']}/{row['trees']}" if "trees" in row else "-",
            *(row.get(kind, "-") for kind in ("revision", "good", "verdict")),
            f"{row['loss']:.3f}" if "loss" in row else "-",
        ]
        for row in result["iterations"]
    ]
    header = ["iteration", "score (95%)", "recovery (95%)", "trees solved", "revisions", "good", "verdicts", "loss"]
    parts = [table(header, rows)]
    if len(result["iterations"][-1]["envs"]) > 1:
        parts.append(evaluation(result["iterations"][-1]))
    return "\n\n".join([*parts, f"Adapter: {result['adapter'] or 'none yet'}"])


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
    if result["verdicts"]:
        lines.append(f"Verdicts: {counted(result['verdicts'])} ({result['judge_calls']:,} new judge calls).")
    for env, counts in result["replay"].items():
        if tried := sum(counts.values()):
            lines.append(f"Replay in {env}: {counted(counts)} ({counts['possible'] / tried:.0%} passed as spliced).")
    return "\n".join([*lines, f"Samples: {result['samples']}"])


def train(result: Result) -> str:
    sources = result["sources"]
    return (
        f"{result['rows']:,} rows ({sources['agent']:,} agent, {sources['general']:,} general), "
        f"{result['trained_tokens']:,} trained tokens, {result['steps']:,} steps, loss {result['loss']:.3f}.\n"
        f"Dropped or cut: {counted(result['dropped'])}.\nAdapter: {result['adapter']}"
    )
