"""Rows as the Agent-R authors' code writes them. They hold both whole paths, which only the tree has."""

from collections import Counter
from functools import lru_cache

from agentr.chat.messages import Conversation, Message
from agentr.chat.turns import conversation, transcript
from agentr.errors import UsageError
from agentr.export.layouts import ExportRow, Unfit, plain
from agentr.export.text import DEFUSED, defuse, defused, reasoning_as_text, tools_as_text
from agentr.revise.samples import Sample
from agentr.search.tree import Node, Tree
from agentr.store.run import Iteration
from agentr.store.samples import read_splice_report, read_verdict_texts
from agentr.store.trees import load_tree


class AuthorsRows:
    def __init__(self) -> None:
        self._tree = lru_cache(maxsize=4)(load_tree)  # a task's rows are stored together
        self._verdicts = lru_cache(maxsize=4)(read_verdict_texts)
        self._report = lru_cache(maxsize=4)(read_splice_report)

    def row(self, iteration: Iteration, sample: Sample, changed: Counter[str]) -> ExportRow:
        path = iteration.tree_path(sample.env, sample.task)
        if sample.kind == "verdict":
            raise Unfit(f"{sample.kind} rows have no place in this format")
        if sample.guide:
            raise Unfit("guided rows have no good path in their tree")
        if sample.relabelled_from:
            raise Unfit("relabelled rows have no good path in their tree")
        if not path.exists():
            raise Unfit("tree is missing")
        tree = self._tree(path)
        named = [sample.good_node]
        if sample.kind == "revision":
            named.append(sample.bad_node)
        for node in named:
            if node is None or not 0 < node < len(tree.nodes):
                raise UsageError(f"{iteration.samples} names a node that {path} lacks. Run agentr splice again.")
        good = tree.nodes[sample.good_node or 0]
        judge = sample.judge or self._report(iteration).get("settings", {}).get("judge")
        row = {"task_num": sample.task, "revise": judge != "end", "revise_log": _training_log(sample, good, changed)}
        if sample.kind != "revision":  # a correction is a good path, trained from its better reply on
            return row
        bad = tree.nodes[sample.bad_node or 0]
        verdicts = self._verdicts(iteration, path) if judge == "actor" else {}
        return row | {
            "task_description": defuse(tree.opening.messages[-1].content, changed),
            "high_log": _whole_path(tree, good, changed),
            "low_log": _whole_path(tree, bad, changed),
            "revise_feedback": _feedback(bad.path()[sample.fork :], verdicts, changed),
        }


def _as_text(whole: Conversation, changed: Counter[str]) -> tuple[Message, ...]:
    return reasoning_as_text(tools_as_text(defused(whole, changed), changed), changed).messages


def _whole_path(tree: Tree, leaf: Node, changed: Counter[str]) -> list[ExportRow]:
    notes: Counter[str] = Counter()
    messages = _as_text(transcript(tree.opening, leaf.turns()), notes)
    changed[DEFUSED] += notes[DEFUSED]  # the other changes count once for a row, with its training log
    return plain(messages)


def _training_log(sample: Sample, good: Node, changed: Counter[str]) -> list[ExportRow]:
    whole = sample.conversation
    reply, *observations = conversation(whole.before(0), [good.turn]).messages
    if sample.replay != "repaired" and whole.messages[-1].content == reply.content:
        whole = whole.followed_by(*observations)
    else:
        changed["no last observation, as the row does not end where the good path does"] += 1
    messages = _as_text(whole, changed)
    log = plain(messages)
    for entry, message in zip(log, messages, strict=True):
        if message.role == "assistant":
            entry["loss"] = message.loss
    return log


def _feedback(steps: list[Node], verdicts: dict[int, tuple[str, str]], changed: Counter[str]) -> list[ExportRow]:
    feedback = []
    for step in (step for step in steps if step.id in verdicts):
        label, reason = verdicts[step.id]
        judgement = label.capitalize()
        text = reason if label == "unparsed" else f"{reason}\nJudgement: {judgement}".lstrip()
        entry = {"action": step.turn.action or "", "obs": step.turn.observation, "revision_feedback": text}
        feedback.append({name: defuse(value, changed) for name, value in entry.items()} | {"judgement": judgement})
        if label == "bad":
            break
    return feedback
