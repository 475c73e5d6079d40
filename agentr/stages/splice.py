"""Turn an iteration's trees into samples.jsonl and preferences.jsonl."""

import logging
import time
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from agentr.chat.verdicts import QUESTION
from agentr.config import ModelSpec, Settings, scheduled
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.rubric import has_rubric
from agentr.errors import NothingToTrain, ReplayMismatch, UsageError
from agentr.files import json_line, staged
from agentr.revise.evidence import Evidence
from agentr.revise.guidance import Expert, Guide, Teacher
from agentr.revise.judges import OVERFLOWED, ActorJudge, EndJudge, Judge, ValueJudge
from agentr.revise.tree_rows import TreeRows, TreeSplicer
from agentr.runtime.adapters import adapter_before
from agentr.runtime.environments import Environments, turn_limit
from agentr.runtime.policy import Policy, open_beside, open_policy
from agentr.runtime.recheck import source_digest
from agentr.runtime.roles import checked_judge, checked_teacher
from agentr.runtime.tasks import require_no_failures
from agentr.search.tree import Tree
from agentr.seeds import digest
from agentr.store.adapters import weights_digest
from agentr.store.results import SpliceResult, read_splice_result, write_result
from agentr.store.run import Iteration
from agentr.store.trees import load_tree
from agentr.store.verdicts import load_verdicts, save_verdicts
from agentr.types import Task
from agentr.versions import FORMAT

log = logging.getLogger(__name__)
_ALWAYS_REPORTED = (
    "revision", "good", "verdict", "preference", "pairs", "cuts_found", "cuts_by_value", "judge_calls",
    "unfinished_paths",
)  # fmt: skip
_ENOUGH_VERDICTS = 5
_UNPARSED_SHARE = 0.2


class _Splicer:
    def __init__(
        self, policy: Policy, judge: Policy, pools: Environments, settings: Settings, iteration: Iteration
    ) -> None:
        self.policy = policy
        self.judge = judge
        self.teacher: Policy | None = None
        self.pools = pools
        self.settings = settings
        adapter = settings.adapter if judge is policy else None
        self.question = (judge.spec.model, adapter, QUESTION, settings.splice.judge_max_tokens)
        self.lengths: Counter[str] = Counter()
        self.iteration = iteration
        self.counts: Counter[str] = Counter(dict.fromkeys(_ALWAYS_REPORTED, 0))
        self.dropped: Counter[str] = Counter()
        self.verdicts: Counter[str] = Counter()
        self.replay: dict[str, Counter[str]] = defaultdict(lambda: Counter(possible=0, repaired=0, dropped=0))
        self.search: Counter[str] = Counter()
        self.best_outcome = 0.0
        self.paths: dict[Task, Path] = {}
        for path in iteration.tree_paths():  # a damaged tree is found before any model loads
            tree = load_tree(path)
            self.paths[Task(tree.env, tree.task)] = path
            self.search.update(tree.counts)
            if settings.splice.drop_thoughts and tree.reflection_form:
                self.counts["trees_keeping_thoughts"] += 1
            self.best_outcome = max(self.best_outcome, tree.best_outcome)

    async def splice_tree(self, task: Task) -> tuple[str, TreeRows]:
        settings, path = self.settings, self.paths[task]
        tree = load_tree(path)
        start = await self._start(tree) if settings.splice.replay != "off" else None
        if settings.splice.judge != "actor":
            by_values = settings.splice.judge == "value"
            judge: Judge = ValueJudge(Evidence(settings.splice)) if by_values else EndJudge()
            return task.env, await self._rows(task, tree, judge, start)
        key = digest(*self.question, path.read_bytes())
        verdicts = load_verdicts(self.iteration.verdicts / path.name, key)
        stored, actor = len(verdicts), self.judge.actor(task)
        try:
            rows = await self._rows(task, tree, ActorJudge(actor, tree, settings.splice, verdicts), start)
            if actor.counts["context_overflows"] and not (stored or actor.counts["model_calls"]):
                raise self.judge.overflow("every question to the judge")
            return task.env, rows
        finally:
            if overflows := actor.counts["context_overflows"]:  # those are no verdicts, and are asked for again
                self.counts["judge_overflows"] += overflows
                verdicts = {node: verdict for node, verdict in verdicts.items() if verdict is not OVERFLOWED}
            self.counts["judge_calls"] += actor.counts["model_calls"]
            self.verdicts.update(verdict.label for verdict in verdicts.values())
            if len(verdicts) > stored:
                save_verdicts(self.iteration.verdicts / path.name, key, verdicts)

    async def _rows(self, task: Task, tree: Tree, judge: Judge, start: Episode | None) -> TreeRows:
        guide: Guide | None = None
        if start and self.teacher:
            guide = Teacher(
                partial(self.teacher.actor, task), judge, turn_limit(start.pool, self.settings.eval), self.counts
            )
        elif start and self.settings.guide.source == "expert":
            guide = Expert(start) if start.pool.offers("expert") else None
            self.counts["trees_without_expert"] += guide is None
        new_actor = partial(self.policy.actor, task)
        return await TreeSplicer(tree, self.settings, self.iteration.number, judge, start, new_actor, guide).run()

    async def _start(self, tree: Tree) -> Episode:
        start = await Episode.start(self.pools[tree.env], tree.task, tree.seed)
        start.close()
        if not start.opens_as(tree.opening):
            raise ReplayMismatch(
                "its instructions or first observation differ from the tree's. Restore the environment, make "
                "reset() depend on the task and seed alone, set repeatable = False on it, or splice with --replay off."
            )
        return start

    def write(self, samples: BinaryIO, preferences: BinaryIO, result: tuple[str, TreeRows]) -> None:
        env, rows = result
        samples.writelines(json_line(row.as_row()) for row in rows.samples)
        preferences.writelines(json_line(row.as_row()) for row in rows.preferences)
        self.counts.update(rows.counts, preference=len(rows.preferences))
        self.counts.update(row.kind for row in rows.samples)
        self.counts.update(f"guided_{row.kind}" for row in rows.samples if row.guide)
        self.counts["cuts_found"] += sum(bool(row.cut_found) for row in rows.samples)
        self.dropped += rows.dropped
        for row in rows.samples:
            if row.cut is not None and row.fork is not None:
                self.lengths.update(from_start=row.cut, from_fork=row.cut - row.fork)
        if self.settings.splice.replay != "off":
            self.replay[env].update(rows.replay)

    def figures(self, failures: list[str]) -> dict[str, Any]:
        calls = self.search["model_calls"]
        lengths = {name: total / self.counts["revision"] for name, total in self.lengths.items()}
        return {
            **self.counts,
            "dropped": dict(sorted(self.dropped.items())),
            "replay": {env: dict(counts) for env, counts in sorted(self.replay.items())},
            "verdicts": dict(sorted(self.verdicts.items())),
            "revision_length": lengths or None,
            "trees": len(self.iteration.tree_paths()),
            "alpha": scheduled(self.settings.splice.alpha, self.iteration.number),
            "best_outcome": self.best_outcome,
            "share_without_action": self.search["replies_without_action"] / calls if calls else 0.0,
            "failed_tasks": len(failures),
        }


