"""Trees as GraphML, one file each, for Gephi, yEd, Cytoscape or networkx."""

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import networkx as nx

from agentr.chat.calls import to_json
from agentr.export.folder import file_digest
from agentr.export.request import Request
from agentr.export.selection import Source, refuse_unknown_envs
from agentr.export.sorted_set import SortedSet
from agentr.export.tally import Tally
from agentr.search.tree import Tree
from agentr.store.samples import read_verdict_texts
from agentr.store.trees import load_tree

_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def write_trees(folder: Path, sources: Sequence[Source], request: Request, tally: Tally) -> None:
    envs = set()
    stored = (
        (number, iteration, path)
        for number, source in enumerate(sources, 1)
        for iteration in source.iterations
        for path in iteration.tree_paths()
    )
    with closing(SortedSet()) as seen:
        for number, iteration, path in stored:
            tree = load_tree(path)
            envs.add(tree.env)
            if request.envs and tree.env not in request.envs:
                tally.filtered["--env"] += 1
            elif tree.best_outcome < (request.min_reward or 0):
                tally.filtered["--min-reward"] += 1
            elif not seen.add(f"{iteration.number} {file_digest(path)}"):
                tally.dropped["duplicate"] += 1
            else:
                parent = folder / iteration.folder.name
                if len(sources) > 1:
                    parent = folder / f"run-{number}" / iteration.folder.name
                parent.mkdir(parents=True, exist_ok=True)
                graph = _graph(tree, read_verdict_texts(iteration, path), tally)
                nx.write_graphml(graph, parent / f"{path.stem}.graphml")
                tally.written["tree", "train"] += 1
                tally.envs[tree.env] += 1
    refuse_unknown_envs(request, envs)


def _graph(tree: Tree, verdicts: dict[int, tuple[str, str]], tally: Tally) -> "nx.DiGraph[int]":
    def attributes(**values: Any) -> dict[str, Any]:
        """Leave out nulls, which GraphML lacks, and replace control characters, which XML cannot hold."""
        kept = {name: value for name, value in values.items() if value is not None}
        for name, value in kept.items():
            if isinstance(value, str):
                kept[name], replaced = _NOT_XML.subn("\ufffd", str(value))
                tally.changed["characters that XML forbids, replaced"] += replaced
        return kept

    graph: nx.DiGraph[int] = nx.DiGraph(**attributes(env=tree.env, task=tree.task, seed=tree.seed))
    opening = "\n\n".join(message.content for message in tree.opening.messages)
    if tree.opening.tools:
        opening = f"{to_json(tree.opening.tools)}\n\n{opening}"
    for node in tree.nodes:
        turn = node.turn
        verdict, reason = verdicts.get(node.id, (None, None))
        values = dict[str, Any](
            label=turn.action or "(no action)",
            action=turn.action,
            reply=turn.as_reply().whole,
            reasoning=turn.reasoning or None,
            observation=turn.observation,
            depth=node.depth,
            visits=node.visits,
            value=node.value,
            reward=turn.reward,
            outcome=turn.outcome,
            refused=not turn.valid,
            reflection=turn.reflection,
            ending=node.ending,
            verdict=verdict,
            verdict_reason=reason,
        )
        if turn.calls:
            values["calls"] = to_json([{"name": call.name, "arguments": call.arguments} for call in turn.calls])
            values["results"] = to_json(turn.results or [turn.observation])
        if node.parent is None:
            values |= {"label": tree.task, "observation": opening}
        graph.add_node(node.id, **attributes(**values))
        if node.parent:
            graph.add_edge(node.parent.id, node.id)
    return graph
