"""A tree's file: a flat list of nodes. A field at its default is left out.

docs/runs.md describes the usual fields. A tree also holds its `reflection_action`, the `reflection_form` of an
environment with its own reply grammar, and the `tool_protocol` in which its tools were shown.

A node has `from_tool` if its reply's text holds a call, so that the observation is a result. `recorded` is what an
unrepeatable tool or another model returned. `prompt` is the next prompt of an agent's program, where that did not
extend this turn: `kept` messages of the opening, then `messages`, and `tools` if they changed.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import format_reply
from agentr.chat.turns import REFLECTION_ANSWER, Turn
from agentr.errors import UsageError
from agentr.files import write_json
from agentr.search.tree import Node, Tree
from agentr.store.damage import is_damage
from agentr.store.messages import Stored, StoredCall, StoredMessage, Tools, first_problem
from agentr.store.migrations import read_stored
from agentr.types import FORMAT, Ending


class _Root(Stored):
    ending: Literal["done", "turns", "context"] | None = None
    visits: int = 0
    total: float = 0.0
    expanded: bool = False

    def restore(self, node: Node) -> None:
        node.visits, node.total, node.expanded = self.visits, self.total, self.expanded
        node.ending = Ending(self.ending) if self.ending else None


class _Prompt(Stored):
    """A prompt that does not extend its turn. It begins with `kept` messages of the opening."""

    kept: Annotated[int, Field(ge=0)]
    messages: list[StoredMessage]
    tools: Tools | None = None  # absent where they are the opening's

    def conversation(self, opening: Conversation) -> Conversation:
        messages = (*opening.messages[: self.kept], *(message.message() for message in self.messages))
        if not messages:
            raise ValueError("a node's prompt is empty")
        return Conversation(messages, opening.tools if self.tools is None else tuple(self.tools))


class _Step(_Root):
    parent: Annotated[int, Field(ge=0)]
    reply: str | None = None  # absent where it is just `Action: ...`
    action: str | None
    observation: str
    reasoning_content: str = ""
    tool_calls: list[StoredCall] = Field(default_factory=list)
    results: list[str] = Field(default_factory=list)
    reward: float = 0.0
    outcome: float = 0.0
    refused: bool = False
    reflection: bool = False
    from_tool: bool = False
    recorded: str = ""
    prompt: _Prompt | None = None

    def turn(self, opening: Conversation) -> Turn:
        if self.reply is None and self.action is None:
            raise ValueError("a node has neither a reply nor an action")
        if self.tool_calls and len(self.tool_calls) != (len(self.results) or 1):
            raise ValueError("a node lacks a result for each of its calls")
        return Turn(
            format_reply(self.action or "") if self.reply is None else self.reply,
            self.action,
            self.observation,
            reward=self.reward,
            done=self.ending == "done",
            valid=not self.refused,
            reflection=self.reflection,
            outcome=self.outcome,
            from_tool=self.from_tool,
            recorded=self.recorded,
            reasoning=self.reasoning_content,
            calls=tuple(call.call() for call in self.tool_calls),
            results=tuple(self.results),
            prompt=self.prompt.conversation(opening) if self.prompt else None,
        )


class _ReflectionForm(Stored):
    reply: str
    from_tool: bool = False


class _Tree(Stored):
    env: str
    task: str
    seed: int
    reflection_action: str
    reflection_form: _ReflectionForm | None = None
    inline_reflections: bool = False
    tools: Tools = Field(default_factory=list)
    tool_protocol: Literal["", "native", "text", "verbatim"] = ""
    opening: Annotated[list[StoredMessage], Field(min_length=1)]
    counts: dict[str, int]
    nodes: Annotated[list[dict[str, Any]], Field(min_length=1)]  # the root, then the steps

    def tree(self) -> Tree:
        opening = Conversation(tuple(message.message() for message in self.opening), tuple(self.tools))
        tree = Tree(self.env, self.task, self.seed, opening, self.reflection_action, counts=self.counts)
        tree.tool_protocol, tree.inline_reflections = self.tool_protocol, self.inline_reflections
        if form := self.reflection_form:
            action = self.reflection_action
            tree.reflection_form = Turn(
                form.reply, action, REFLECTION_ANSWER, reflection=True, from_tool=form.from_tool
            )
        _Root.model_validate(self.nodes[0]).restore(tree.root)
        for step in map(_Step.model_validate, self.nodes[1:]):
            if step.parent >= len(tree.nodes):
                raise ValueError("a node comes before its parent")
            step.restore(tree.add(tree.nodes[step.parent], step.turn(opening)))
        return tree


def load_tree(path: Path) -> Tree:
    try:
        return _Tree.model_validate(read_stored(path)).tree()
    except (UsageError, ValueError) as error:
        if isinstance(error, UsageError) and not is_damage(error):
            raise
        reason = first_problem(error) if isinstance(error, ValidationError) else str(error).removesuffix(".")
        raise UsageError(
            f"{path} is damaged ({reason}). Run the build-trees or self-train command again, which grows it anew."
        ) from error


def save_tree(tree: Tree, path: Path) -> None:
    form = tree.reflection_form
    optional = {
        "reflection_form": form and {"reply": form.reply, "from_tool": form.from_tool},
        "inline_reflections": tree.inline_reflections,
        "tools": list(tree.opening.tools),
        "tool_protocol": tree.tool_protocol,
    }
    write_json(
        path,
        {
            "format": FORMAT,
            "env": tree.env,
            "task": tree.task,
            "seed": tree.seed,
            "reflection_action": tree.reflection_action,
            **{name: value for name, value in optional.items() if value},
            "opening": list(map(_message_fields, tree.opening.messages)),
            "counts": tree.counts,
            "nodes": [_node_fields(node, tree.opening) for node in tree.nodes],
        },
    )


def _message_fields(message: Message) -> dict[str, Any]:
    return {name: value for name, value in message.as_dict().items() if name != "loss"}


def _prompt_fields(prompt: Conversation, opening: Conversation) -> dict[str, Any]:
    pairs = list(zip(prompt.messages, opening.messages, strict=False))
    kept = next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
    tools = {} if prompt.tools == opening.tools else {"tools": list(prompt.tools)}
    return {"kept": kept, "messages": list(map(_message_fields, prompt.messages[kept:])), **tools}


def _node_fields(node: Node, opening: Conversation) -> dict[str, Any]:
    turn = node.turn
    fields: dict[str, Any] = {}
    if node.parent is not None:
        fields["parent"] = node.parent.id
        if turn.action is None or turn.reply != format_reply(turn.action):
            fields["reply"] = turn.reply
        fields |= {"action": turn.action, "observation": turn.observation}
    optional = {
        "reasoning_content": turn.reasoning,
        "tool_calls": [{"function": call.as_dict()["function"]} for call in turn.calls],
        "results": list(turn.results),
        "reward": turn.reward,
        "outcome": turn.outcome,
        "refused": not turn.valid,
        "reflection": turn.reflection,
        "from_tool": turn.from_tool,
        "recorded": turn.recorded,
        "prompt": turn.prompt and _prompt_fields(turn.prompt, opening),
        "ending": node.ending,
        "visits": node.visits,
        "total": node.total,
        "expanded": node.expanded,
    }
    return fields | {name: value for name, value in optional.items() if value}
