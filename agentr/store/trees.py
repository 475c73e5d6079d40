"""A tree's file: a flat list of nodes. A field at its default is left out."""

from pathlib import Path
from typing import Any

from agentr.chat.replies import format_reply
from agentr.envs.episode import REFLECTION_ANSWER
from agentr.errors import UsageError
from agentr.files import write_json
from agentr.search.tree import Node, Tree
from agentr.types import Ending, Message, Turn
from agentr.versions import FORMAT, is_damage, read_stored


def save_tree(tree: Tree, path: Path) -> None:
    form = tree.reflection_form
    write_json(
        path,
        {
            "format": FORMAT,
            "env": tree.env,
            "task": tree.task,
            "seed": tree.seed,
            "reflection_action": tree.reflection_action,
            **({"reflection_form": {"reply": form.reply, "from_tool": form.from_tool}} if form else {}),
            "opening": [{"role": message.role, "content": message.content} for message in tree.opening],
            "counts": tree.counts,
            "nodes": [_node_fields(node) for node in tree.nodes],
        },
    )


def _node_fields(node: Node) -> dict[str, Any]:
    turn = node.turn
    fields: dict[str, Any] = {}
    if node.parent is not None:
        fields["parent"] = node.parent.id
        if turn.action is None or turn.reply != format_reply(turn.action):
            fields["reply"] = turn.reply
        fields |= {"action": turn.action, "observation": turn.observation}
    optional = {
        "reward": turn.reward,
        "outcome": turn.outcome,
        "refused": not turn.valid,
        "reflection": turn.reflection,
        "from_tool": turn.from_tool,
        "recorded": turn.recorded,
        "ending": node.ending,
        "visits": node.visits,
        "total": node.total,
        "expanded": node.expanded,
    }
    return fields | {name: value for name, value in optional.items() if value}


def load_tree(path: Path) -> Tree:
    try:
        stored = read_stored(path)
        opening = tuple(Message(message["role"], message["content"]) for message in stored["opening"])
        tree = Tree(stored["env"], stored["task"], stored["seed"], opening, stored["reflection_action"])
        tree.counts = dict(stored["counts"])
        texts = [tree.env, tree.task, tree.reflection_action, *(text for message in opening for text in message[:2])]
        numbers = [tree.seed, *tree.counts.values()]
        if not (all(isinstance(text, str) for text in texts) and all(isinstance(number, int) for number in numbers)):
            raise TypeError("a field has the wrong type")
        if "reflection_form" in stored:
            usual = {"action": tree.reflection_action, "observation": REFLECTION_ANSWER, "reflection": True}
            tree.reflection_form = _turn(stored["reflection_form"] | usual)
        root, *rest = stored["nodes"]
        _restore(tree.root, root)
        for fields in rest:
            if not 0 <= fields["parent"] < len(tree.nodes):
                raise ValueError("a node comes before its parent")
            _restore(tree.add(tree.nodes[fields["parent"]], _turn(fields)), fields)
    except (UsageError, KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        if isinstance(error, UsageError) and not is_damage(error):
            raise
        reason = str(error).removesuffix(".") if isinstance(error, UsageError) else repr(error)
        raise UsageError(
            f"{path} is damaged ({reason}). Run the build-trees or self-train command again, which grows it anew."
        ) from error
    return tree


def _turn(fields: dict[str, Any]) -> Turn:
    action = fields["action"]
    reply = fields["reply"] if "reply" in fields else format_reply(action)
    recorded = fields.get("recorded", "")
    if not all(
        isinstance(text, str) for text in (reply, fields["observation"], recorded, "" if action is None else action)
    ):
        raise TypeError("a turn holds something that is not text")
    return Turn(
        reply,
        action,
        fields["observation"],
        reward=float(fields.get("reward", 0)),
        done=fields.get("ending") == Ending.DONE,
        valid=not fields.get("refused"),
        reflection=bool(fields.get("reflection")),
        outcome=float(fields.get("outcome", 0)),
        from_tool=bool(fields.get("from_tool")),
        recorded=recorded,
    )


def _restore(node: Node, fields: dict[str, Any]) -> None:
    node.visits = int(fields.get("visits", 0))
    node.total = float(fields.get("total", 0))
    node.expanded = bool(fields.get("expanded"))
    node.ending = Ending(fields["ending"]) if "ending" in fields else None
