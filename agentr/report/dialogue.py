"""An episode or a row as a person reads it, for the terminal and the page alike. Nothing is added to what was said."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from agentr.chat.calls import to_json
from agentr.chat.messages import Call, Conversation
from agentr.chat.replies import OVERFLOW
from agentr.chat.turns import Turn, transcript
from agentr.revise.numbering import replies_of
from agentr.revise.samples import Preference, Sample
from agentr.trajectory import Trajectory


class Speech(NamedTuple):
    """One message."""

    speaker: str  # a role, a tool's name or the actor's step; empty for a span of tokens
    text: str
    loss: bool = False
    role: str = ""
    step: int = 0  # counts the actor's own replies from 1; 0 for any other message
    reasoning: str = ""
    calls: tuple[str, ...] = ()
    note: str = ""  # a word for the margin
    part: str = ""  # a heading that comes before it
    prompt: tuple["Speech", ...] = ()  # what this reply answered, if the agent rebuilt its history for it


def speeches(conversation: Conversation, steps: Iterable[int] = ()) -> list[Speech]:
    """`steps` has a number for each reply. One with 0, or with none, came with the prompt."""
    said = []
    if conversation.tools:
        said.append(Speech("tools", "\n".join(map(to_json, conversation.tools)), role="tools"))
    numbers = chain(steps, repeat(0))
    tools: dict[str, str] = {}
    for message in conversation.messages:
        if message.role == "assistant":
            step, calls = next(numbers), tuple(map(written, message.tool_calls))
            tools = {call.id: call.name for call in message.tool_calls}
            speaker = f"step {step}" if step else "example"
            said.append(Speech(speaker, message.content, message.loss, "assistant", step, message.reasoning, calls))
        else:
            speaker = tools.get(message.tool_call_id, message.role) if message.role == "tool" else message.role
            said.append(Speech(speaker, message.content, role=message.role))
    return said


def episode_speeches(episode: Trajectory, blamed: int | None = None) -> list[Speech]:
    """Return every turn, with a note on each step that was given, blamed or refused."""
    turns = episode.turns
    notes = {step: "refused" for step, turn in enumerate(turns, 1) if not turn.valid}
    notes |= {step: "overflow" for step, turn in enumerate(turns, 1) if turn.action == OVERFLOW}
    notes |= dict.fromkeys(range(1, episode.given + 1), "given")
    if blamed:
        notes[blamed] = "blamed"
    steps = chain(repeat(0, len(replies_of(episode.opening))), range(1, len(turns) + 1))
    said = speeches(episode.conversation, steps)
    for place, speech in enumerate(said):
        if speech.role == "assistant":
            prompt = turns[speech.step - 2].prompt if speech.step > 1 else None
            shown = tuple(_as_prompt(each) for each in speeches(prompt)) if prompt else ()
            said[place] = speech._replace(loss=False, note=notes.get(speech.step, ""), prompt=shown)
    return said


def _as_prompt(speech: Speech) -> Speech:
    return speech._replace(speaker=speech.role) if speech.role == "assistant" else speech


def turn_speeches(turn: Turn, step: int, note: str = "") -> list[Speech]:
    """Return one reply, and what answered it, if anything did."""
    reply, *answers = speeches(transcript(Conversation(()), [turn]), [step])
    return [reply._replace(note=note), *(answer for answer in answers if answer.text)]


def step_speeches(episode: Trajectory, step: int | None) -> list[Speech]:
    """Return one step of an episode, or nothing if it has no such step."""
    if step is None or not 0 < step <= len(episode.turns):
        return []
    return turn_speeches(episode.turns[step - 1], step)


def sample_speeches(row: Sample, opening: Conversation | None) -> list[Speech]:
    """Return a row, with its blamed steps noted and a heading where each part of a revision begins."""
    said = speeches(row.conversation, row.steps(opening))
    replies = [place for place, speech in enumerate(said) if speech.role == "assistant"]
    part, trained = "", 0
    for place, reply in zip(replies, replies_of(row.conversation), strict=True):
        step, previous = said[place].step, part
        if not step:
            continue
        trained += reply.loss
        # An older release flagged no inline reflection, and wrote one in every revision.
        part = _part(row, step, trained, reflects=reply.reflection or not row.conversation.steps)
        note = "blamed" if step in row.errors else ""
        said[place] = said[place]._replace(note=note, part=part if part != previous else "")
    return said


def _part(row: Sample, step: int, trained: int, *, reflects: bool) -> str:
    """Name the part that holds a step. `trained` counts the replies with loss, through this one."""
    if row.fork is None:
        return ""
    if step <= row.fork:
        return "shared steps"
    if row.cut is None:
        return "the better reply, and what follows"
    if step in row.errors:
        return "the step that is blamed" if len(row.errors) == 1 else "the steps that are blamed"
    if step < row.cut:
        return "bad branch"
    if not trained:
        return "replies of other roles"
    if trained == 1 and reflects:
        return "cut, then the reflection"
    return f"the {row.guide} plays on" if row.guide else "good branch"


def pair_speeches(row: Preference) -> Sequence[list[Speech]]:
    """Return a pair's prompt, its rejected reply and its chosen one."""
    prompt, step = row.pair.prompt, row.fork + 1
    counted = range(step - len(replies_of(prompt)), step)  # back from the fork: an older release stored no steps
    shared = speeches(prompt, prompt.steps or (max(0, number) for number in counted))
    rejected, chosen = (speeches(Conversation((reply,)), [step]) for reply in (row.pair.rejected, row.pair.chosen))
    return shared, rejected, chosen


def written(call: Call) -> str:
    return f"{call.name}({to_json(call.arguments)})"


def label(turn: Turn) -> str:
    """Name a step by what the actor wrote. An action may be in a form of ours, which it never saw."""
    if turn.action == OVERFLOW:
        return "(the prompt was too long)"
    if turn.calls:
        return clipped(" ".join(map(written, turn.calls)))
    own_words = turn.action is not None and turn.action in turn.reply
    return clipped(turn.action if turn.action and own_words else turn.reply)


def clipped(text: str, most: int = 200) -> str:
    """Return the start of a text, on one line."""
    flat = " ".join(text[: 4 * most].split())
    return flat if len(flat) <= most and len(text) <= 4 * most else f"{flat[: most - 1]}…"
