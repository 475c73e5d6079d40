"""prompts.json: the system prompts and tools that an adapter was trained with, for its model card.

A training file lies outside the run, so this is the only record of them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TypeVar

from agentr.chat.calls import to_json
from agentr.chat.messages import Conversation, PreferencePair
from agentr.chat.turns import REFLECTION_ANSWER
from agentr.revise.samples import Sample
from agentr.seeds import digest
from agentr.store.messages import Stored, Tools
from agentr.store.run import Iteration
from agentr.store.samples import read_samples
from agentr.store.transcripts import TRANSCRIPTS, read_transcripts
from agentr.trajectory import Trajectory

KEPT = 20
T = TypeVar("T", bound=Conversation | PreferencePair)


class Prompt(Stored):
    system: str
    tools: Tools
    rows: int


class Prompts(Stored):
    prompts: list[Prompt]  # the most common first
    distinct: int
    reflection_turn: str  # one such reply, if reflections are turns of their own


class PromptCounter:
    def __init__(self) -> None:
        self._rows: Counter[str] = Counter()
        self._openings: dict[str, Prompt] = {}
        self._reflection_turn = ""

    def counting(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.add(item.prompt if isinstance(item, PreferencePair) else item)
            yield item

    def add(self, conversation: Conversation) -> None:
        first = conversation.messages[0]
        system = first.content if first.role == "system" else ""
        key = digest(system, to_json(conversation.tools))
        if key not in self._openings:
            self._openings[key] = Prompt(system=system, tools=list(conversation.tools), rows=0)
        self._rows[key] += 1
        if self._reflection_turn:
            return
        for reply, answer in pairwise(conversation.messages):
            said = answer.content.removeprefix("<tool_response>").removesuffix("</tool_response>").strip()
            if reply.reflection and not reply.tool_calls and said == REFLECTION_ANSWER:
                self._reflection_turn = reply.content

    def result(self) -> Prompts:
        common = [self._openings[key].model_copy(update={"rows": rows}) for key, rows in self._rows.most_common(KEPT)]
        return Prompts(prompts=common, distinct=len(self._rows), reflection_turn=self._reflection_turn)


def write_prompts(iteration: Iteration, prompts: Prompts) -> None:
    prompts.save(iteration.prompts)


def read_prompts(iteration: Iteration) -> Prompts | None:
    """Read prompts.json, or the samples of a run from before that file existed. Return None if there is neither."""
    if iteration.prompts.exists():
        return Prompts.load(iteration.prompts, "Restore it, or delete it.")
    if iteration.samples.exists():
        return _counted(read_samples(iteration.samples))
    return None


def evaluated_prompts(iteration: Iteration) -> Prompts | None:
    """Count the prompts of an evaluation. Online RL keeps no rows, but its evaluation played the same environments."""
    path = iteration.folder / TRANSCRIPTS
    return _counted(read_transcripts(path)) if path.exists() else None


def _counted(rows: Iterable[Sample | Trajectory]) -> Prompts:
    counter = PromptCounter()
    for row in rows:
        counter.add(row.conversation)
    return counter.result()
