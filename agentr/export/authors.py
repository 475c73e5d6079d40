"""Rows as the Agent-R authors' code writes them. They hold both whole paths, which only the tree has."""

from functools import lru_cache

from agentr.chat.text_protocol import spelled_out
from agentr.chat.turns import conversation
from agentr.critique.samples import Sample
from agentr.errors import UsageError
from agentr.export.controls import defuse, defused
from agentr.export.layouts import SPELLED_OUT, Row, plain
from agentr.export.tally import Tally
from agentr.search.tree import Node, Tree
from agentr.store.run import Iteration
from agentr.store.samples import read_splice_report, read_verdict_texts
from agentr.store.trees import load_tree


class AuthorsRows:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._tree = lru_cache(maxsize=4)(load_tree)  # a task's rows are stored together
        self._verdicts = lru_cache(maxsize=4)(read_verdict_texts)
        self._report = lru_cache(maxsize=4)(read_splice_report)

    def row(self, iteration: Iteration, sample: Sample) -> Row | None:
        path = iteration.tree_path(sample.env, sample.task)
        if sample.kind == "verdict" or not path.exists():
            reason = "verdict rows have no place in this format" if sample.kind == "verdict" else "tree is missing"
            self._tally.dropped[reason] += 1
            return None
        tree = self._tree(path)
        for node in (sample.good_node, sample.bad_node) if sample.kind == "revision" else (sample.good_node,):
            if node is None or not 0 < node < len(tree.nodes):
                raise UsageError(f"{iteration.samples} names a node that {path} lacks. Run agentr splice again.")
        good = tree.nodes[sample.good_node or 0]
        judge = sample.judge or self._report(iteration).get("settings", {}).get("judge")
        row = {"task_num": sample.task, "revise": judge != "end", "revise_log": self._training_log(sample, good)}
        if sample.kind == "good":
            return row
        bad = tree.nodes[sample.bad_node or 0]
        verdicts = self._verdicts(iteration, path) if judge == "actor" else {}
        return row | {
            "task_description": self._text(tree.opening.messages[-1].content),
            "high_log": self._whole_path(tree, good),
            "low_log": self._whole_path(tree, bad),
            "revise_feedback": self._feedback(bad.path()[sample.fork :], verdicts),
        }

    def _text(self, text: str) -> str:
        return defuse(text, self._tally.changed)

    def _whole_path(self, tree: Tree, leaf: Node) -> list[Row]:
        return plain(defused(spelled_out(conversation(tree.opening, leaf.turns())).messages, self._tally.changed))

    def _training_log(self, sample: Sample, good: Node) -> list[Row]:
        messages = list(spelled_out(sample.conversation).messages)
        if sample.replay != "repaired" and messages[-1].content == good.turn.reply:
            messages.append(spelled_out(conversation(sample.conversation.before(1), [good.turn])).messages[-1])
        else:
            self._tally.changed["no last observation, as the row does not end where the good path does"] += 1
        if sample.conversation.tools:
            self._tally.changed[SPELLED_OUT] += 1
        return [
            {"role": role, "content": content} | ({"loss": loss} if role == "assistant" else {})
            for role, content, loss, *_ in defused(messages, self._tally.changed)
        ]

    def _feedback(self, steps: list[Node], verdicts: dict[int, tuple[str, str]]) -> list[Row]:
        feedback = []
        for step in (step for step in steps if step.id in verdicts):
            label, reason = verdicts[step.id]
            judgement = label.capitalize()
            text = reason if label == "unparsed" else f"{reason}\nJudgement: {judgement}".lstrip()
            entry = {"action": step.turn.action or "", "obs": step.turn.observation, "revision_feedback": text}
            feedback.append({name: self._text(value) for name, value in entry.items()} | {"judgement": judgement})
            if label == "bad":
                break
        return feedback
