"""Turn an iteration's trees into samples.jsonl and preferences.jsonl."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from agentr.chat.verdicts import QUESTION
from agentr.concurrency import rarer_collections
from agentr.config import Splice, scheduled
from agentr.config.specs import SpliceSpec
from agentr.envs.contract import Hooks
from agentr.envs.episode import Episode
from agentr.envs.labels import step_labeller
from agentr.errors import ReplayMismatch, UsageError
from agentr.files import json_line, staged
from agentr.revise.evidence import ValueJudge
from agentr.revise.guidance import Expert, Guide, Teacher
from agentr.revise.judges import OVERFLOWED, ActorJudge, EndJudge, Judge
from agentr.revise.like_steps import LikeSteps
from agentr.revise.measured import MeasuredJudge, flagged_steps
from agentr.revise.patterns import Patterns
from agentr.revise.replay import Repair
from agentr.revise.splicer import Splicer, TreeRows
from agentr.revise.tree_rows import tree_rows
from agentr.runtime.environments import Environments, least_good, turn_limit
from agentr.runtime.policy import Model, Policy, open_beside
from agentr.runtime.recheck import source_digest
from agentr.runtime.roles import checked_teacher
from agentr.runtime.tasks import require_no_failures
from agentr.search.tree import Tree
from agentr.seeds import digest
from agentr.stages.splice_advice import warn_of_result
from agentr.store.adapters import weights_digest
from agentr.store.results import SpliceResult, read_splice_result, write_result
from agentr.store.run import Iteration
from agentr.store.trees import load_tree
from agentr.store.verdicts import load_verdicts, save_verdicts
from agentr.types import Task

log = logging.getLogger(__name__)
_ALWAYS_REPORTED = (
    "revision", "correction", "good", "verdict", "preference", "pairs", "cuts_found", "cuts_by_value", "judge_calls",
    "unfinished_paths",
)  # fmt: skip


async def splice(actor: Model, folder: Iteration, envs: Environments, spec: SpliceSpec) -> SpliceResult:
    """Splice the folder's trees, unless the stored samples came from these very trees and settings."""
    started = time.monotonic()
    if not folder.tree_paths():
        raise UsageError(f"{folder.trees} holds no trees. Run agentr build-trees first.")
    origin = _origin(actor, folder, envs, spec)
    if folder.splice_report.exists() and folder.samples.exists() and folder.preferences.exists():
        stored = read_splice_result(folder)
        if origin.items() <= stored.as_json().items() and not stored.failed_tasks:
            return replace(stored, judge_calls=0)
    alpha = scheduled(spec.splice.alpha, folder.number)
    with rarer_collections():  # it reads every tree
        job = _SpliceJob(actor, folder, envs, spec)
    failures = await job.run()
    figures = job.tally.figures() | {"alpha": alpha, "failed_tasks": len(failures)}
    result = SpliceResult.of({**figures, "failures": failures[:1], **origin})
    write_result(folder.splice_report, result)
    folder.run.record_metrics(folder.number, "splice", figures | {"seconds": round(time.monotonic() - started, 1)})
    warn_of_result(result)
    return result


def _origin(actor: Model, folder: Iteration, envs: Environments, spec: SpliceSpec) -> dict[str, Any]:
    """Describe all that the rows are made from."""
    inputs: list[object] = [actor.spec.model, [source_digest(pool) for pool in envs.values()]]
    if spec.guide.source != "none":
        inputs += [spec.guide.source, spec.teacher and spec.teacher.model]
    if spec.asks_actor and actor.adapter:
        inputs.append(weights_digest(actor.adapter))
    settings = spec.splice.model_dump(mode="json")
    return {"settings": settings, "trees_digest": folder.trees_digest(), "inputs_digest": digest(*inputs)}


