"""Score an actor on held-out tasks: from the start, after planted mistakes, and from the starting actor's failures."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentr import activity
from agentr.chat.turns import transcript
from agentr.concurrency import gather
from agentr.config import Settings
from agentr.envs.episode import Episode
from agentr.envs.labels import step_labeller
from agentr.evaluation.measures import Played, behaviour, estimate, kind_of, reflection_rates
from agentr.evaluation.mistakes import cut_failure, plant_mistakes, replay_failure
from agentr.rollout import play_out
from agentr.runtime.adapters import adapter_after, adapter_before
from agentr.runtime.environments import Environments, turn_limit
from agentr.runtime.policy import Policy
from agentr.runtime.tasks import limit_failures
from agentr.search.mcts import grow_tree
from agentr.seeds import derive_seed
from agentr.store.failures import FAILURES, GivenTurn, Prefixes, load_failures, save_failures
from agentr.store.results import EvalResult, read_eval_result, write_result
from agentr.store.run import Iteration, Run
from agentr.store.transcripts import STARTS, TRANSCRIPTS, Transcript, write_transcripts
from agentr.types import Ending, Task

log = logging.getLogger(__name__)
TURNS_AFTER_FAILURE = 50  # the paper's
_MEASURES = (
    ("plain", "score", "interval"),
    ("planted", "recovery", "recovery_interval"),
    ("from_failure", "revision_from_failure", "revision_from_failure_interval"),
)
Prepare = Callable[[Episode], Coroutine[Any, Any, bool]]


@dataclass
class _Result:
    task: Task
    plain: Played
    planted: Played | None = None
    from_failure: Played | None = None
    searched: float | None = None

    def as_row(self) -> dict[str, Any]:
        row: dict[str, Any] = {"env": self.task.env, "task": self.task.id}
        for kind, _, _ in _MEASURES:
            played: Played | None = getattr(self, kind)
            row[kind] = played and {"outcome": played.outcome, "ending": played.ending, "actions": played.actions}
        return row

    def transcripts(self) -> Iterator[Transcript]:
        for start in STARTS:
            played: Played | None = getattr(self, start)
            if played and played.conversation:
                refused = [step for step, kind in enumerate(played.kinds, 1) if kind == "refused"]
                yield Transcript(
                    *self.task, start, played.given, played.outcome, played.ending, refused, played.conversation
                )


class _Evaluation:
    def __init__(self, policy: Policy, pools: Environments, settings: Settings, prefixes: Prefixes) -> None:
        self.policy = policy
        self.pools = pools
        self.settings = settings
        self.prefixes = prefixes
        self.keeps_failures = settings.eval.from_failure
        self.counts: Counter[str] = Counter()
        self.search_counts: Counter[str] = Counter()
        self._parts = 1 + settings.eval.recovery + settings.eval.from_failure + settings.eval.search  # of each task
        self._labellers = {name: step_labeller(pool.spec) for name, pool in pools.items()}
        self._sampling = settings.sampling.model_copy(update={"temperature": settings.eval.temperature})

    async def _start(self, task: Task) -> Episode:
        return await Episode.start(self.pools[task.env], task.id, derive_seed("evaluation", *task))

    async def _play(self, task: Task, episode: Episode, kind: object, max_turns: int) -> Played:
        actor, given = self.policy.actor(task, self._sampling), len(episode.turns)
        seed = derive_seed(self.settings.seed, "evaluation", kind, *task)
        with activity.part(1 / self._parts):
            ending = await play_out(actor, episode, max_turns, seed)
        if ending is Ending.CONTEXT and not episode.turns:
            raise self.policy.overflow("its first prompt")
        self.counts.update(actor.counts)
        useless = [kind is True and index < given for index in range(len(episode.turns))]  # the planted steps
        if labeller := self._labellers[task.env]:
            useless = [label == "useless" for label in labeller(task.id, episode.turns)]
        kinds = list(map(kind_of, episode.turns, useless))
        actions, tokens = [turn.action for turn in episode.turns], actor.counts["completion_tokens"]
        measures = dict(episode.measures)
        return Played(
            actions, kinds, given, episode.outcome, ending, tokens, measures, transcript(episode.opening, episode.turns)
        )

    async def from_start(self, task: Task) -> Played:
        episode = await self._start(task)
        try:
            played = await self._play(task, episode, False, turn_limit(self.pools[task.env], self.settings.eval))
        finally:
            episode.close()
        if self.keeps_failures and self.prefix(task) is None:
            self.prefixes.setdefault(task.env, {})[task.id] = cut_failure(episode)
        return played

    async def _after(self, task: Task, prepare: Prepare, kind: object, max_turns: int) -> Played | None:
        episode = await self._start(task)
        try:
            return await self._play(task, episode, kind, max_turns) if await prepare(episode) else None
        finally:
            episode.close()

    def prefix(self, task: Task) -> list[GivenTurn] | None:
        return self.prefixes.get(task.env, {}).get(task.id)

    async def play_all(self, task: Task) -> _Result:
        settings, cap = self.settings, turn_limit(self.pools[task.env], self.settings.eval)

        async def plain_then_from_failure() -> list[Played | None]:
            plain = await self.from_start(task)
            if not (prefix := self.prefix(task)):
                return [plain, None]
            turns = min(cap, TURNS_AFTER_FAILURE)
            played = await self._after(task, lambda episode: replay_failure(episode, prefix), "from failure", turns)
            self.counts["failures_not_repeatable"] += played is None
            return [plain, played]

        async def planted() -> list[Played | None]:
            return [await self._after(task, plant_mistakes, True, cap) if settings.eval.recovery else None]

        (plain, from_failure), (recovered,) = await gather([plain_then_from_failure(), planted()])
        assert plain is not None
        return _Result(task, plain, recovered, from_failure, await self._search(task) if settings.eval.search else None)

    async def _search(self, task: Task) -> float:
        settings, actor = self.settings, self.policy.actor(task)
        search = settings.search.model_copy(update={"depth": turn_limit(self.pools[task.env], self.settings.eval)})
        seed = derive_seed(settings.seed, "evaluation", "search", *task)
        with activity.part(1 / self._parts):
            tree = await grow_tree(actor, await self._start(task), search, seed, enough=1.0)
        self.search_counts.update(actor.counts)
        return tree.best_outcome


def _summary(results: Sequence[_Result]) -> dict[str, Any]:
    summary: dict[str, Any] = {"tasks": len(results)}
    played = {kind: [each for result in results if (each := getattr(result, kind))] for kind, _, _ in _MEASURES}
    for kind, mean_key, interval_key in _MEASURES:
        summary[mean_key], summary[interval_key] = estimate([episode.outcome for episode in played[kind]])
    summary |= {"recovery_tasks": len(played["planted"]), "revision_from_failure_tasks": len(played["from_failure"])}
    return summary | behaviour(played["plain"]) | reflection_rates(each for kind in played.values() for each in kind)


async def evaluate(
    policy: Policy,
    pools: Environments,
    tasks: Sequence[Task],
    settings: Settings,
    adapter: Path | None,
    *,
    starting: Path | None = None,
    failures: Path | None = None,
    transcripts: Path | None = None,
    run: Run | None = None,
    iteration: int = 0,
    stage: str = "eval",
) -> EvalResult:
    """Score `adapter`. A task that hit a fault is left out of the means and counted, never scored as 0.

    `failures` is the file for the failures of the adapter `starting`, which plays any task that the file lacks.
    Every episode goes to the file `transcripts`. Faults are recorded in `run`, under `iteration` and `stage`.
    """
    started = time.monotonic()
    runner = pools.runner.at(run.iteration(iteration) if run else None)
    source = Path(settings.eval.failures).expanduser() if settings.eval.failures else failures
    known = source and settings.eval.from_failure and (settings.eval.failures or source.exists())
    evaluation = _Evaluation(policy, pools, settings, load_failures(source) if source and known else {})
    unknown = [task for task in tasks if settings.eval.from_failure and evaluation.prefix(task) is None]
    if unknown and settings.eval.failures:
        log.warning("%s lacks %d of these tasks; revision_from_failure leaves them out.", source, len(unknown))
    elif unknown and adapter != starting:
        await policy.use(starting)
        policy.expect(len(unknown))
        first = _Evaluation(policy, pools, settings, evaluation.prefixes)
        await runner.run("failures", unknown, first.from_start)
    if settings.eval.failures or adapter != starting:  # this actor's own failures must not fill the gaps
        evaluation.keeps_failures = False
    results: list[_Result] = []
    await policy.use(adapter)
    policy.expect(len(tasks))
    faults = await runner.run(stage, tasks, evaluation.play_all, results.append)
    if unknown and failures and not settings.eval.failures:
        save_failures(failures, evaluation.prefixes)
    if transcripts:
        write_transcripts(transcripts, (each for result in results for each in result.transcripts()))
    outcome = {"failed_tasks": len(faults), "failures": faults[:1], "seconds": round(time.monotonic() - started, 1)}
    result = EvalResult.of(_figures(evaluation, results) | outcome)
    _warn(result, evaluation.counts, recovery=settings.eval.recovery)
    return result


def _figures(evaluation: _Evaluation, results: Sequence[_Result]) -> dict[str, Any]:
    settings = evaluation.settings.eval
    score, interval = estimate([result.searched for result in results if result.searched is not None])
    searched = {"score": score, "interval": interval, "model_calls": evaluation.search_counts["model_calls"]}
    by_env = {name: [result for result in results if result.task.env == name] for name in evaluation.pools}
    return {
        **_summary(results),
        "search": searched if settings.search else None,
        "split": settings.split,
        "envs": {name: _summary(own) for name, own in by_env.items()},
        "endings": dict(Counter(result.plain.ending.value for result in results)),
        **evaluation.counts,
        "episodes": [result.as_row() for result in results],
    }


def _warn(result: EvalResult, counts: Counter[str], *, recovery: bool) -> None:
    if overflows := counts["context_overflows"]:
        log.warning("%d episodes ended as %r, and keep the outcome they had.", overflows, Ending.CONTEXT.value)
    if recovery and (skipped := result.tasks - result.recovery_tasks):
        log.warning(
            "Recovery leaves out %d tasks that could not go on after two planted mistakes. An environment names its "
            "mistakes in wrong_actions(). To skip this measure, set eval.recovery=false.",
            skipped,
        )
    if changed := counts["failures_not_repeatable"]:
        log.warning("%d stored failures now play out differently, and are left out.", changed)
    if (without_action := counts["replies_without_action"]) > counts["model_calls"] / 5:
        log.warning("%d of %d replies held no action.", without_action, counts["model_calls"])


async def evaluate_iteration(
    policy: Policy, pools: Environments, settings: Settings, iteration: Iteration
) -> EvalResult:
    """The stored evaluation of the run's actor after this iteration, made if it is missing or lacks tasks."""
    if iteration.evaluation.exists():
        stored = read_eval_result(iteration)
        if not stored.failed_tasks:
            return stored
    run, number = iteration.run, iteration.number
    result = await evaluate(
        policy,
        pools,
        await pools.eval_tasks(),
        settings,
        adapter_after(iteration, settings),
        starting=adapter_before(run.iteration(1), settings),
        failures=run.folder / FAILURES,
        transcripts=iteration.folder / TRANSCRIPTS,
        run=run,
        iteration=number,
    )
    limit_failures(result.as_json(), result.tasks + result.failed_tasks, settings.max_failed, run)
    run.record_metrics(number, "eval", result.as_json("episodes"))
    write_result(iteration.evaluation, result, indent=False)
    recovery = "" if result.recovery is None else f", recovery {result.recovery:.2f}"
    log.info("Iteration %d: score %.2f%s.", number, result.score, recovery)
    return result
