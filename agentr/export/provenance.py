"""How a run was made, as far as it may be published. Settings are chosen by name, so no path, URL or key is."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import orjson

from agentr.config import Splice
from agentr.export import markdown
from agentr.export.selection import Source
from agentr.store.origin import origin_of
from agentr.store.record import public_settings
from agentr.store.run import Iteration
from agentr.store.samples import read_splice_report

PAPER = "[Agent-R](https://arxiv.org/abs/2501.11425) (Yuan et al., 2025)"
_ORIGINS = {
    "search": "trees searched",
    "trees": "trees imported from another tool",
    "logs": "logged episodes imported",
    "file": "rows read from a file or a dataset",
    "rl": "online reinforcement learning",
    "warm_start": "demonstrations",
}
_SECTIONS_USED = {
    "search": ("sampling", "search", "warm_start"),
    "rl": ("sampling", "rl", "warm_start"),
    "warm_start": ("warm_start",),
}


def hub_id(name: str | None) -> str | None:
    """Return the name if it can be a Hub repository's and is no folder here."""
    if name and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).exists():
        return name
    return None


def public_name(name: str | None) -> str:
    """Shorten a path to its last part. A Hub id stays as it is."""
    if not name or "://" in name:
        return "unknown"
    return hub_id(name) or re.split(r"[/\\]", name.rstrip("/\\"))[-1]


def how_made(sources: Sequence[Source], *, training: bool = False) -> list[str]:
    blocks = ["## How it was made"]
    for number, source in enumerate(sources, 1):
        record = source.record
        origin = _ORIGINS[_origin(source)]
        model = markdown.text(public_name(record.settings.model))
        if record.searched_by:
            origin += f" by {markdown.text(public_name(record.searched_by))}"
        versions = markdown.text(", ".join(f"{package} {version}" for package, version in record.versions.items()))
        blocks.append(f"Run {number}, started on {record.today}: {origin}; model {model}; {versions}.")
        lines = [f"{name} = {orjson.dumps(value).decode()}" for name, value in _settings(source, training).items()]
        blocks.append(markdown.code("\n".join(lines), "text"))
    return blocks


def _settings(source: Source, training: bool) -> dict[str, Any]:
    settings = public_settings(source.record.settings)
    shown = {"seed": settings["seed"], "starting adapter": bool(settings["adapter"])}
    shown |= {name: _numbers(settings[name], "algorithm") for name in _SECTIONS_USED.get(_origin(source), ())}
    options = {name: _numbers(values, "level") for name, values in settings["envs"].items()}
    shown |= {f"envs.{public_name(name)}": kept for name, kept in options.items() if kept}
    for iteration in source.iterations:
        spliced = read_splice_report(iteration).get("settings")
        if spliced:
            kept = {name: value for name, value in spliced.items() if name in Splice.model_fields}
            if kept.get("judge_model"):  # it may be a local folder
                kept["judge_model"] = public_name(kept["judge_model"])
            shown[f"splice, iteration {iteration.number}"] = kept
    if training:
        general = settings["train"]["general_data"]
        shown["train"] = _numbers(settings["train"], "objective", "epochs")
        shown["general data"] = general and public_name(general)
    return shown


def _origin(source: Source) -> str:
    if [iteration.number for iteration in source.iterations] == [0]:
        return "warm_start"
    return origin_of(source.run, source.record)


def _numbers(section: dict[str, Any], *others: str) -> dict[str, Any]:
    return {name: value for name, value in section.items() if isinstance(value, int | float) or name in others}


def replay_results(sources: Sequence[Source], envs: Iterable[str]) -> list[str]:
    iterations = {iteration.folder.resolve(): iteration for source in sources for iteration in source.iterations}
    counts = [_replay_counts(iteration) for iteration in iterations.values()]
    rows = []
    for env in sorted(envs):
        passed, repaired, dropped = (sum(found.get(env, (0, 0, 0))[column] for found in counts) for column in range(3))
        total = passed + repaired + dropped
        if total:
            rows.append((public_name(env), total, f"{passed} ({passed / total:.1%})", repaired, dropped))
    caution = "A revision whose `replay` is `off` is spliced text, and may describe an episode that cannot happen."
    if not rows:
        return ["## Replay", f"No revision was replayed. {caution}"]
    return [
        "## Replay",
        "A revision passes if, run again in its environment, it still reaches the good path's outcome. "
        f"These counts are from splicing, before any filter of this export. {caution}",
        markdown.table(("Environment", "Replayed", "Passed", "Repaired", "Dropped"), rows),
    ]


def _replay_counts(iteration: Iteration) -> dict[str, tuple[int, ...]]:
    return {
        env: tuple(counts.get(name, 0) for name in ("possible", "repaired", "dropped"))
        for env, counts in read_splice_report(iteration).get("replay", {}).items()
    }


def terms(sources: Sequence[Source], envs: Iterable[str]) -> list[str]:
    lines = []
    for env in sorted(envs):
        credits = dict.fromkeys(filter(None, (source.record.credits.get(env) for source in sources)))
        credit = " ".join(credits) or "The environment states no origin or terms."
        lines.append(f"- {markdown.text(public_name(env))}: {markdown.text(credit)}")
    return [
        "## Credit and terms",
        f"The method is {PAPER}. Tasks and observations carry their environment's terms, and replies the model's.",
        "\n".join(lines),
    ]
