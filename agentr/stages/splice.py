"""Turn an iteration's trees into samples.jsonl and preferences.jsonl."""

import logging
import sys
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from agentr.chat.verdicts import QUESTION
from agentr.commands.runs import content_digest, require_no_failures
from agentr.config import Settings, Splice, scheduled
from agentr.critique.judges import ActorJudge, EndJudge, Judge, ValueJudge
from agentr.critique.tree_rows import TreeRows, TreeSplicer
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.errors import NothingToTrain, ReplayMismatch, UsageError
from agentr.files import json_line, staged, write_json
from agentr.runtime.session import Session, open_session
from agentr.samplers.backends import check_backend
from agentr.search.tree import Tree
from agentr.seeds import digest
from agentr.store.run import Iteration
from agentr.store.tool_protocol import with_protocol
from agentr.store.trees import load_tree
from agentr.store.verdicts import load_verdicts, save_verdicts
from agentr.types import Task
from agentr.versions import FORMAT, read_stored

log = logging.getLogger(__name__)
_ALWAYS_REPORTED = ("revision", "good", "verdict", "preference", "pairs", "cuts_found", "cuts_by_value", "judge_calls")
_ENOUGH_VERDICTS = 5
_UNPARSED_SHARE = 0.2


class _Splicer:
    def __init__(self, session: Session, judging: Session, iteration: Iteration) -> None:
        self.session = session
        self.judging = judging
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
            self.best_outcome = max(self.best_outcome, tree.best_outcome)

    async def splice_tree(self, task: Task) -> tuple[str, TreeRows]:
        session, path = self.session, self.paths[task]
        settings, tree = session.settings, load_tree(path)
        start = await self._start(tree) if settings.splice.replay != "off" else None
        tree_splicer = partial(TreeSplicer, tree, settings, self.iteration.number, start=start)
        new_actor = partial(session.actor, task)
        if settings.splice.judge != "actor":
            judge: Judge = ValueJudge(settings.splice) if settings.splice.judge == "value" else EndJudge()
            return task.env, await tree_splicer(judge=judge, new_actor=new_actor).run()
        asked = (self.judging.settings.model, self.judging.settings.adapter, QUESTION, settings.splice.judge_max_tokens)
        key = digest(*asked, path.read_bytes())
        verdicts = load_verdicts(self.iteration.verdicts / path.name, key)
        stored, actor = len(verdicts), self.judging.actor(task)
        try:
            judge = ActorJudge(actor, tree, settings.splice, verdicts)
            return task.env, await tree_splicer(judge=judge, new_actor=new_actor).run()
        finally:
            self.counts["judge_calls"] += actor.counts["model_calls"]
            self.verdicts.update(verdict.label for verdict in verdicts.values())
            if len(verdicts) > stored:
                save_verdicts(self.iteration.verdicts / path.name, key, verdicts)

    async def _start(self, tree: Tree) -> Episode:
        start = await Episode.start(self.session.pools[tree.env], tree.task, tree.seed)
        start.close()
        if start.opening != tree.opening:
            raise ReplayMismatch(
                "its instructions or first observation differ from the tree's. Restore the environment, make "
                "reset() depend on the task and seed alone, or splice with --replay off."
            )
        return start

    def write(self, samples: BinaryIO, preferences: BinaryIO, result: tuple[str, TreeRows]) -> None:
        env, rows = result
        samples.writelines(json_line(row.as_row()) for row in rows.samples)
        preferences.writelines(json_line(row.as_row()) for row in rows.preferences)
        self.counts.update(rows.counts, preference=len(rows.preferences))
        self.counts.update(row.kind for row in rows.samples)
        self.counts["cuts_found"] += sum(bool(row.cut_found) for row in rows.samples)
        self.dropped += rows.dropped
        for row in rows.samples:
            if row.cut is not None and row.fork is not None:
                self.lengths.update(from_start=row.cut, from_fork=row.cut - row.fork)
        if self.session.settings.splice.replay != "off":
            self.replay[env].update(rows.replay)


def judge_settings(settings: Settings) -> Settings | None:
    """The settings under which another model judges, if one does."""
    if settings.splice.judge_model is None:
        return None
    if settings.splice.judge != "actor":
        raise UsageError(f"splice.judge_model is asked only with --judge actor, not {settings.splice.judge}.")
    where = settings.judge
    engine = settings.engine.model_copy(update={"api_key_env": where.api_key_env, "tokenizer": None})
    changes = {"model": settings.splice.judge_model, "adapter": None, "engine": engine}
    judging = settings.model_copy(update=changes | {"backend": where.backend, "server": where.server})
    if settings.sampling.tools == "native":  # that was said of the actor
        judging = with_protocol(judging, "auto")
    try:
        check_backend(judging, adapters=False)
    except UsageError as error:
        raise UsageError(f"For splice.judge_model, with judge.backend and judge.server: {error}") from None
    return judging


async def splice_iteration(session: Session, iteration: Iteration) -> dict[str, Any]:
    """Splice, unless the stored samples came from these very trees and settings."""
    if (settings := judge_settings(session.settings)) is None:
        return await _splice(session, session, iteration)
    await session.release()  # one local model at a time, unless repair needs both
    async with open_session(settings, envs=False) as judging:
        judging.today = session.today
        return await _splice(session, judging, iteration)


