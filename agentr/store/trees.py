"""A tree's file: a flat list of nodes. A field at its default is left out.

A tree also holds its `reflection_action`, the `reflection_form` of an environment with its own reply grammar, and the
`tool_protocol` in which its tools were shown.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, TypeAdapter

from agentr.chat.turns import REFLECTION_ANSWER, Turn
from agentr.search.tree import Comparison, Node, Tree
from agentr.store.damage import Damaged, reading
from agentr.store.messages import Stored, StoredMessage, Tools, conversation_of, message_fields
from agentr.store.migrations import read_stored, write_stored
from agentr.store.turns import StoredTurn, turn_fields, without_empty
from agentr.types import Ending


def _comparison(fields: Any) -> Any:
    return tuple(fields.get(name) for name in Comparison._fields) if isinstance(fields, dict) else fields


class _Statistics(Stored):
    """The fields of `Node` that the search keeps. The root has no others."""

    ending: Ending | None = Field(default=None, strict=False)
    """The episode stopped here, by `done`, `turns` or `context`."""
    visits: int = 0
    """The rollouts through this step."""
    total: float = 0.0
    """The sum of their outcomes. The step's value is `total / visits`."""
    expanded: bool = False
    """The paper's search has drawn its replies here."""
    draws: NonNegativeInt = 0
    """How often the actor chose this step."""
    replayed: tuple[float, ...] = Field(default=(), strict=False)
    """The outcomes of further plays of the path that ends here."""
    trial: Annotated[Comparison, BeforeValidator(_comparison)] | None = None
    """`before`, `after` and `rollouts` as in a row's `blame`, and the difference's standard `error`."""

    def restore(self, node: Node) -> None:
        for name in _STATISTICS:
            setattr(node, name, getattr(self, name))


_STATISTICS = tuple(_Statistics.model_fields)


class _Step(_Statistics, StoredTurn):
    """The root, which comes first, has only the search's figures. A field that is zero, false or empty is left out."""

    parent: NonNegativeInt
    """The index of an earlier node."""


_STEPS = TypeAdapter(list[_Step])


class _ReflectionForm(Stored):
    reply: str
    from_tool: bool = False


class _Header(Stored):
    """The fields of `Tree` that are stored as they are."""

    env: str
    task: str
    seed: int
    reflection_action: str
    inline_reflections: bool = False
    tool_protocol: Literal["", "native", "text"] = ""
    counts: dict[str, int]


class _Tree(_Header):
    reflection_form: _ReflectionForm | None = None
    tools: Tools = Field(default_factory=list)
    opening: list[StoredMessage] = Field(min_length=1)
    nodes: list[dict[str, Any]] = Field(min_length=1)  # the root, then the steps

    def tree(self) -> Tree:
        header = {name: getattr(self, name) for name in _Header.model_fields}
        tree = Tree(opening=conversation_of(self.opening, self.tools), **header)
        if self.reflection_form:
            form = dict(self.reflection_form)
            tree.reflection_form = Turn(
                action=self.reflection_action, observation=REFLECTION_ANSWER, reflection=True, **form
            )
        _Statistics.model_validate(self.nodes[0]).restore(tree.root)
        for step in _STEPS.validate_python(self.nodes[1:]):
            if step.parent >= len(tree.nodes):
                raise ValueError("a node comes before its parent")
            turn = step.turn(tree.opening, ended=step.ending is Ending.DONE)
            step.restore(tree.add(tree.nodes[step.parent], turn))
        return tree


def load_tree(path: Path) -> Tree:
    with reading(path, "Run the build-trees or self-train command again, which grows it anew."):
        return _Tree.model_validate(read_stored(path)).tree()


def whole_tree(path: Path) -> Tree | None:
    """Load a tree, or return None if its file is absent or damaged."""
    try:
        return load_tree(path)
    except Damaged:
        return None


def save_tree(tree: Tree, path: Path) -> None:
    form = tree.reflection_form
    optional = {
        "reflection_form": form and {"reply": form.reply, "from_tool": form.from_tool},
        "tools": list(tree.opening.tools),
    }
    stored = _Header.model_validate(tree, from_attributes=True).model_dump(exclude_defaults=True)
    stored |= without_empty(optional)
    stored["opening"] = list(map(message_fields, tree.opening.messages))
    stored["nodes"] = [_node_fields(node, tree) for node in tree.nodes]
    write_stored(path, stored)


def _node_fields(node: Node, tree: Tree) -> dict[str, Any]:
    statistics = without_empty({name: getattr(node, name) for name in _STATISTICS})
    if node.trial:
        statistics["trial"] = node.trial._asdict()
    if node.parent is None:
        return statistics
    turn = turn_fields(node.turn, tree.opening)
    turn.pop("done", None)  # `ending` says it
    return {"parent": node.parent.id, **turn, **statistics}
