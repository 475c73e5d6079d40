"""Find a path's first error, and choose where to cut it.

Where the judge finds no error, the cut falls back on the last step, and the row says so in `cut_found`.
`splice.fallback` can ask the tree's values first, or drop the path. A cut never falls on a reflection.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentr.chat.replies import OVERFLOW
from agentr.config import Splice
from agentr.revise.drops import Drop, Dropped
from agentr.revise.judges import Judge
from agentr.revise.samples import Blame
from agentr.search.tree import Node, Tree
from agentr.seeds import rng_for


class Cut(NamedTuple):
    errors: tuple[Node, ...]  # the steps that the reflection blames, one after another
    reason: str = ""
    found: bool = True  # by the judge, and not by a fallback
    by_value: bool = False  # the judge found none, and the tree's own evidence did
    blame: Blame | None = None  # the evidence, where the judge measured it

    @property
    def node(self) -> Node:
        """The last step kept of the bad path."""
        return self.errors[-1]


async def find_error(steps: Iterable[Node], judge: Judge) -> Cut | None:
    """Return a cut at the first of `steps` that the judge calls bad. Later steps are not asked about."""
    for node in steps:
        if node.turn.reflection or node.turn.action == OVERFLOW:  # the actor chose no action there
            continue
        verdict = await judge.verdict(node)
        if verdict.label == "bad":
            return Cut((node,), verdict.reason)
    return None


async def first_errors(tree: Tree, judge: Judge) -> list[Node]:
    """Return each step that is the first error of some path."""
    cuts = [await find_error(leaf.path(), judge) for leaf in tree.leaves()]
    return list(dict.fromkeys(cut.node for cut in cuts if cut))


async def choose_cut(
    branch: Sequence[Node], judge: Judge, values: Judge, settings: Splice, seed: int, *, must_go_on: bool
) -> Cut:
    """Cut at the branch's first error, or else by `splice.fallback`. `values` judges by the tree's own evidence."""
    steps = [node for node in branch if not node.turn.reflection]
    if not steps:
        raise Dropped(Drop.ONLY_REFLECTIONS)
    cut = await find_error(steps, judge) or await _fall_back(steps, values, settings)
    if must_go_on and cut.node.turn.done:
        # Nothing can follow the step that ended the episode, and an earlier step may have been right.
        earlier = await find_error(reversed(steps[:-1]), values)
        if earlier is None:
            raise Dropped(Drop.TERMINAL_ERROR)
        return earlier._replace(found=False)
    return await through_later_errors(cut, branch, judge if cut.found else values, settings.max_errors, seed)


async def _fall_back(steps: Sequence[Node], values: Judge, settings: Splice) -> Cut:
    if settings.fallback == "drop":
        raise Dropped(Drop.NO_ERROR_FOUND)
    if settings.fallback == "value" and (cut := await find_error(steps, values)):
        return cut._replace(found=False, by_value=True)
    return Cut((steps[-1],), found=False)


async def through_later_errors(cut: Cut, branch: Sequence[Node], judge: Judge, most: int, seed: int) -> Cut:
    """Keep some of the errors that directly follow the first, so that the actor also learns to stop after several."""
    if most == 1:
        return cut
    count = rng_for(seed, "errors", cut.node.id).randint(1, most)
    following = branch[branch.index(cut.node) + 1 :]
    for node in following[: count - 1]:
        if node.turn.done or not await find_error([node], judge):
            break
        cut = cut._replace(errors=(*cut.errors, node))
    return cut
