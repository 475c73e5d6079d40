"""Turn the steps that a run's rows blame into findings, which are then grouped as a diagnosis groups its own."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from agentr.diagnosis.actions import Keywords
from agentr.diagnosis.findings import Case, plain_case
from agentr.diagnosis.kinds import error_kind, has_failed, mistake_kind, tool_of
from agentr.report.explorer import Routes
from agentr.report.facts import blame_sentence
from agentr.revise.samples import Sample
from agentr.search.estimates import Estimates, times_drawn
from agentr.search.tree import Node, Tree
from agentr.store.diagnosis import Cause, Chance, Finding
from agentr.trajectory import Trajectory


class Blamed(NamedTuple):
    finding: Finding
    episode: Trajectory
    better: Trajectory | None


def blamed_steps(tree: Tree, rows: Iterable[tuple[Sample, Routes | None]], estimates: Estimates) -> Iterator[Blamed]:
    """Yield each blamed step once. A fallback's cut blames nothing, and an episode that succeeded lost nothing."""
    seen: set[Node] = set()
    for row, routes in rows:
        if not (routes and routes.blamed and row.bad_node) or row.cut_found is False or routes.blamed[0] in seen:
            continue
        step, end = routes.blamed[0], tree.nodes[row.bad_node]
        episode = tree.trajectory(end)
        if not episode.failed:
            continue
        seen.add(step)
        detail = blame_sentence(row.blame) if row.blame else f"The {row.judge} judge blamed step {step.depth}."
        measured = (node for node in (tree.root, *end.path()) if node in estimates.chance)
        finding = replace(
            plain_case(episode, Cause.STEP, "", detail).finding,
            step=step.depth,
            reward_lost=_share_of_plays(step) * (1 - estimates.chance.get(step, 0.0)),
            better_step=routes.good[0].depth if routes.good else None,
            chances=[Chance(node.depth, estimates.chance[node], max(1, node.visits)) for node in measured],
        )
        if row.blame:
            harmful = row.blame.ground == "harmful"  # a wasted step failed visibly, and need not have cost anything
            finding = replace(finding, before=row.blame.before, after=row.blame.after, confirmed=harmful)
        yield Blamed(finding, episode, tree.trajectory(routes.good[-1]) if routes.good else None)


def _share_of_plays(step: Node) -> float:
    """Estimate how often a play of the task comes to this step. A tree holds each step once, however common it is."""
    return math.prod(
        times_drawn(node) / sum(map(times_drawn, node.parent.children)) for node in step.path() if node.parent
    )


def cases_of(steps: Sequence[Blamed]) -> list[Case]:
    episodes = (each for blamed in steps for each in (blamed.episode, blamed.better) if each)
    keywords = Keywords((episode.task, episode.turns) for episode in episodes)
    return [Case(_kind(each, keywords), *each) for each in steps]


def _kind(blamed: Blamed, keywords: Keywords) -> str:
    finding, episode, better = blamed
    failed = episode.turns[(finding.step or 1) - 1 :]
    at_same_state = finding.better_step == finding.step
    if has_failed(failed[0]) and not at_same_state:
        return error_kind(failed[0])
    if better and finding.better_step:
        return mistake_kind(failed, [better.turns[finding.better_step - 1 :]], keywords)
    return f"a wrong use of {tool_of(failed[0])}"
