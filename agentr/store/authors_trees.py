"""The tree files of the Agent-R authors' code: nested nodes, each repeating the whole conversation.

- Their `value` is a sum over `visits`, so it becomes the node's total.
- `env_score` is the outcome. If any score in the import is above 1, all are divided by 100. A negative one becomes 0.
- A leaf with `is_terminal` is a finished episode. At the tree's deepest level it counts as ended by the turn cap,
  unless it has the full score or `disaster`. Any other leaf is counted as unfinished, and never paired. On a node with
  children, the flag is ignored.
- Siblings with the same action, observation and score become one node, with the first one's reply and the visits and
  children of all.

The reflection action is `reflect` where scores run to 100 or the label is `sciworld`, and `wait` otherwise. The files
do not mark refused actions, so `--judge value` rests on values alone, and a refused action on a good path can be
trained.
"""

import json
import math
import re
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, StrictBool, StrictInt, StrictStr, ValidationError

from agentr.chat.messages import Conversation, Message
from agentr.chat.turns import Turn
from agentr.errors import UsageError
from agentr.files import read_text, sanitize
from agentr.importers.fields import BadRow, SkippedRow, fields_of, shown
from agentr.importers.masks import untrained
from agentr.importers.messages import read_messages
from agentr.importers.ordering import alternating
from agentr.search.tree import Node, Tree
from agentr.types import Ending

MAX_TREE_BYTES = 1_000_000_000
MAX_DEPTH = 400  # steps; the paper's searches stop at 20
FULL_PERCENT = 100  # ScienceWorld's full score
_MAX_NUMBER = 1e15
_NO_TEXT = {"llm_response": "", "action": "", "obs": ""}  # the root is no step, whatever it holds
_Text = Annotated[StrictStr, AfterValidator(sanitize)]


class _Step(BaseModel):
    """One of their nodes, checked, and still on the file's own scale."""

    parent: int  # its place in `AuthorsTree.steps`
    depth: int
    reply: _Text = Field(alias="llm_response")
    action: _Text = ""
    observation: _Text = Field(alias="obs")
    score: float = Field(alias="env_score", ge=-_MAX_NUMBER, le=FULL_PERCENT)
    visits: float = Field(ge=0, le=_MAX_NUMBER)
    total: float = Field(alias="value", ge=-_MAX_NUMBER, le=_MAX_NUMBER)
    is_terminal: StrictBool | StrictInt
    disaster: StrictBool | StrictInt = False
    children: list[Any]

    @property
    def ended(self) -> bool:
        """They also mark a node as terminal once all its children are, so the mark ends an episode only on a leaf."""
        return bool(self.is_terminal) and not self.children and self.depth > 0


@dataclass(frozen=True)
class AuthorsTree:
    task: str
    opening: tuple[Message, ...]
    steps: list[_Step]  # the root first, and a parent before its children

    @property
    def top_score(self) -> float:
        return max(step.score for step in self.steps)


def read_authors_tree(path: Path, counts: Counter[str]) -> AuthorsTree:
    too_deep = f"{path} nests more than {MAX_DEPTH} steps deep, which is the limit. Leave this file out."
    try:
        # Python's json wrote the file, so it may hold Infinity or a lone surrogate, which orjson refuses.
        root = json.loads(read_text(path, MAX_TREE_BYTES))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Leave this file out.") from error
    except RecursionError:
        raise UsageError(too_deep) from None
    except ValueError:
        raise UsageError(f"{path} holds a number that is too long. Leave this file out.") from None
    if isinstance(root, dict) and "format" in root and "nodes" in root:
        raise UsageError(f"{path} is already one of this tool's trees. Splice the run that holds it.")
    steps: list[_Step] = []
    waiting: deque[tuple[Any, int, int, str]] = deque([(root, 0, 0, "root")])
    place = "root"
    try:
        opening = _opening(fields_of(root, "a tree"), counts)
        while waiting:
            value, parent, depth, place = waiting.popleft()
            if depth > MAX_DEPTH:
                raise UsageError(too_deep)
            step = _step(fields_of(value, "a node"), parent, depth)
            for index, child in enumerate(step.children):
                waiting.append((child, len(steps), depth + 1, f"{place}.{index}"))
            steps.append(step)
    except (BadRow, SkippedRow) as problem:
        raise UsageError(
            f"{path}, node {place}: {problem}. Give the search_results files that the authors' search writes."
        ) from None
    return AuthorsTree(sanitize(re.sub(r"(?i)^search_results_(?=.)", "", path.stem)), opening, steps)


def _opening(root: dict[str, Any], counts: Counter[str]) -> tuple[Message, ...]:
    if not isinstance(root.get("state"), list):
        raise BadRow("state is missing, or is no list")
    state = untrained(read_messages(root["state"], "state", counts))
    messages = alternating(state, counts, tools=False)
    if not messages or messages[-1].role != "user":
        raise BadRow("state must end with the task, as a user message")
    return tuple(messages)


def _step(node: dict[str, Any], parent: int, depth: int) -> _Step:
    if depth == 0:
        node = node | _NO_TEXT
    try:
        return _Step.model_validate(node | {"parent": parent, "depth": depth})
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "missing":
            raise BadRow(f"{problem['loc'][0]} is missing") from None
        raise BadRow(f"{problem['loc'][0]} cannot be {shown(problem['input'])}") from None


def converted(source: AuthorsTree, env: str, full_score: float, reflection_action: str, counts: Counter[str]) -> Tree:
    """Build our tree, with outcomes from 0 to 1. `full_score` is 1 or 100, and the same for all trees of a search."""
    tree = Tree(env, source.task, 0, Conversation(source.opening), reflection_action)
    deepest = max(step.depth for step in source.steps)
    placed: list[Node] = []
    known: dict[tuple[object, ...], Node] = {}
    for step in source.steps:
        node = tree.root
        if step.depth:
            parent = placed[step.parent]
            # Siblings that did the same with the same result are one state. Apart, one could be "revised" to the other.
            state = (parent.id, step.action.strip() or step.reply, step.observation, step.score, step.ended)
            if state in known:
                counts["changed: duplicate sibling merged"] += 1
            else:
                known[state] = _add(tree, parent, step, full_score, deepest)
            node = known[state]
        if step.score < 0:
            counts["changed: negative score taken as 0"] += 1
        total = min(max(step.total / full_score, 0.0), step.visits)
        if not math.isclose(total, step.total / full_score):
            counts["changed: mean value brought into 0 to 1"] += 1
        node.visits += int(step.visits)
        node.total += total
        placed.append(node)
    return tree


def _add(tree: Tree, parent: Node, step: _Step, full_score: float, deepest: int) -> Node:
    outcome, action = max(step.score, 0.0) / full_score, step.action.strip()
    # The file does not say why an episode ended. Only the deepest level can be the turn cap.
    done = step.ended and (bool(step.disaster) or outcome == 1 or step.depth < deepest)
    turn = Turn(
        step.reply,
        action or None,
        step.observation,
        reward=outcome - parent.turn.outcome,
        done=done,
        valid=bool(action),
        reflection=action.rstrip(".").lower() == tree.reflection_action,
        outcome=outcome,
    )
    node = tree.add(parent, turn)
    if step.ended:
        node.ending = Ending.DONE if done else Ending.TURNS
    parent.expanded = True
    return node
