"""Turn steps into training rows, and say which replies carry loss."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from agentr.chat.messages import Conversation
from agentr.chat.replies import format_reply
from agentr.chat.turns import Turn
from agentr.revise.numbering import numbered_conversations
from agentr.revise.reflections import Reflection
from agentr.search.tree import Node


class Revision(NamedTuple):
    """A bad path through its error, a reflection, and a way from there to success."""

    opening: Conversation
    context: Sequence[Turn]
    reflection: Reflection
    recovery: Sequence[Turn] = ()
    sources: Sequence[Node] = ()  # the steps of the tree that the recovery repeats, if it does
    lead: int = 0  # how many turns of the context follow the error: those of other roles, before the reflection

    @property
    def outcome(self) -> float:
        return [*self.context, *self.recovery][-1].outcome

    @property
    def repeats_the_error(self) -> bool:
        """Whether it would blame a step, and then teach that very step."""
        error = self.context[-1 - self.lead]
        return error.valid and bool(self.recovery) and self.recovery[0].action == error.action


def without_thoughts(turns: list[Turn], first: int) -> list[Turn]:
    """Reduce each reply from index `first` on to its action."""
    return turns[:first] + [_bare(turn) for turn in turns[first:]]


def _bare(turn: Turn) -> Turn:
    if turn.action is None:
        return turn
    return replace(turn, reply=format_reply(turn.action), reasoning="")


def losses(turns: Sequence[Turn], errors: Collection[int] = ()) -> list[bool]:
    """Flag the turns to train: no refused step, and a reflection only after an error. `errors` indexes further ones."""
    flags, after_error = [], False
    for index, turn in enumerate(turns):
        flags.append(after_error if turn.reflection else turn.valid and not turn.masked)
        after_error = not turn.valid or index in errors
    return flags


def revision_rows(revision: Revision, blamed: Collection[Node] = ()) -> list[Conversation]:
    """Train only the reflection and what follows it, but for steps that are `blamed` elsewhere.

    The first row holds the reflection. There is none if an inline one would open a reply that deserves no loss.
    """
    opening, context, reflection, recovery, sources, _ = revision
    untrained, trained = [False] * len(context), losses(recovery)
    for index, source in enumerate(sources[: len(trained)]):
        trained[index] &= source not in blamed
    if not reflection.inline:
        return training_rows(opening, [*context, reflection.turn, *recovery], [*untrained, True, *trained])
    if not any(trained[:1]):
        return []
    row, *later = training_rows(opening, [*context, *recovery], untrained + trained)
    messages = list(row.messages)
    place = next(index for index, message in enumerate(messages) if message.loss)
    messages[place] = messages[place]._replace(reflection=bool(reflection.thought))
    return [replace(row, messages=tuple(messages)), *later]


def training_rows(opening: Conversation, turns: Sequence[Turn], loss: Sequence[bool]) -> list[Conversation]:
    """Return one row, or more where an agent's program changed its prompt. Each ends on a trained reply."""
    assert len(loss) == len(turns)
    rows = []
    for row in numbered_conversations(opening, turns, loss):
        trained = [index for index, message in enumerate(row.messages) if message.loss]
        if trained:
            rows.append(row.before(trained[-1] + 1))
    return rows