@dataclass
class _Tally:
    """The figures of splice.json, summed over the trees."""

    counts: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(_ALWAYS_REPORTED, 0)))
    dropped: Counter[str] = field(default_factory=Counter)
    verdicts: Counter[str] = field(default_factory=Counter)
    lengths: Counter[str] = field(default_factory=Counter)
    search: Counter[str] = field(default_factory=Counter)
    replay: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    best_outcome: float = 0.0

    def add_tree(self, tree: Tree) -> None:
        self.counts["trees"] += 1
        outcomes = {node.turn.outcome for node in tree.nodes if node.finished}
        self.counts["trees_with_one_outcome"] += len(outcomes) == 1
        self.search.update(tree.counts)
        self.best_outcome = max(self.best_outcome, tree.best_outcome)

    def add_rows(self, rows: TreeRows) -> None:
        self.counts.update(rows.counts, preference=len(rows.preferences))
        self.dropped += rows.dropped
        for row in rows.samples:
            self.counts[row.kind] += 1
            self.counts["cuts_found"] += bool(row.cut_found)
            if row.guide:
                self.counts[f"guided_{row.kind}"] += 1
            if row.cut is not None and row.fork is not None:
                self.lengths.update(from_start=row.cut, from_fork=row.cut - row.fork)

    def figures(self) -> dict[str, Any]:
        lengths = {name: total / self.counts["revision"] for name, total in self.lengths.items()}
        return {
            **self.counts,
            "dropped": dict(sorted(self.dropped.items())),
            "replay": {env: dict(counts) for env, counts in sorted(self.replay.items())},
            "verdicts": dict(sorted(self.verdicts.items())),
            "revision_length": lengths or None,
            "best_outcome": self.best_outcome,
            "share_without_action": self.search["replies_without_action"] / max(1, self.search["model_calls"]),
        }


