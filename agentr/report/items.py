"""Episodes, rows and faults, as the page lists and opens them."""

from collections.abc import Mapping
from typing import Any

from agentr.chat.messages import Conversation
from agentr.diagnosis.kinds import error_kind, has_failed
from agentr.report.catalog import Item
from agentr.report.dialogue import (
    Speech,
    clipped,
    episode_speeches,
    label,
    pair_speeches,
    sample_speeches,
    step_speeches,
)
from agentr.report.episodes import Diagnosed
from agentr.report.facts import ENDINGS, Fate, episode_facts, row_sentences
from agentr.revise.samples import Preference, Sample
from agentr.store.diagnosis import Group
from agentr.store.logs import ErrorLine
from agentr.store.transcripts import STARTS
from agentr.trajectory import Trajectory

Facets = Mapping[str, str | None]
_KINDS = {"good": "good row", "verdict": "verdict row"}


def episode_item(id: str, episode: Trajectory, facets: Facets, blamed: int | None = None) -> Item:
    result = "failed" if episode.failed else "solved"
    errors = list(filter(has_failed, episode.turns[episode.given :])) if episode.failed else []
    own = {
        "result": "no reward" if episode.outcome is None else result,
        "start": None if episode.seed is None else STARTS[episode.start],
        "ending": ENDINGS.get(episode.ending or ""),
        "error": error_kind(errors[0]) if errors else None,
        "env": episode.task.env,
    }
    said = episode_speeches(episode, blamed)
    if episode.reason:
        said.append(Speech("reason", episode.reason, role="reason", part="why it got this reward"))
    if episode.fields:
        fields = "\n".join(f"{name}: {value}" for name, value in episode.fields.items())
        said.append(Speech("fields", fields, role="reason", part="what the log says about it"))
    facts = [*episode_facts(episode), f"steps: {len(episode.turns):,}"]
    body = {"facts": facts, "speeches": said}
    return Item(id, "episode", episode.task.id, _preview(episode, blamed), {**facets, **own}, body)


def _preview(episode: Trajectory, blamed: int | None) -> str:
    """Quote the step that says most: the blamed one, or else a failure's first refused one, or else the last."""
    refused = (step for step, turn in enumerate(episode.turns, 1) if not turn.valid and step > episode.given)
    step = blamed or (next(refused, None) if episode.failed else None)
    if step is None and episode.seed is None and episode.opening.messages:  # a log ends on a farewell
        return episode.opening.messages[-1].content
    step = min(step or len(episode.turns), len(episode.turns))
    return f"step {step} of {len(episode.turns)}: {label(episode.turns[step - 1])}" if step else "no step was taken"


def group_name(number: int, group: Group) -> str:
    """Name a group as its filter does. The rank tells apart two whose names begin alike."""
    return f"{number + 1}. {clipped(group.name, 150)}"


def better_id(place: int) -> str:
    return f"better-{place + 1}"


def finding_item(id: str, number: int, diagnosed: Diagnosed, facets: Facets) -> Item:
    """Return a failed episode with what was found in it. After a crash there is only the finding."""
    finding = diagnosed.diagnosis.findings[number]
    facets = {**facets, "group": group_name(finding.group, diagnosed.diagnosis.groups[finding.group])}
    failed: list[Speech] = []
    steps = 0
    if finding.episode is None:
        own = {"result": "crashed", "env": finding.env}
        item = Item(id, "episode", finding.task, finding.detail, facets | own, {"speeches": []})
    else:
        episode = diagnosed.episodes[finding.episode]
        item, steps = episode_item(id, episode, facets, finding.step), len(episode.turns)
        failed = step_speeches(episode, finding.step)
    item.rank = number
    item.finding = {
        "detail": Speech("", finding.detail),
        "reason": Speech("", finding.reason),
        "confirmed": finding.confirmed,
        "step": finding.step,
        "steps": steps,
        "before": finding.before,
        "after": finding.after,
        "chances": finding.chances,
        "failed": failed,
        "better": diagnosed.better_reply(finding),
        "betterId": None if finding.better_episode is None else better_id(finding.better_episode),
    }
    return item


def row_item(id: str, row: Sample | Preference, fate: Fate, facets: Facets, opening: Conversation | None) -> Item:
    """`opening` is that of the row's tree, if it has one."""
    body: dict[str, Any] = {"sentences": row_sentences(row), "trained": fate is Fate.TRAINED}
    if isinstance(row, Preference):
        kind, author = "preference pair", None
        body["speeches"], rejected, chosen = pair_speeches(row)
        body["pair"], telling = [rejected, chosen], chosen
    else:
        kind = "warm start" if row.iteration == 0 else _KINDS.get(row.kind, row.kind)
        author = row.guide and f"the {row.guide}"
        body["speeches"] = said = sample_speeches(row, opening)
        telling = [each for each in said if each.note == "blamed"] or [each for each in said if each.loss]
    preview = "".join(f"{each.speaker}: {' '.join(each.calls) or each.text}" for each in telling[:1])
    own = {"kind": kind, "training": fate.value, "author": author, "env": row.env}
    return Item(id, "row", row.task, preview, {**facets, **own}, body)


def fault_item(id: str, line: ErrorLine) -> Item:
    facets: dict[str, str | None] = {"kind": line.kind, "stage": line.stage, "env": line.env}
    body = {"facts": [f"iteration {line.iteration}"], "speeches": [Speech("error", line.error, role="reason")]}
    return Item(id, "fault", line.task, line.error, facets, body)