def judge_settings(settings: Settings) -> ModelSpec | None:
    """The settings under which another model judges, if one does."""
    if settings.judge_spec is None:
        return None
    if settings.splice.judge == "actor":
        return checked_judge(settings.judge_spec)
    if has_rubric(settings):  # the model only grades episodes
        return None
    raise UsageError(f"splice.judge_model is asked only with --judge actor, not {settings.splice.judge}.")


async def splice(policy: Policy, pools: Environments, settings: Settings, iteration: Iteration) -> SpliceResult:
    """Splice, unless the stored samples came from these very trees and settings. Only replay needs `pools`."""
    judging = judge_settings(settings)
    if judging is None:
        return await _splice(policy, policy, pools, settings, iteration)
    await policy.release()  # one local model at a time, unless repair needs both
    async with open_policy(judging, policy.today) as judge:
        return await _splice(policy, judge, pools, settings, iteration)


async def _splice(
    policy: Policy, judge: Policy, pools: Environments, settings: Settings, iteration: Iteration
) -> SpliceResult:
    started = time.monotonic()
    if not iteration.tree_paths():
        raise UsageError(f"{iteration.trees} holds no trees. Run agentr build-trees first.")
    guidance = [] if settings.guide.source == "none" else [settings.guide.source, settings.teacher.model]
    asks_actor = (settings.splice.judge == "actor" and judge is policy) or settings.splice.replay == "repair"
    adapter = adapter_before(iteration, settings) if asks_actor else None
    weights = [weights_digest(adapter)] if adapter else []
    origin = {
        "settings": settings.splice.model_dump(mode="json"),
        "trees_digest": iteration.trees_digest(),
        "inputs_digest": digest(settings.model, [source_digest(pool) for pool in pools.values()], *guidance, *weights),
    }
    if iteration.splice_report.exists() and iteration.samples.exists() and iteration.preferences.exists():
        stored = read_splice_result(iteration)
        if origin.items() <= stored.as_json().items() and not stored.failed_tasks:
            return replace(stored, judge_calls=0)
    splicer = _Splicer(policy, judge, pools, settings, iteration)
    for pool in pools.values():
        _warn_of_idle_wins(pool, scheduled(settings.splice.alpha, iteration.number))
    by_teacher = settings.guide.source == "teacher"
    async with (
        open_beside(checked_teacher(settings.teacher_spec), policy) if by_teacher else nullcontext() as splicer.teacher
    ):
        if judge is not policy:
            await judge.use(None)
        if asks_actor:
            await policy.use(adapter)
        policy.expect(len(splicer.paths))
        failures = await _write_rows(splicer, settings, iteration)
    figures = splicer.figures(failures)
    result = SpliceResult.of({**figures, "failures": failures[:1], **origin})
    write_result(iteration.splice_report, result)
    seconds = round(time.monotonic() - started, 1)
    iteration.run.record_metrics(iteration.number, "splice", figures | {"seconds": seconds})
    if overflows := result.counts.get("judge_overflows"):
        log.warning(
            "%d questions overflowed the judge's context, and are unanswered. %s", overflows, judge.context_remedy
        )
    _warn(result)
    return result


