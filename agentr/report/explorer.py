"""A tree as the page draws it, with the paths that each of its rows was made from.

A row's conversation holds the replay's observations, which may differ from the tree's. A repaired revision's recovery
is not in the tree, nor is a guide's, so no good branch lights up for them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentr.config import Splice
from agentr.report.catalog import Item
from agentr.report.dialogue import Speech, clipped, label, speeches, turn_speeches
from agentr.report.facts import ENDINGS
from agentr.report.items import Facets
from agentr.revise.audit import Solver, StoredCut, solver_labels, value_class
from agentr.revise.evidence import ValueJudge
from agentr.revise.samples import Sample
from agentr.search.estimates import Estimates
from agentr.search.tree import Node, Tree


class TreeSummary(NamedTuple):
    env: str
    task: str
    nodes: int
    best: float
    revisions: int  # and corrections
    on_page: bool


class Routes(NamedTuple):
    """The parts of a tree that a row was made from."""

    shared: Sequence[Node] = ()
    bad: Sequence[Node] = ()  # from the fork through the cut
    unused: Sequence[Node] = ()  # the rest of the bad path
    good: Sequence[Node] = ()
    blamed: Sequence[Node] = ()


def routes_of(row: Sample, tree: Tree) -> Routes | None:
    """Find a row in its tree. None if it was made from another."""
    if any(id is not None and not 0 < id < len(tree.nodes) for id in (row.good_node, row.bad_node)):
        return None
    good = tree.nodes[row.good_node or 0].path()
    if row.bad_node is None or row.fork is None:
        return Routes(good=good)
    bad, stored = tree.nodes[row.bad_node].path(), StoredCut.of(row)
    if stored and not stored.bad_path(tree):
        return None
    steps = row.errors or range(row.fork + 1, row.fork + 2)  # a correction stands in for the step after its fork
    recovery = [node for node in good[row.fork :] if node not in bad[: steps[-1]] and row.replay != "repaired"]
    unused = [node for node in bad[steps[-1] :] if node not in recovery]
    return Routes(bad[: row.fork], bad[row.fork : steps[-1]], unused, recovery, bad[steps[0] - 1 : steps[-1]])


class Marks(NamedTuple):
    """What a tree's steps are held against."""

    estimates: Estimates
    settings: Splice
    solver: Solver | None
    verdicts: Mapping[int, tuple[str, str]]  # a label and a reason, by node


def tree_item(
    id: str, tree: Tree, rows: Sequence[tuple[str, str, Routes | None]], marks: Marks, facets: Facets
) -> Item:
    """`rows` has each one's id on the page, its kind, and its routes."""
    labels, evidence = solver_labels(tree, marks.solver), ValueJudge(tree, marks.settings)
    body = {
        "nodes": [_node(node, tree, marks, evidence, labels.get(node)) for node in tree.nodes],
        "rows": [_row(*row) for row in rows],
    }
    own = {"result": "solved" if tree.best_outcome == 1 else "failed", "env": tree.env}
    preview = f"nodes: {len(tree.nodes):,}; rows: {len(rows):,}; best outcome {tree.best_outcome:g}"
    return Item(id, "tree", tree.task, preview, {**facets, **own}, body)


def _row(id: str, kind: str, routes: Routes | None) -> dict[str, Any]:
    name = kind if routes else f"{kind}, which does not fit this tree"
    if routes and routes.blamed:
        name += f" at step {routes.blamed[0].depth}: {clipped(label(routes.blamed[0].turn), 80)}"
    parts = (routes or Routes())._asdict()
    return {"id": id, "name": name, "routes": {part: [node.id for node in nodes] for part, nodes in parts.items()}}


def _node(node: Node, tree: Tree, marks: Marks, evidence: ValueJudge, solver: str | None) -> dict[str, Any]:
    turn = node.turn
    fields: dict[str, Any] = {"chance": marks.estimates.chance.get(node), "visits": node.visits or None}
    if node.parent is None:
        fields |= {"name": "start", "speeches": speeches(tree.opening)}
    else:
        verdict, reason = marks.verdicts.get(node.id, (None, ""))
        fields |= {
            "parent": node.parent.id,
            "name": clipped(label(turn), 60),
            "speeches": turn_speeches(turn, node.depth),
            "remarks": [
                Speech(speaker, text, role="reason")
                for speaker, text in (("judge", reason), ("reason", turn.reason))
                if text
            ],
            "kind": "reflection" if turn.reflection else value_class(node, evidence),
            "reward": turn.reward or None,
            "ending": ENDINGS.get(node.ending or ""),
            "outcome": turn.outcome if node.finished else None,
            "verdict": verdict,
            "solver": solver,
        }
    return {name: value for name, value in fields.items() if value is not None}
