"""Trees and their rows, packed for the page. Each is compressed apart, and unpacked only when it is chosen.

Where the trees exceed `--max-megabytes`, the iterations share the room, trees with revisions go first, and a note
counts those left out. The figures still cover them all. A row's conversation holds the replay's observations, which may
differ from the tree's. A repaired revision's recovery is not in the tree, so no good branch lights up for it.
"""

import base64
import gzip
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from agentr.chat.calls import to_json
from agentr.chat.messages import Call, Conversation, Message
from agentr.config import Splice
from agentr.revise.audit import Solver, StoredCut, solver_labels, value_class
from agentr.revise.evidence import ValueJudge
from agentr.revise.samples import Sample
from agentr.search.tree import Node, Tree
from agentr.store.run import Iteration
from agentr.store.samples import read_samples, read_verdict_texts
from agentr.store.trees import load_tree


class TreeSummary(NamedTuple):
    iteration: int
    env: str
    task: str
    nodes: int
    best: float
    revisions: int
    packed: str | None  # None if it did not fit on the page


@dataclass
class _Rows:
    """One task's rows. They repeat each other and the tree, so every text is kept once and named by its number."""

    texts: dict[str, int] = field(default_factory=dict)
    rows: list[tuple[dict[str, Any], StoredCut | None]] = field(default_factory=list)
    revisions: int = 0

    def text(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))

    def message(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": self.text(message.content)}
        if message.loss:
            fields["loss"] = True
        if message.reasoning:
            fields["reasoning"] = self.text(message.reasoning)
        if message.tool_calls:
            fields["calls"] = [self.text(_written(call)) for call in message.tool_calls]
        return fields

    def messages(self, conversation: Conversation) -> list[dict[str, Any]]:
        """Pack a conversation. The page shows its tools as its first message."""
        messages = list(conversation.messages)
        if conversation.tools:
            messages.insert(0, Message("tools", "\n".join(map(to_json, conversation.tools))))
        return list(map(self.message, messages))

    def add(self, sample: Sample) -> None:
        row = sample.as_row() | {"messages": self.messages(sample.conversation)}
        row.pop("tools", None)
        self.rows.append((row, StoredCut.of(sample)))
        self.revisions += sample.kind == "revision"


def _written(call: Call) -> str:
    return f"{call.name}({to_json(call.arguments)})"


def pack_trees(
    iteration: Iteration, settings: Splice, solvers: Mapping[str, Solver | None], room: int, notes: list[str]
) -> list[TreeSummary]:
    """Summarise every tree. As many as fit in `room` bytes are packed, those with revisions first."""
    paths = iteration.tree_paths()
    if not paths:
        return []
    tasks: dict[tuple[str, str], _Rows] = defaultdict(_Rows)
    if iteration.samples.exists():
        for sample in read_samples(iteration.samples):
            tasks[sample.env, sample.task].add(sample)
    revised = {iteration.tree_path(*task) for task, rows in tasks.items() if rows.revisions}
    summaries, smallest = [], 0
    for path in sorted(paths, key=lambda path: path not in revised):
        tree = load_tree(path)
        rows, packed = tasks.pop((tree.env, tree.task), _Rows()), None
        if room >= smallest:  # a full page is not worth packing for
            packed = _pack(tree, rows, read_verdict_texts(iteration, path), settings, solvers.get(tree.env))
            smallest = min(smallest or len(packed), len(packed))
            if len(packed) > room:
                packed = None
            room -= len(packed or "")
        place = (iteration.number, tree.env, tree.task)
        summaries.append(TreeSummary(*place, len(tree.nodes), tree.best_outcome, rows.revisions, packed))
    orphans = sum(len(rows.rows) for rows in tasks.values())
    if orphans:
        notes.append(f"Rows of iteration {iteration.number} that have no tree, and are not shown: {orphans:,}.")
    return summaries


def _pack(
    tree: Tree, rows: _Rows, verdicts: Mapping[int, tuple[str, str]], settings: Splice, solver: Solver | None
) -> str:
    labels, evidence = solver_labels(tree, solver), ValueJudge(tree, settings)
    packed = {
        "opening": rows.messages(tree.opening),
        "nodes": [_node(node, rows, evidence, verdicts.get(node.id), labels.get(node)) for node in tree.nodes],
        "rows": [row | {"fits": _fits(tree, row["good_node"], cut)} for row, cut in rows.rows],
        "texts": list(rows.texts),
    }
    return base64.b64encode(gzip.compress(orjson.dumps(packed), compresslevel=6, mtime=0)).decode()


def _fits(tree: Tree, good_node: int | None, cut: StoredCut | None) -> bool:
    """Whether the row's paths can be shown in this tree."""
    if good_node is None:  # a guide played on, outside the tree
        return bool(cut and cut.bad_path(tree))
    return 0 < good_node < len(tree.nodes) and (cut is None or bool(cut.bad_path(tree)))


def _node(
    node: Node, rows: _Rows, evidence: ValueJudge, verdict: tuple[str, str] | None, label: str | None
) -> dict[str, Any]:
    turn = node.turn
    fields: dict[str, Any] = {"visits": node.visits, "value": round(node.value, 4)}
    if node.parent is None:
        return fields
    fields |= {
        "parent": node.parent.id,
        "reply": rows.message(Message("assistant", turn.reply, reasoning=turn.reasoning, tool_calls=turn.calls)),
        "results": [rows.text(result) for result in turn.results or (turn.observation,)],
    }
    if turn.action is not None:
        fields["action"] = rows.text(" ".join(map(_written, turn.calls)) or turn.action)
    optional = {
        "kind": "reflection" if turn.reflection else value_class(node, evidence),
        "reward": turn.reward or None,
        "ending": node.ending,
        "outcome": turn.outcome if node.finished else None,
        "verdict": verdict,
        "solver": label,
    }
    return fields | {name: value for name, value in optional.items() if value is not None}