class _SpliceJob:
    def __init__(self, actor: Model, folder: Iteration, envs: Environments, spec: SpliceSpec) -> None:
        self.tally = _Tally()
        self._actor = actor
        self._folder = folder
        self._envs = envs
        self._spec = spec
        self._judge = actor.policy
        self._teacher: Policy | None = None
        self._like_steps = LikeSteps()
        replayed = envs.items() if spec.splice.replay != "off" else ()
        self._patterns = {name: Patterns() for name, pool in replayed if pool.offers(Hooks.reached_tasks)}
        self._labeller = cache(lambda pool: step_labeller(pool.spec))
        self._paths: dict[Task, Path] = {}
        for path in folder.tree_paths():  # a damaged tree is found before any model loads
            tree = load_tree(path)
            self._paths[Task(tree.env, tree.task)] = path
            self.tally.add_tree(tree)
            if spec.splice.judge == "measured":
                self._like_steps.add(tree)
                if tree.env in self._patterns:
                    self._patterns[tree.env].add(tree, scheduled(self._settings(tree.env).alpha, folder.number))
            if spec.splice.drop_thoughts and tree.reflection_form:
                self.tally.counts["trees_keeping_thoughts"] += 1

    async def run(self) -> list[str]:
        """Load the models that are asked, replace the folder's rows, and return what went wrong."""
        spec, policy = self._spec, self._actor.policy
        async with AsyncExitStack() as models:
            if spec.judge:
                self._judge = await models.enter_async_context(open_beside(spec.judge, policy))
            if spec.guide.source == "teacher":
                self._teacher = await models.enter_async_context(open_beside(checked_teacher(spec.teacher), policy))
            if spec.asks_actor:
                await self._actor.load()
            policy.expect(len(self._paths))
            failures = await self._write_rows()
        if overflows := self.tally.counts["judge_overflows"]:
            remedy = self._judge.context_remedy
            log.warning("%d questions overflowed the judge's context, and are unanswered. %s", overflows, remedy)
        return failures

    async def _write_rows(self) -> list[str]:
        folder = self._folder
        with (
            staged(folder.samples) as samples_path,
            staged(folder.preferences) as preferences_path,
            samples_path.open("wb") as samples,
            preferences_path.open("wb") as preferences,
        ):

            def write(rows: TreeRows) -> None:
                samples.writelines(json_line(row.as_row()) for row in rows.samples)
                preferences.writelines(json_line(row.as_row()) for row in rows.preferences)
                self.tally.add_rows(rows)

            failures = await self._envs.runner.at(folder).run("splice", list(self._paths), self._rows_of, write)
            if len(failures) == len(self._paths):  # earlier samples are worth more than none
                require_no_failures({"failed_tasks": len(failures), "failures": failures[:1]}, folder.run)
            folder.splice_report.unlink(missing_ok=True)
        return failures

    async def _rows_of(self, task: Task) -> TreeRows:
        spec, tree = self._spec, load_tree(self._paths[task])
        start = await self._start(tree)
        splicer = Splicer(tree, self._settings(task.env), self._folder.number, self._envs.seed, start)
        repair = (
            Repair(partial(self._actor.policy.actor, task), spec.repair) if spec.splice.replay == "repair" else None
        )
        with self._judging(task, tree) as judge:
            guide = self._guide(task, start, judge) if start else None
            if spec.splice.judge == "measured":
                flagged = await flagged_steps(tree, judge, spec.splice.max_candidates) if spec.judge else ()
                judge = MeasuredJudge(tree, self._like_steps, splicer.alpha, flagged)
            rows = await tree_rows(splicer, judge, repair=repair, guide=guide, patterns=self._patterns.get(task.env))
        if start:
            self.tally.replay[task.env].update({"possible": 0, "repaired": 0, "dropped": 0, **rows.replay})
        return rows

    def _settings(self, env: str) -> Splice:
        settings = self._spec.splice
        if env not in self._envs:
            return settings
        return settings.model_copy(update={"alpha": [least_good(self._envs[env], alpha) for alpha in settings.alpha]})

    async def _start(self, tree: Tree) -> Episode | None:
        if self._spec.splice.replay == "off":
            return None
        start = await Episode.start_of(self._envs[tree.env], tree.trajectory(tree.nodes[-1]))
        if start is None:
            raise ReplayMismatch(
                "its instructions or first observation differ from the tree's. Restore the environment, make "
                "reset() depend on the task and seed alone, set repeatable = False on it, or splice with --replay off."
            )
        start.close()
        return start

    def _guide(self, task: Task, start: Episode, judge: Judge) -> Guide | None:
        if self._teacher:
            max_turns = turn_limit(start.pool, self._spec.eval)
            return Teacher(partial(self._teacher.actor, task), judge, max_turns, self.tally.counts)
        if self._spec.guide.source != "expert":
            return None
        has_expert = start.pool.offers(Hooks.expert)
        self.tally.counts["trees_without_expert"] += not has_expert
        return Expert(start, self._labeller(start.pool)) if has_expert else None

    @contextmanager
    def _judging(self, task: Task, tree: Tree) -> Iterator[Judge]:
        """Yield the judge that reads a step. Under `measured` it gives hints, and finds a teacher's place to start."""
        settings = self._spec.splice
        if settings.judge == "actor" or self._spec.judge:
            yield from self._asking_model(task, tree)
        elif settings.judge == "end":
            yield EndJudge()
        else:
            yield ValueJudge(tree, settings)

    def _asking_model(self, task: Task, tree: Tree) -> Iterator[Judge]:
        """Yield a model as the judge, with its stored verdicts. New ones are stored even if the task then fails."""
        settings, path = self._spec.splice, self._folder.verdicts / self._paths[task].name
        adapter = None if self._spec.judge else self._actor.adapter
        who = (self._judge.spec.model, adapter and weights_digest(adapter))
        key = digest(*who, QUESTION, settings.judge_max_tokens, self._paths[task].read_bytes())
        verdicts = load_verdicts(path, key)
        stored, asked = len(verdicts), self._judge.actor(task)
        try:
            yield ActorJudge(asked, tree, settings, verdicts)
            if asked.counts["context_overflows"] and not (stored or asked.counts["model_calls"]):
                raise self._judge.overflow("every question to the judge")
        finally:
            answered = {node: verdict for node, verdict in verdicts.items() if verdict is not OVERFLOWED}
            if len(answered) < len(verdicts):
                self.tally.counts["judge_overflows"] += len(verdicts) - len(answered)
            self.tally.counts["judge_calls"] += asked.counts["model_calls"]
            self.tally.verdicts.update(verdict.label for verdict in answered.values())
            if len(answered) > stored:
                save_verdicts(path, key, answered)
