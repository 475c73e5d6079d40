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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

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


class _Step(NamedTuple):
    """One of their nodes, checked, and still on the file's own scale."""

    parent: int  # its place in `AuthorsTree.steps`
    depth: int
    reply: str
    action: str | None
    observation: str
    score: float
    visits: int
    total: float  # they call this sum `value`
    ended: bool
    disaster: bool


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
            node = fields_of(value, "a node")
            children = _field(node, "children", list)
            waiting += ((child, len(steps), depth + 1, f"{place}.{index}") for index, child in enumerate(children))
            steps.append(_step(node, parent, depth))
    except (BadRow, SkippedRow) as problem:
        raise UsageError(
            f"{path}, node {place}: {problem}. Give the search_results files that the authors' search writes."
        ) from None
    return AuthorsTree(sanitize(re.sub(r"(?i)^search_results_(?=.)", "", path.stem)), opening, steps)


def _opening(root: dict[str, Any], counts: Counter[str]) -> tuple[Message, ...]:
    state = untrained(read_messages(_field(root, "state", list), "state", counts))
    messages = alternating(state, counts, tools=False)
    if not messages or messages[-1].role != "user":
        raise BadRow("state must end with the task, as a user message")
    return tuple(messages)


def _field(node: dict[str, Any], key: str, kind: Any) -> Any:
    if key not in node:
        raise BadRow(f"{key} is missing")
    if not isinstance(node[key], kind):
        raise BadRow(f"{key} cannot be {shown(node[key])}")
    return node[key]


def _number(node: dict[str, Any], key: str, low: float = -_MAX_NUMBER, high: float = _MAX_NUMBER) -> float:
    number = _field(node, key, int | float)
    if not low <= number <= high:
        raise BadRow(f"{key} cannot be {shown(number)}")
    return float(number)


def _step(node: dict[str, Any], parent: int, depth: int) -> _Step:
    node = {"action": "", "disaster": False} | node
    reply, action, observation = (
        sanitize(_field(node, key, str)) if depth else "" for key in ("llm_response", "action", "obs")
    )
    # They also mark a node as terminal once all its children are, so the mark ends an episode only on a leaf.
    ended = bool(_field(node, "is_terminal", int)) and not node["children"] and depth > 0
    score = _number(node, "env_score", high=FULL_PERCENT)
    visits, total = int(_number(node, "visits", low=0)), _number(node, "value")
    disaster = bool(_field(node, "disaster", int))
    return _Step(parent, depth, reply, action.strip() or None, observation, score, visits, total, ended, disaster)


def converted(source: AuthorsTree, env: str, full_score: float, reflection_action: str, counts: Counter[str]) -> Tree:
    """Our tree, with outcomes from 0 to 1. `full_score` is 1 or 100, and the same for all trees of a search."""
    tree = Tree(env, source.task, 0, Conversation(source.opening), reflection_action)
    deepest = max(step.depth for step in source.steps)
    placed: list[Node] = []
    known: dict[tuple[object, ...], Node] = {}
    for step in source.steps:
        node = tree.root
        if step.depth:
            parent = placed[step.parent]
            # Siblings that did the same with the same result are one state. Apart, one could be "revised" to the other.
            state = (parent.id, step.action or step.reply, step.observation, step.score, step.ended)
            if state in known:
                counts["changed: duplicate sibling merged"] += 1
            else:
                known[state] = _add(tree, parent, step, full_score, deepest)
            node = known[state]
        if step.score < 0:
            counts["changed: negative score taken as 0"] += 1
        total = min(max(step.total / full_score, 0.0), float(step.visits))
        if not math.isclose(total, step.total / full_score):
            counts["changed: mean value brought into 0 to 1"] += 1
        node.visits += step.visits
        node.total += total
        placed.append(node)
    return tree


def _add(tree: Tree, parent: Node, step: _Step, full_score: float, deepest: int) -> Node:
    outcome = max(step.score, 0.0) / full_score
    turn = Turn(
        step.reply,
        step.action,
        step.observation,
        reward=outcome - parent.turn.outcome,
        valid=step.action is not None,
        reflection=(step.action or "").rstrip(".").lower() == tree.reflection_action,
        outcome=outcome,
    )
    # The file does not say why an episode ended. Only the deepest level can be the turn cap.
    done = step.ended and (step.disaster or outcome == 1 or step.depth < deepest)
    node = tree.add(parent, replace(turn, done=done))
    node.ending = Ending.DONE if done else Ending.TURNS if step.ended else None
    parent.expanded = True
    return node
