"""The heart of the method: where to cut, the splice, and which turns carry loss."""

from collections.abc import Sequence
from itertools import dropwhile
from typing import NamedTuple

from agentr.chat.messages import Conversation
from agentr.chat.turns import Turn, conversation, through_last_reply
from agentr.config import Splice
from agentr.critique.judges import Judge, ValueJudge, first_error
from agentr.critique.pairs import Pair
from agentr.search.tree import Node


class Cut(NamedTuple):
    pair: Pair
    node: Node  # the last step kept of the bad path
    found: bool
    reason: str = ""
    by_value: bool = False  # the judge found none, and the tree's own evidence did


class Revision(NamedTuple):
    context: list[Turn]
    reflection: Turn
    recovery: list[Turn]


async def choose_cut(pair: Pair, judge: Judge, settings: Splice, *, must_go_on: bool) -> Cut | str:
    """The first error after the fork, or else the fallback. A string is the reason why there is no cut."""
    steps = [node for node in pair.bad.path()[pair.fork :] if not node.turn.reflection]
    if not steps:
        return "only_reflections"
    if error := await first_error(judge, steps):
        cut = Cut(pair, error[0], True, error[1].reason)
    elif settings.fallback == "drop":
        return "no_error_found"
    elif settings.fallback == "value" and (error := await first_error(ValueJudge(settings), steps)):
        cut = Cut(pair, error[0], False, error[1].reason, by_value=True)
    else:
        cut = Cut(pair, steps[-1], False)
    if must_go_on and cut.node.turn.done:  # nothing can follow the step that ended the episode
        return Cut(pair, steps[-2], False) if len(steps) > 1 else "terminal_error"
    return cut


def splice(cut: Cut, reflection: Turn) -> Revision:
    """Keep the bad path through its first error, reflect, then take the good branch from the fork."""
    good_branch = cut.pair.good.turns()[cut.pair.fork :]
    return Revision(cut.node.turns(), reflection, list(dropwhile(lambda turn: turn.reflection, good_branch)))


def losses(turns: Sequence[Turn], errors: Sequence[bool] = ()) -> list[bool]:
    """No loss on a refused step, nor on a reflection unless an error comes just before it."""
    wrong = [not turn.valid or (index < len(errors) and errors[index]) for index, turn in enumerate(turns)]
    return [(i > 0 and wrong[i - 1]) if turn.reflection else turn.valid for i, turn in enumerate(turns)]


def revision_row(opening: Conversation, revision: Revision) -> Conversation:
    """Only the reflection and what follows it are trained."""
    turns = [*revision.context, revision.reflection, *revision.recovery]
    return training_row(opening, turns, [False] * len(revision.context) + [True] + losses(revision.recovery))


def training_row(opening: Conversation, turns: Sequence[Turn], loss: Sequence[bool]) -> Conversation:
    assert len(loss) == len(turns)
    return through_last_reply(conversation(opening, turns, loss))
