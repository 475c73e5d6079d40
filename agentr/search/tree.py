"""A trajectory tree: plain data. Each node holds only its own turn."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from agentr.chat.messages import Conversation
from agentr.chat.turns import Turn
from agentr.trajectory import Trajectory
from agentr.types import Ending, Task

_NO_TURN = Turn("", None, "")


class Comparison(NamedTuple):
    """A step, held against the actor's other replies at the same state."""

    before: float  # the chance of success after those, on average
    after: float  # and after the step
    rollouts: int  # behind both figures
    error: float  # the standard error of their difference

    @property
    def drop(self) -> float:
        return self.before - self.after

    @property
    def z(self) -> float:
        return self.drop / self.error if self.error else 0.0


@dataclass(eq=False, slots=True)
class Node:
    turn: Turn = _NO_TURN
    parent: "Node | None" = field(default=None, repr=False)
    id: int = 0  # its place in `Tree.nodes`; a parent comes before its children
    depth: int = 0
    children: list["Node"] = field(default_factory=list, repr=False)
    visits: int = 0
    total: float = 0.0
    ending: Ending | None = None
    expanded: bool = False
    draws: int = 0  # how often the actor chose this step
    replayed: tuple[float, ...] = ()  # the outcomes of further plays of the path that ends here
    trial: Comparison | None = None  # on rollouts that were played to test this step, and had no part in choosing it

    @property
    def mean_outcome(self) -> float:
        return (self.turn.outcome + sum(self.replayed)) / (1 + len(self.replayed))

    @property
    def value(self) -> float:
        """The mean outcome of the rollouts through this node."""
        return self.total / self.visits if self.visits else 0.0

    @property
    def finished(self) -> bool:
        """Whether an episode ended here with an outcome that can be compared with others."""
        return self.ending in (Ending.DONE, Ending.TURNS)

    def record(self, rollouts: int) -> None:
        """Count rollouts that ended here, in this node and in all above it."""
        for node in self.lineage():
            node.visits += rollouts
            node.total += rollouts * self.turn.outcome

    def lineage(self) -> Iterator["Node"]:
        """This node, then its ancestors up to the root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def path(self) -> list["Node"]:
        """The steps from the start to here. The root is not a step."""
        return list(self.lineage())[-2::-1]

    def turns(self) -> list[Turn]:
        return [node.turn for node in self.path()]


@dataclass(eq=False)
class Tree:
    env: str
    task: str
    seed: int  # the environment's seed
    opening: Conversation  # the instructions, the tools and the first observation
    reflection_action: str = "wait"
    nodes: list[Node] = field(default_factory=lambda: [Node()])
    counts: dict[str, int] = field(default_factory=dict)  # what the search used, and what it cut
    reflection_form: Turn | None = None  # a reflection in the environment's own reply grammar, if it has one
    inline_reflections: bool = False  # its environment wants no reflection as a turn of its own
    tool_protocol: str = ""  # the value of `sampling.tools` that its tools were shown by, if it has any

    @property
    def root(self) -> Node:
        return self.nodes[0]

    @property
    def simulations(self) -> int:
        return self.counts.get("simulations", 0)

    @property
    def best_outcome(self) -> float:
        return max((node.turn.outcome for node in self.nodes if node.finished), default=0.0)

    def leaves(self) -> list[Node]:
        """The last step of each path."""
        return [node for node in self.nodes[1:] if not node.children]

    def trajectory(self, node: Node) -> Trajectory:
        """The path from the start to `node`."""
        turns = tuple(node.turns())
        return Trajectory(Task(self.env, self.task), self.seed, self.opening, turns, node.turn.outcome, node.ending)

    def add(self, parent: Node, turn: Turn) -> Node:
        node = Node(turn, parent, len(self.nodes), parent.depth + 1)
        parent.children.append(node)
        self.nodes.append(node)
        return node

    def truncate(self, size: int) -> None:
        """Drop every node but the first `size`."""
        while len(self.nodes) > size:
            parent = self.nodes.pop().parent
            assert parent is not None
            parent.children.pop()