async def _write_rows(splicer: _Splicer, settings: Settings, iteration: Iteration) -> list[str]:
    """Replace the iteration's samples and preferences, and return what went wrong."""
    with (
        staged(iteration.samples) as samples_path,
        staged(iteration.preferences) as preferences_path,
        samples_path.open("wb") as samples,
        preferences_path.open("wb") as preferences,
    ):
        write = partial(splicer.write, samples, preferences)
        failures = await splicer.pools.runner.at(iteration).run(
            "splice", list(splicer.paths), splicer.splice_tree, write
        )
        if len(failures) == len(splicer.paths):  # earlier samples are worth more than none
            require_no_failures({"failed_tasks": len(failures), "failures": failures[:1]}, iteration.run)
        iteration.splice_report.unlink(missing_ok=True)
    return failures


def _warn_of_idle_wins(pool: EnvPool, alpha: float) -> None:
    low, high = pool.reward_range
    if not pool.offers("outcome") and low < 0 and -low / (high - low) >= alpha:
        log.warning(
            "In %s, earning nothing is an outcome of %.2f, which reaches alpha %s: failures would count as good paths. "
            "Raise --alpha, or define outcome().",
            *(pool.name, -low / (high - low), alpha),
        )


def _warn(result: SpliceResult) -> None:
    verdicts = result.verdicts
    total, unparsed = sum(verdicts.values()), verdicts.get("unparsed", 0)
    remedy = "Try --judge value, a stronger model, or teach it with --set splice.verdict_rows=4."
    if result.verdict:
        remedy = "That is usual until it has been trained on verdict rows, as it will be now."
    if unparsed > _UNPARSED_SHARE * total:
        log.warning(
            "%d of the judge's %d verdicts were unparsed, so splice.fallback decides most cuts. %s If its answers are "
            "long, raise splice.judge_max_tokens.",
            *(unparsed, total, remedy),
        )
    elif total - unparsed >= _ENOUGH_VERDICTS and len(labels := verdicts.keys() - {"unparsed"}) == 1:
        log.warning("The judge's %d verdicts are all alike (%s), so they say nothing. %s", total, *labels, remedy)
    if kept := result.counts.get("trees_keeping_thoughts"):
        log.warning("splice.drop_thoughts left %d trees as they are: their replies have a format of their own.", kept)
    if result.good and not result.revision and result.settings.max_pairs:
        log.warning("No revisions, only good paths: %s", _why_no_revision(result))


def _why_no_revision(result: SpliceResult) -> str:
    if not result.pairs:
        return f"0 pairs, since no path fell more than beta {result.settings.beta} below a good one."
    reasons = ", ".join(f"{count} {reason}" for reason, count in result.dropped.items())
    hint = " Try --replay repair." if "replay_failed" in result.dropped else ""
    return f"all {result.pairs} pairs were dropped ({reasons}).{hint}"


def require_samples(result: SpliceResult, **place: str) -> None:
    """Stop, and say why, if splicing left nothing to train on. The error's figures also hold `place`."""
    if result.revision or result.good:
        return
    if result.failed_tasks:
        why = f"{result.failed_tasks} of {result.trees} trees failed, such as {result.failures[0]}"
    elif result.best_outcome < result.alpha:
        why = (
            f"0 pairs: best reward {result.best_outcome:.2f} is below alpha {result.alpha} in all "
            f"{result.trees} trees, and {result.share_without_action:.0%} of replies held no action. Try a "
            "stronger model, a lower --alpha, a guide (guide.source), or a new run with a warm start: "
            "--set warm_start.demonstrations=10"
        )
    else:
        why = _why_no_revision(result)
    raise NothingToTrain(f"Nothing to train on. {why}", {"format": FORMAT, **result.as_json(), **place})
