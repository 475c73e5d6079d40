"""What splicing yields: the rows of samples.jsonl and of preferences.jsonl."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from agentr.chat.calls import to_json
from agentr.chat.messages import Conversation, Message, PreferencePair
from agentr.revise.numbering import count_examples, replies_of
from agentr.seeds import digest
from agentr.types import FORMAT

Kind = Literal["revision", "correction", "good", "verdict"]
_ONLY_IF_SET = ("guide", "blame", "first_error", "relabelled_from", "ending_from")


@dataclass(frozen=True, slots=True)
class Blame:
    """The evidence against a step."""

    step: int  # counted from 1
    before: float | None  # the chance of success after the actor's other replies; None if it gave no other
    after: float  # and after this one
    rollouts: int  # behind both figures
    ground: Literal["harmful", "wasted"]


def identity(conversation: Conversation) -> list[tuple[Any, ...]]:
    """What a row's id is made from. A row of format 1 keeps the id that it was stored with."""
    tools = [("tools", to_json(conversation.tools), False)] if conversation.tools else []
    return [*tools, *((each.role, each.content, each.loss, *_extras(each)) for each in conversation.messages)]


def _extras(message: Message) -> list[str]:
    calls = [to_json([call.name, call.arguments]) for call in message.tool_calls]
    return [message.reasoning, *calls] if message.reasoning or calls else []


def _unflagged(messages: Iterable[Message]) -> list[dict[str, Any]]:
    return [{name: value for name, value in message.as_dict().items() if name != "loss"} for message in messages]


def _row(sample: "Sample | Preference", structured: str, conversation: Conversation) -> dict[str, Any]:
    plain = {field.name: getattr(sample, field.name) for field in fields(sample) if field.name != structured}
    tools = {"tools": list(conversation.tools)} if conversation.tools else {}
    steps = list(conversation.steps[: len(replies_of(conversation))])
    return {"format": sample.format, "id": sample.id} | plain | tools | ({"steps": steps} if steps else {})


@dataclass(frozen=True, slots=True)
class Sample:
    """A line of `samples.jsonl` has these fields, its digest in `id`, and a conversation in `messages` and `tools`.
    That is in OpenAI's form, with arguments as objects. Each message has `loss`, a reply may have `reflection` and
    `reasoning_content`, and the first message `template`. `steps` gives the step that each assistant message is, or 0
    if the prompt brought it.
    """

    kind: Kind
    """`revision`, `correction`, `good` or `verdict`."""
    env: str
    """The environment's name."""
    task: str
    """The task's id."""
    seed: int
    """The episode's seed."""
    iteration: int
    """The iteration that searched it."""
    conversation: Conversation
    fork: int | None = None
    """How many steps both paths share."""
    cut: int | None = None
    """How many steps of the bad path are kept, with the shared ones. A correction has none."""
    cut_found: bool | None = None
    """False where the cut fell back on the last step, or moved back from it."""
    good_reward: float | None = None
    """The good path's outcome."""
    bad_reward: float | None = None
    """The bad path's outcome."""
    judge: str | None = None
    """Who cut."""
    replay: Literal["verified", "repaired", "off"] | None = None
    """`verified`, `repaired` or `off`."""
    good_node: int | None = None
    """The good path's last node in the tree."""
    bad_node: int | None = None
    """The bad path's last node."""
    format: int = FORMAT  # that it was stored in
    guide: Literal["expert", "teacher"] | None = None
    """`expert` or `teacher`, if the actor did not play the trained steps."""
    blame: Blame | None = None
    """The `step`, counted from 1 on the path to `bad_node`; its `ground`; the chance of success with other replies
    (`before`, or null) and `after` it; and the `rollouts` behind both."""
    first_error: int | None = None
    """Where the reflection blames several steps, they run from this one through the cut."""
    relabelled_from: str | None = None
    """The task that the actor played, if the row solves `task` in hindsight or as a graft."""
    ending_from: str | None = None
    """The task whose success gave a graft its ending."""

    @property
    def id(self) -> str:
        return digest(self.kind, self.env, self.task, self.iteration, identity(self.conversation))

    @property
    def errors(self) -> range:
        """The steps that a revision blames."""
        if self.cut is None:
            return range(0)
        return range(self.first_error or (self.blame.step if self.blame else self.cut), self.cut + 1)

    def steps(self, opening: Conversation | None = None) -> list[int]:
        """Return the actor's step that each reply is, or 0 for one that the prompt brought.

        An older release stored none. Its revisions are counted from the cut, and `opening` tells the examples apart.
        """
        replies = replies_of(self.conversation)
        if self.conversation.steps:
            return list(self.conversation.steps[: len(replies)])
        examples = count_examples(self.conversation, opening) if opening else 0
        first = 1 - examples
        if self.cut is not None:
            first = self.cut + 1 - next((place for place, reply in enumerate(replies) if reply.loss), self.cut)
        return [max(0, first + place) * (place >= examples) for place in range(len(replies))]

    def as_row(self) -> dict[str, Any]:
        messages = [message.as_dict() for message in self.conversation.messages]
        row = _row(self, "conversation", self.conversation) | {"messages": messages}
        row["blame"] = self.blame and asdict(self.blame)
        return {name: value for name, value in row.items() if value or name not in _ONLY_IF_SET}


@dataclass(frozen=True, slots=True)
class Preference:
    """The better and the worse reply at a fork."""

    env: str
    task: str
    seed: int
    iteration: int
    pair: PreferencePair
    fork: int
    good_reward: float
    bad_reward: float
    format: int = FORMAT

    @property
    def id(self) -> str:
        replies = (
            part for reply in (self.pair.chosen, self.pair.rejected) for part in (reply.content, *_extras(reply))
        )
        return digest(self.env, self.task, self.iteration, identity(self.pair.prompt), *replies)

    def as_row(self) -> dict[str, Any]:
        pair = self.pair
        return _row(self, "pair", pair.prompt) | {
            "kind": "preference",
            "prompt": _unflagged(pair.prompt.messages),
            "chosen": _unflagged([pair.chosen]),
            "rejected": _unflagged([pair.rejected]),
        }
