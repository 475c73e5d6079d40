"""Rows that teach the actor to judge, labelled from the tree's own evidence."""

from collections.abc import Collection

from agentr.chat.messages import Conversation, Message
from agentr.chat.turns import conversation
from agentr.chat.verdicts import Verdict, format_verdict, judge_request
from agentr.config import Splice
from agentr.revise.evidence import ValueJudge
from agentr.revise.pairs import good_leaves, interleave
from agentr.search.tree import Node, Tree
from agentr.seeds import shuffled
from agentr.trajectory import Trajectory

PROGRESS = Verdict("good", "It brought the goal closer.")


def labelled_steps(
    tree: Tree, settings: Splice, alpha: float, iteration: int, blamed: Collection[Node]
) -> list[tuple[Node, Verdict]]:
    """Pick as many good steps as bad ones. A good step lies on the best path, with no evidence against it."""
    best = good_leaves(tree, alpha)[:1] if settings.verdict_rows else []
    if not best:
        return []
    path = best[0].path()
    evidence = ValueJudge(tree, settings)
    good = [node for node in path if not (node.turn.reflection or node in blamed or evidence.against(node))]
    # Bad steps come from beside that path first: they differ from the good ones in the action alone.
    beside = {tree.root, *path}
    faults = {node: verdict for node in tree.nodes if (verdict := evidence.against(node))}
    bad = sorted(shuffled(faults, tree.seed, iteration), key=lambda node: node.parent not in beside)
    bad = interleave(bad, faults.__getitem__)
    labelled = [
        entry
        for right, wrong in zip(shuffled(good, tree.seed, iteration), bad, strict=False)
        for entry in ((wrong, faults[wrong]), (right, PROGRESS))
    ]
    return labelled[: settings.verdict_rows]


def verdict_row(path: Trajectory, verdict: Verdict) -> Conversation:
    request = judge_request(conversation(path.opening, path.turns))
    return request.followed_by(Message("assistant", format_verdict(verdict), True))
