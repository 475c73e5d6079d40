"""An episode's turns, and the conversation that they make."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import is_

from agentr.chat.messages import Call, Conversation, Message, with_ids
from agentr.chat.replies import OVERFLOW, Reply
from agentr.chat.text_protocol import results_as_text
from agentr.chat.usage import Usage

REFLECTION_ANSWER = "ok."


@dataclass(frozen=True, slots=True)
class Turn:
    """One reply of the actor and what came of it."""

    reply: str  # its text, without `reasoning` and `calls`
    action: str | None
    observation: str
    reward: float = 0.0
    done: bool = False
    valid: bool = True
    reflection: bool = False
    outcome: float = 0.0  # the episode's outcome, from 0 to 1, if it stopped here
    from_tool: bool = False  # the reply's text holds a call, so the observation is shown as its result
    recorded: str = ""  # what the step drew from outside, which a replay is given in its place
    reasoning: str = ""
    calls: tuple[Call, ...] = ()  # without ids, so that equal calls are equal
    results: tuple[str, ...] = ()  # one for each call, if there are several; `observation` joins them
    prompt: Conversation | None = None  # what the actor was shown next, if that did not just add this turn
    answers: tuple[Message, ...] | None = None  # in a log: the messages that followed, whoever wrote them
    masked: bool = False  # in a log: the log itself says not to train this reply
    usage: Usage | None = None  # as an agent's program was told it, and is told again in a replay
    reason: str = ""  # on the last turn: what the environment said of its reward. No model is shown it

    @property
    def reaches_environment(self) -> bool:
        return self.action is not None and not self.reflection

    def as_reply(self) -> Reply:
        """The reply, to be played again."""
        return Reply(self.reply, self.action, reasoning=self.reasoning, calls=self.calls, usage=self.usage)


def next_prompt(opening: Conversation, turns: Sequence[Turn]) -> Conversation:
    """What the actor sees after `turns`."""
    if turns and turns[-1].prompt:
        return turns[-1].prompt
    prompt, places = stretches(opening, turns)[-1]
    return _continued(prompt, map(turns.__getitem__, places), iter(()))


class Prompts:
    """Gives `next_prompt` for an episode as it grows, and writes out only the turns that are new."""

    def __init__(self) -> None:
        self._parts: list[Conversation | Turn] = []  # the opening and the turns, which `_prompt` was made of
        self._prompt: Conversation | None = None

    def after(self, opening: Conversation, turns: Sequence[Turn]) -> Conversation:
        parts: list[Conversation | Turn] = [opening, *turns]
        new = turns[len(self._parts) - 1 :]
        has_grown = len(parts) >= len(self._parts) and all(map(is_, self._parts, parts))
        if self._prompt and has_grown and all(turn.action != OVERFLOW for turn in new):
            opening, turns = self._prompt, new
        self._parts, self._prompt = parts, next_prompt(opening, turns)
        return self._prompt


def transcript(opening: Conversation, turns: Iterable[Turn]) -> Conversation:
    """Every turn in order, for a person to read, whatever prompts the actor was shown."""
    return _continued(opening, turns, iter(()))


def conversation(opening: Conversation, turns: Iterable[Turn], losses: Iterable[bool] = ()) -> Conversation:
    """The last turn, after the prompt that it answered. `losses` says which replies are trained; by default none is."""
    return conversations(opening, turns, losses)[-1]


def conversations(opening: Conversation, turns: Iterable[Turn], losses: Iterable[bool] = ()) -> list[Conversation]:
    """One, unless an agent's program sent a prompt that did not extend the last. Each such prompt opens another."""
    turns, flags = list(turns), dict(enumerate(losses))
    return [
        _continued(prompt, (turns[place] for place in places), (flags.get(place, False) for place in places))
        for prompt, places in stretches(opening, turns)
    ]


def stretches(opening: Conversation, turns: Sequence[Turn]) -> list[tuple[Conversation, list[int]]]:
    """Return each prompt that opens a conversation, with the places of the turns that follow it there."""
    found: list[tuple[Conversation, list[int]]] = [(opening, [])]
    for place, turn in enumerate(turns):
        if turn.action == OVERFLOW:  # the actor wrote nothing, so no row holds this turn
            if not found[-1][1]:
                found.pop()
            found.append((turn.prompt or opening, []))
            continue
        if found[-1][1] and (prompt := turns[place - 1].prompt):
            found.append((prompt, []))
        found[-1][1].append(place)
    return found


def _continued(opening: Conversation, turns: Iterable[Turn], flags: Iterator[bool]) -> Conversation:
    """Calls are numbered here, so that their ids stay unique when two paths are spliced."""
    messages: list[Message] = []
    numbered = sum(len(message.tool_calls) for message in opening.messages)
    for turn in turns:
        if calls := turn.calls:
            calls = with_ids(calls, numbered)
            numbered += len(calls)
        messages.append(
            Message("assistant", turn.reply, next(flags, False), turn.reasoning, calls, "", turn.reflection)
        )
        results = turn.results or (turn.observation,)
        if turn.answers is not None:
            ids = iter(call.id for call in calls)
            messages += (each.answering(next(ids)) if each.tool_call_id else each for each in turn.answers)
        elif calls:
            messages += (Message("tool", text, tool_call_id=call.id) for call, text in zip(calls, results, strict=True))
        elif turn.from_tool and opening.tools:  # a turn of format 1
            messages.append(Message("tool", turn.observation))
        else:
            messages.append(Message("user", results_as_text(results) if turn.from_tool else turn.observation))
    return opening.followed_by(*messages)


def through_last_reply(whole: Conversation) -> Conversation:
    """Without what answered the last reply: a training row ends on the assistant's message."""
    return whole.before(1 + max(index for index, message in enumerate(whole.messages) if message.role == "assistant"))
