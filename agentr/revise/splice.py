"""The heart of the method: where to cut, the splice, and which turns carry loss."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import NamedTuple

from agentr.chat.messages import Conversation
from agentr.chat.replies import format_reply
from agentr.chat.turns import Turn, conversations, through_last_reply
from agentr.config import Splice
from agentr.revise.evidence import Evidence
from agentr.revise.judges import Judge, ValueJudge, first_error
from agentr.revise.reflections import Reflection
from agentr.search.tree import Node, Tree
from agentr.seeds import rng_for


class Cut(NamedTuple):
    errors: tuple[Node, ...]  # the steps that the reflection blames, one after another
    found: bool
    reason: str = ""
    by_value: bool = False  # the judge found none, and the tree's own evidence did

    @property
    def node(self) -> Node:
        """The last step kept of the bad path."""
        return self.errors[-1]


class Revision(NamedTuple):
    context: list[Turn]
    reflection: Reflection
    recovery: list[Turn]
    sources: Sequence[Node] = ()  # the steps of the tree that the recovery repeats, if it does
    opening: Conversation | None = None  # of the play that the turns come from, which may differ from the tree's


async def choose_cut(
    branch: Sequence[Node], judge: Judge, evidence: Evidence, settings: Splice, seed: int, *, must_go_on: bool
) -> Cut | str:
    """The branch's first error, or else the fallback. A string is the reason why there is no cut."""
    steps = [node for node in branch if not node.turn.reflection]
    if not steps:
        return "only_reflections"
    values = ValueJudge(evidence)
    if error := await first_error(judge, steps):
        cut = Cut((error[0],), True, error[1].reason)
    elif settings.fallback == "drop":
        return "no_error_found"
    elif settings.fallback == "value" and (error := await first_error(values, steps)):
        cut = Cut((error[0],), False, error[1].reason, by_value=True)
    else:
        cut = Cut((steps[-1],), False)
    if must_go_on and cut.node.turn.done:
        # Nothing can follow the step that ended the episode, and an earlier step may have been right.
        error = await first_error(values, steps[-2::-1])
        return Cut((error[0],), False, error[1].reason) if error else "terminal_error"
    return await _through_later_errors(cut, branch, judge if cut.found else values, settings.max_errors, seed)


async def _through_later_errors(cut: Cut, branch: Sequence[Node], judge: Judge, most: int, seed: int) -> Cut:
    """Keep some of the errors that directly follow the first, so that the actor also learns to stop after several."""
    if most == 1:
        return cut
    count = rng_for(seed, "errors", cut.node.id).randint(1, most)
    for node in branch[branch.index(cut.node) + 1 :][: count - 1]:
        if node.turn.done or node.turn.reflection or (await judge.verdict(node)).label != "bad":
            break
        cut = cut._replace(errors=(*cut.errors, node))
    return cut


def bad_context(cut: Cut, tree: Tree, settings: Splice, seed: int) -> list[Turn]:
    """The bad path through its errors, of which `splice.drop_thoughts` may leave the actions alone.

    Only under the default grammar is it certain that the environment never sees a thought.
    """
    turns = cut.node.turns()
    if tree.reflection_form or rng_for(seed, "thoughts", cut.node.id).random() >= settings.drop_thoughts:
        return turns
    return without_thoughts(turns, len(turns) - len(cut.errors))


def without_thoughts(turns: list[Turn], first: int) -> list[Turn]:
    """From the turn at index `first` on, a reply is only its action."""
    return turns[:first] + [
        turn if turn.action is None else replace(turn, reply=format_reply(turn.action), reasoning="")
        for turn in turns[first:]
    ]


def splice(context: list[Turn], reflection: Reflection, good_branch: Sequence[Node]) -> Revision:
    """Keep the bad path through its error, reflect, then take the good branch from the fork."""

    def is_no_start(node: Node) -> bool:
        return node.turn.reflection or (reflection.inline and not node.turn.valid)

    sources = list(dropwhile(is_no_start, good_branch))
    return Revision(context, reflection, [node.turn for node in sources], sources)


def losses(turns: Sequence[Turn], errors: Sequence[bool] = ()) -> list[bool]:
    """No loss on a refused step, nor on a reflection unless an error comes just before it."""
    wrong = [not turn.valid or (index < len(errors) and errors[index]) for index, turn in enumerate(turns)]
    return [(i > 0 and wrong[i - 1]) if turn.reflection else turn.valid for i, turn in enumerate(turns)]


def revision_row(opening: Conversation, revision: Revision, blamed: Collection[Node] = ()) -> Conversation | None:
    """The row that holds the reflection."""
    return next(iter(revision_rows(opening, revision, blamed)), None)


def revision_rows(opening: Conversation, revision: Revision, blamed: Collection[Node] = ()) -> list[Conversation]:
    """Only the reflection and what follows it are trained, but for steps that another revision has `blamed`.

    The first row holds the reflection. There is none if an inline one would open a reply that deserves no loss.
    """
    opening, trained = revision.opening or opening, losses(revision.recovery)
    for index, source in enumerate(revision.sources[: len(trained)]):
        trained[index] &= source not in blamed
    context, untrained = revision.context, [False] * len(revision.context)
    if not revision.reflection.inline:
        turns = [*context, revision.reflection.turn, *revision.recovery]
        return training_rows(opening, turns, [*untrained, True, *trained])
    if not any(trained[:1]):
        return []
    row, *later = training_rows(opening, [*context, *revision.recovery], untrained + trained)
    place = next(index for index, message in enumerate(row.messages) if message.loss)
    marked = row.messages[place]._replace(reflection=True)
    return [replace(row, messages=(*row.messages[:place], marked, *row.messages[place + 1 :])), *later]


def training_rows(opening: Conversation, turns: Sequence[Turn], loss: Sequence[bool]) -> list[Conversation]:
    """One row, or more where an agent's program changed its prompt: each reply follows the prompt that it answered."""
    assert len(loss) == len(turns)
    rows = conversations(opening, turns, loss)
    return [through_last_reply(row) for row in rows if any(message.loss for message in row.messages)]


def training_row(opening: Conversation, turns: Sequence[Turn], loss: Sequence[bool]) -> Conversation:
    """For turns that form one conversation."""
    assert len(loss) == len(turns)
    (row,) = conversations(opening, turns, loss)
    return through_last_reply(row)