async def _splice(session: Session, judging: Session, iteration: Iteration) -> dict[str, Any]:
    settings, started = session.settings.splice, time.monotonic()
    paths = iteration.tree_paths()
    if not paths:
        raise UsageError(f"{iteration.trees} holds no trees. Run agentr build-trees first.")
    origin = {
        "settings": settings.model_dump(mode="json"),
        "trees_digest": iteration.trees_digest(),
        "inputs_digest": digest(session.settings.model, [_source_digest(pool) for pool in session.pools.values()]),
    }
    if iteration.splice_report.exists() and iteration.samples.exists() and iteration.preferences.exists():
        stored = read_stored(iteration.splice_report)
        stored["settings"] = Splice().model_dump(mode="json") | stored["settings"]  # for those added since
        if origin.items() <= stored.items() and not stored["failed_tasks"]:
            return stored | {"judge_calls": 0}
    splicer = _Splicer(session, judging, iteration)
    for pool in session.pools.values():
        _warn_of_idle_wins(pool, scheduled(settings.alpha, iteration.number))
    if judging is not session:
        await judging.use(None)
    if (settings.judge == "actor" and judging is session) or settings.replay == "repair":
        await session.use(session.actor_before(iteration.number))
    with (
        staged(iteration.samples) as samples_path,
        staged(iteration.preferences) as preferences_path,
        samples_path.open("wb") as samples,
        preferences_path.open("wb") as preferences,
    ):
        write = partial(splicer.write, samples, preferences)
        failures = await session.for_tasks("splice", iteration.number, list(splicer.paths), splicer.splice_tree, write)
        if len(failures) == len(paths):  # earlier samples are worth more than none
            result = {"failed_tasks": len(failures), "failures": failures[:1]}
            require_no_failures(result, session.run)
        iteration.splice_report.unlink(missing_ok=True)
    calls = splicer.search["model_calls"]
    figures = {
        **splicer.counts,
        "dropped": dict(sorted(splicer.dropped.items())),
        "replay": {env: dict(counts) for env, counts in sorted(splicer.replay.items())},
        "verdicts": dict(sorted(splicer.verdicts.items())),
        "revision_length": {name: total / splicer.counts["revision"] for name, total in splicer.lengths.items()}
        or None,
        "trees": len(paths),
        "alpha": scheduled(settings.alpha, iteration.number),
        "best_outcome": splicer.best_outcome,
        "share_without_action": splicer.search["replies_without_action"] / calls if calls else 0.0,
        "failed_tasks": len(failures),
    }
    report = {"format": FORMAT, **figures, "failures": failures[:1], **origin}
    write_json(iteration.splice_report, report, indent=True)
    if session.run:
        seconds = round(time.monotonic() - started, 1)
        session.run.record_metrics(iteration.number, "splice", figures | {"seconds": seconds})
    _warn(report)
    return report


def _source_digest(pool: EnvPool) -> str:
    """An edited environment may replay differently."""
    return content_digest(getattr(sys.modules.get(pool.spec.cls.__module__), "__file__", None) or pool.name)


def _warn_of_idle_wins(pool: EnvPool, alpha: float) -> None:
    low, high = pool.reward_range
    if not pool.offers("outcome") and low < 0 and -low / (high - low) >= alpha:
        log.warning(
            "In %s, earning nothing is an outcome of %.2f, which reaches alpha %s: failures would count as good paths. "
            "Raise --alpha, or define outcome().",
            *(pool.name, -low / (high - low), alpha),
        )


def _warn(report: dict[str, Any]) -> None:
    verdicts: dict[str, int] = report["verdicts"]
    total, unparsed = sum(verdicts.values()), verdicts.get("unparsed", 0)
    remedy = "Try --judge value, a stronger model, or teach it with --set splice.verdict_rows=4."
    if report["verdict"]:
        remedy = "That is usual until it has been trained on verdict rows, as it will be now."
    if unparsed > _UNPARSED_SHARE * total:
        log.warning(
            "%d of the judge's %d verdicts were unparsed, so splice.fallback decides most cuts. %s If its answers are "
            "long, raise splice.judge_max_tokens.",
            *(unparsed, total, remedy),
        )
    elif total - unparsed >= _ENOUGH_VERDICTS and len(labels := verdicts.keys() - {"unparsed"}) == 1:
        log.warning("The judge's %d verdicts are all alike (%s), so they say nothing. %s", total, *labels, remedy)
    if report["good"] and not report["revision"] and report["settings"]["max_pairs"]:
        log.warning("No revisions, only good paths: %s", _why_no_revision(report))


def _why_no_revision(report: dict[str, Any]) -> str:
    if not report["pairs"]:
        return f"0 pairs, since no path fell more than beta {report['settings']['beta']} below a good one."
    reasons = ", ".join(f"{count} {reason}" for reason, count in report["dropped"].items())
    hint = " Try --replay repair." if "replay_failed" in report["dropped"] else ""
    return f"all {report['pairs']} pairs were dropped ({reasons}).{hint}"


def require_samples(report: dict[str, Any]) -> None:
    """Stop, and say why, if splicing left nothing to train on."""
    if report["revision"] or report["good"]:
        return
    if report["failed_tasks"]:
        why = f"{report['failed_tasks']} of {report['trees']} trees failed, such as {report['failures'][0]}"
    elif report["best_outcome"] < report["alpha"]:
        why = (
            f"0 pairs: best reward {report['best_outcome']:.2f} is below alpha {report['alpha']} in all "
            f"{report['trees']} trees, and {report['share_without_action']:.0%} of replies held no action. Try a "
            "stronger model, a lower --alpha, or a new run with a warm start: --set warm_start.demonstrations=10"
        )
    else:
        why = _why_no_revision(report)
    raise NothingToTrain(f"Nothing to train on. {why}", report)
