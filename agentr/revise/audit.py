"""How well a judge did: its verdicts and cuts, held against the trees' values and against a solver.

Every step, reflections aside, gets a class from each reference. The judge should call `sound` and `useful` steps not
bad, `unknown` ones are not counted, and it should call all others bad.

- By the values, a step is `refused`; a `setback` if it fell `splice.margin` below its best sibling, both having
  `splice.min_visits`; `stray` if no best path of its tree takes such a step; `sound` if it has that many visits, some
  reward and no setback; and otherwise `unknown`.
- By TextCraft's solver, it is `refused`, `useful` if it brings an item that the goal lacks, and otherwise `useless`.
  The solver is not used on imported trees.

audit.json has these fields. `flagged_by_values` says how good the labels of verdict rows are.

- `verdicts`, `unparsed_share`: the stored verdicts by label. Only the `actor` judge stores any.
- `cuts`: the revisions' cuts: `total`, `found` by the judge, `on_last_step`, and their counts and means by step,
  `from_start` and `from_fork`.
- `values`, `solver`: `agreement`: the share of the `compared` parsed verdicts that say what their class asks. `solver`
  is null where there is none.
- their `classes`: for each class: its `steps`, those `judged` with a parsed verdict, those `flagged` bad, those
  `flagged_by_values`, and the `cuts` on it. A revision that blames several steps counts for the first.
- `solver.first_error`: cuts `at`, `before` and `after` the first refused or useless step after the fork; `none` if the
  branch has no such step.
- `skipped`: verdicts, revisions and trees that could not be checked, by reason.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from agentr.chat.messages import Conversation, Message
from agentr.chat.turns import Turn
from agentr.config import Splice
from agentr.errors import ReplayMismatch
from agentr.revise.evidence import STRAY, ValueJudge
from agentr.revise.numbering import count_examples, repeats, replies_of
from agentr.revise.samples import Sample
from agentr.search.tree import Node, Tree

LABELS = ("good", "bad", "uncertain", "unparsed")
# For each class of step, whether a judge should call it bad. None: the reference cannot tell.
BY_VALUES: dict[str, bool | None] = {"refused": True, "setback": True, "stray": True, "sound": False, "unknown": None}
BY_SOLVER: dict[str, bool | None] = {"refused": True, "useless": True, "useful": False}
Solver = Callable[[str, Iterable[Turn]], Sequence[str]]


class StoredCut(NamedTuple):
    """Enough of a revision to find its cut in its tree."""

    fork: int
    cut: int
    found: bool
    bad_node: int | None
    first_error: int
    replies: list[tuple[int, Message]]  # those before its reflection, each with its step

    @classmethod
    def of(cls, sample: Sample) -> "StoredCut | None":
        if sample.kind != "revision" or sample.fork is None or sample.cut is None:
            return None
        numbered = zip(sample.steps(), replies_of(sample.conversation), strict=True)
        replies = [(step, reply) for step, reply in numbered if step <= sample.cut]
        return cls(sample.fork, sample.cut, bool(sample.cut_found), sample.bad_node, sample.errors.start, replies)

    def bad_path(self, tree: Tree) -> list[Node] | None:
        """None if the revision was not made from this tree."""
        if self.bad_node is None or not 0 < self.bad_node < len(tree.nodes):
            return None
        path = tree.nodes[self.bad_node].path()
        if not 0 <= self.fork < self.first_error <= self.cut <= len(path):
            return None
        examples = count_examples(Conversation(tuple(reply for _, reply in self.replies)), tree.opening)
        fits = all(repeats(reply, path[step - 1].turn) for step, reply in self.replies[examples:] if step)
        return path if fits else None


def value_class(node: Node, evidence: ValueJudge) -> str:
    """Class a step by the values. One that never led to a reward is not known to be sound."""
    if not node.turn.valid:
        return "refused"
    if verdict := evidence.against(node):
        return "stray" if verdict is STRAY else "setback"
    return "sound" if evidence.is_known(node) and node.value > 0 else "unknown"


def solver_labels(tree: Tree, solver: Solver | None) -> dict[Node, str]:
    """A label for every step, or for none: the tree's task or observations may not be this solver's."""
    labels: dict[Node, str] = {}
    try:
        for leaf in tree.nodes[1:]:
            if solver and not leaf.children:
                labels.update(zip(leaf.path(), solver(tree.task, leaf.turns()), strict=True))
    except (ReplayMismatch, ValueError):
        return {}
    return labels


def _place(cut: int, first_error: int | None) -> str:
    if first_error is None:
        return "none"
    if cut == first_error:
        return "at"
    return "before" if cut < first_error else "after"


class _Reference:
    """Counts for each class of step. `judged` leaves out unparsed verdicts."""

    def __init__(self, wrong: Mapping[str, bool | None]) -> None:
        self._wrong = wrong
        self.classes = {name: Counter(steps=0, flagged_by_values=0, judged=0, flagged=0, cuts=0) for name in wrong}

    def add(self, name: str, verdict: str | None, *, by_values: bool) -> None:
        counts = self.classes[name]
        counts["steps"] += 1
        counts["flagged_by_values"] += by_values
        counts["judged"] += verdict not in (None, "unparsed")
        counts["flagged"] += verdict == "bad"

    def figures(self) -> dict[str, Any]:
        known = [(self.classes[name], wrong) for name, wrong in self._wrong.items() if wrong is not None]
        judged = sum(counts["judged"] for counts, _ in known)
        agreed = sum(counts["flagged"] if wrong else counts["judged"] - counts["flagged"] for counts, wrong in known)
        classes = {name: dict(counts) for name, counts in self.classes.items()}
        return {"agreement": agreed / judged if judged else None, "compared": judged, "classes": classes}


class Audit:
    def __init__(self, settings: Splice) -> None:
        self._settings = settings
        self.skipped: Counter[str] = Counter()
        self._trees = self._solved_trees = 0
        self._verdicts = Counter(dict.fromkeys(LABELS, 0))
        self._cuts = Counter(total=0, found=0, on_last_step=0)
        self._from_start: Counter[int] = Counter()
        self._from_fork: Counter[int] = Counter()
        self._values, self._solver = _Reference(BY_VALUES), _Reference(BY_SOLVER)
        self._first_error = Counter(before=0, at=0, after=0, none=0)

    def add(self, tree: Tree, verdicts: Mapping[int, str], cuts: Iterable[StoredCut], solver: Solver | None) -> None:
        self._trees += 1
        evidence = ValueJudge(tree, self._settings)
        steps = {node.id: node for node in tree.nodes[1:] if not node.turn.reflection}
        usable = {id: label for id, label in verdicts.items() if id in steps and label in LABELS}
        self.skipped["verdicts that fit no step of their tree"] += len(verdicts) - len(usable)
        self._verdicts.update(usable.values())
        truth = solver_labels(tree, solver)
        self.skipped["trees that the solver could not replay"] += bool(solver and steps and not truth)
        self._solved_trees += bool(truth)
        for id, node in steps.items():
            name = value_class(node, evidence)
            self._values.add(name, usable.get(id), by_values=bool(BY_VALUES[name]))
            if truth:
                self._solver.add(truth[node], usable.get(id), by_values=bool(BY_VALUES[name]))
        for cut in cuts:
            if (path := cut.bad_path(tree)) is None or path[cut.cut - 1].turn.reflection:
                self.skipped["revisions that do not fit their tree"] += 1
            else:
                self._add_cut(cut, path, truth, evidence)

    def _add_cut(self, cut: StoredCut, path: list[Node], truth: Mapping[Node, str], evidence: ValueJudge) -> None:
        node = path[cut.first_error - 1]  # what the judge found; `splice.max_errors` only keeps more
        last = all(later.turn.reflection for later in path[cut.cut :])
        self._cuts.update(total=1, found=int(cut.found), on_last_step=int(last))
        self._from_start[cut.cut] += 1
        self._from_fork[cut.cut - cut.fork] += 1
        self._values.classes[value_class(node, evidence)]["cuts"] += 1
        if truth:
            self._solver.classes[truth[node]]["cuts"] += 1
            first = next((step.depth for step in path[cut.fork :] if BY_SOLVER.get(truth[step])), None)
            self._first_error[_place(cut.first_error, first)] += 1

    def figures(self) -> dict[str, Any]:
        verdicts = self._verdicts.total()
        cuts: dict[str, Any] = dict(self._cuts)
        for name, places in (("from_start", self._from_start), ("from_fork", self._from_fork)):
            cuts[name] = {str(place): count for place, count in sorted(places.items())}
            cuts[f"mean_{name}"] = sum(places.elements()) / places.total() if places else None
        solver = self._solver.figures() | {"trees": self._solved_trees, "first_error": dict(self._first_error)}
        return {
            "trees": self._trees,
            "verdicts": dict(self._verdicts),
            "unparsed_share": self._verdicts["unparsed"] / verdicts if verdicts else None,
            "cuts": cuts,
            "values": self._values.figures(),
            "solver": solver if self._solved_trees else None,
            "skipped": dict(+self.skipped),
        }
