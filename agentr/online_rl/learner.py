"""The loop of online RL. A step is done when its state is stored, which comes after its metrics and its validation.

The learning rate warms up because Adam's first steps move every weight by the full rate, however few groups had
anything to teach. The trainer and the engine both stay in memory, and `train.batch_tokens` sets most of the rest:
without gradient checkpointing, a 135M model keeps about 2 MB a token in float32.
"""

import logging
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from agentr.config import Rl
from agentr.envs.splits import choose_tasks
from agentr.errors import NothingToTrain
from agentr.files import staged
from agentr.model.source import load_text
from agentr.online_rl.credit.algorithms import method_of
from agentr.online_rl.credit.collapse import alarms
from agentr.online_rl.credit.filters import kept_groups
from agentr.online_rl.history import History
from agentr.online_rl.rollouts import Group, GroupSampler, Rollout
from agentr.online_rl.signals import probe_reasoning, reward_spread, rollout_signals
from agentr.online_rl.starts import GroupStart, GroupStarts, StartKind, play_mistake, turn_cap, turn_cap_warnings
from agentr.online_rl.update import update_policy
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model
from agentr.runtime.progress import progress
from agentr.runtime.tasks import limit_failures
from agentr.seeds import derive_seed, shuffled
from agentr.stages.validate import validate
from agentr.store.best import Leaderboard
from agentr.store.evaluations import read_evaluation
from agentr.store.results import EvalResult, write_result
from agentr.store.rl import STATE, RlFolder, discard
from agentr.store.run import Run
from agentr.training.checkpoints import load_state, save_state
from agentr.training.factory import open_trainer
from agentr.training.trainer import Trainer
from agentr.types import Task

log = logging.getLogger(__name__)
_VALIDATION_FIGURES = ("score", "interval", "recovery", "recovery_interval", "tasks", "measures", "failed_tasks")


async def learn(start: Model, envs: Environments, rl: Rl, run: Run, trees: list[Path]) -> None:
    """Take the steps that are missing, from the actor `start`. Some groups begin at mistakes in `trees`."""
    critic = method_of(rl).estimator == "ppo"
    await start.policy.release()
    with open_trainer(start.spec, start.adapter, derive_seed(envs.seed, "rl"), critic=critic) as trainer:
        await _Learner(start, envs, rl, run, trainer).run(trees)


class _Learner:
    def __init__(self, start: Model, envs: Environments, rl: Rl, run: Run, trainer: Trainer) -> None:
        self._start = start
        self._envs = envs
        self._rl = rl
        self._run = run
        self._folder = RlFolder(run)
        self._trainer = trainer
        self._template = load_text(start.spec, start.policy.today).template
        self._done = self._restore()
        self._folder.forget_after(self._done or -1)  # until a step is done, step 0's validation may change
        self._history = History(run, self._done)

    async def run(self, trees: list[Path]) -> None:
        rl = self._rl
        tasks = await self._train_tasks()
        starts = GroupStarts(self._envs, rl, tasks, trees)
        warnings = await turn_cap_warnings(self._envs, rl, tasks)
        for warning in warnings:
            log.warning("%s", warning)
        if rl.validate_every and not self._done:
            await self._validate(0)
        with progress("rl", rl.steps, "step") as bar:
            bar.update(self._done)
            for step in range(self._done + 1, rl.steps + 1):
                figures = await self._step(step, await starts.of_step(step), warnings if step == 1 else [])
                await self._store(step)
                bar.set_postfix(reward=f"{figures['reward']:.3f}", outcome=f"{figures['outcome']:.2f}", refresh=False)
                bar.update()
                if self._history.stopped(rl):
                    break

    def _restore(self) -> int:
        """Load the newest training state that is whole, and return its step."""
        for step in reversed(self._folder.steps()):
            try:
                load_state(self._trainer, self._folder.step(step) / STATE, f"rl step {step}")
            except ValueError as error:
                log.warning("%s cannot be used (%s), so that step is taken again.", self._folder.step(step), error)
                discard(self._folder.step(step))
            else:
                log.info("RL goes on after step %d.", step)
                return step
        return 0

    def _actor_after(self, step: int) -> Model:
        return self._start.with_adapter(self._folder.step(step)) if step else self._start

    async def _train_tasks(self) -> list[Task]:
        """Choose them one environment after another, without those that are held out."""
        by_env = {name: index for index, name in enumerate(self._envs)}
        return sorted(await self._envs.train_tasks(1), key=lambda task: by_env[task.env])

    async def _step(self, step: int, starts: list[GroupStart], warnings: list[str]) -> dict[str, Any]:
        """Sample, update the adapter, and record the step's figures."""
        rl, started = self._rl, time.monotonic()
        dropped: Counter[str] = Counter()
        groups, kinds = await self._sample(step, starts, dropped)
        groups = self._within_length(groups, dropped)
        figures = rollout_signals(groups)
        figures["starts"] = dict(sorted(kinds.items()))
        figures["sampling_seconds"] = round(time.monotonic() - started, 1)
        if rl.probe_every and (step - 1) % rl.probe_every == 0:
            figures |= probe_reasoning(self._trainer, self._template, groups)
        spreads = [reward_spread(group) for group in groups]
        kept = [groups[index] for index in kept_groups(spreads, method_of(rl).keep, rl.keep_top_p)]
        dropped["filtered"] = figures["rollouts"] - sum(map(len, kept))
        if kept:
            temperature, seed = self._start.spec.sampling.temperature, derive_seed(self._envs.seed, "rl", step)
            figures |= update_policy(self._trainer, kept, rl, temperature=temperature, step=step, seed=seed)
            dropped["out_of_memory"] = figures.pop("out_of_memory")
        figures |= {"groups_kept": len(kept), "dropped": dict(+dropped)}
        figures["failed_tasks"] = dropped["fault"] // rl.group_size
        figures |= self._check_health(step, figures, warnings)
        self._history.add_step(step, figures | {"seconds": round(time.monotonic() - started, 1)})
        return figures

    async def _sample(
        self, step: int, starts: list[GroupStart], dropped: Counter[str]
    ) -> tuple[list[Group], Counter[str]]:
        """Play a group from each start. Return the groups, and how many had each kind of start."""
        envs, rl = self._envs, self._rl
        by_task: dict[Task, list[GroupStart]] = defaultdict(list)  # a task may come up twice in a step
        for start in starts:
            by_task[start.task].append(start)
        draws: Counter[Task] = Counter()
        kinds: Counter[str] = Counter()

        async def sample(task: Task) -> Group:
            start, pool = by_task[task][draws[task]], envs[task.env]
            draws[task] += 1
            seed = derive_seed(envs.seed, "rl", step, *task, draws[task])
            mistake = await play_mistake(pool, start, seed)
            kind = start.kind
            if mistake is None and kind is not StartKind.PLAIN:
                kind = StartKind.NO_MISTAKE_FOUND
            kinds[kind.value] += 1
            max_turns = turn_cap(pool, rl, envs.spec.eval)
            return await GroupSampler(policy, pool, task, rl, max_turns, seed, dropped, mistake).sample()

        groups: list[Group] = []
        policy = await self._actor_after(step - 1).load()
        policy.expect(len(starts))
        runner = envs.runner.at(self._run.iteration(step)).with_episodes(rl.group_size)
        faults = await runner.run("rl", [start.task for start in starts], sample, groups.append)
        failed = len(starts) - len(groups)  # the runner lists a task once, however often it came up
        limit_failures({"failed_tasks": failed, "failures": faults[:1]}, len(starts), runner.max_failed, self._run)
        dropped["fault"] += failed * rl.group_size
        return groups, kinds

    def _within_length(self, groups: list[Group], dropped: Counter[str]) -> list[Group]:
        """Drop the rollouts that are too long to train, and any that this leaves with none to be compared to."""

        def fits(rollout: Rollout) -> bool:
            longest = max(len(sample.prompt_ids) + len(sample.token_ids) for sample in rollout.samples)
            return longest <= self._start.spec.train.max_length

        usable = []
        for group in groups:
            kept = list(filter(fits, group))
            dropped["too_long"] += len(group) - len(kept)
            if len(kept) > 1:
                usable.append(kept)
            else:
                dropped["alone_in_group"] += len(kept)
        if not usable:
            reasons = ", ".join(f"{count} {reason}" for reason, count in (+dropped).items())
            raise NothingToTrain(
                f"No rollout is left ({reasons}). With a new --out, lower rl.max_turns or sampling.max_tokens, or "
                "raise sampling.context and train.max_length if the model's window allows."
            )
        return usable

    def _check_health(self, step: int, figures: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
        """Look for signs of collapse, and warn of those that the step before did not show."""
        history = self._history
        scores = [line.score for number, line in history.validations.items() if number]
        raised = list(alarms([*(line.figures() for line in history.steps), figures], scores))
        known = {signal for line in history.steps[-1:] for signal in line.alarms}
        new = [alarm.sentence for alarm in raised if alarm.signal not in known]
        for sentence in new:
            log.warning("Step %d: %s", step, sentence)
        collapse = next((alarm.sentence for alarm in raised if alarm.fatal), None)
        return {"alarms": [alarm.signal for alarm in raised], "warnings": warnings + new, "collapse": collapse}

    async def _store(self, step: int) -> None:
        rl = self._rl
        discard(self._folder.step(step))  # of an attempt that was cut off
        with staged(self._folder.step(step)) as folder:
            self._trainer.save(folder)
        if rl.validate_every and (step % rl.validate_every == 0 or step == rl.steps):
            await self._validate(step)
        save_state(self._trainer, self._folder.step(step) / STATE, f"rl step {step}")
        self._folder.prune()

    async def _validate(self, step: int) -> None:
        """Score the step's adapter, and keep it if it is the best so far."""
        leaderboard = Leaderboard[int]()
        leader = self._folder.best_step()
        if leader:
            path = self._validation_path(leader.step)
            if not path.exists():  # an older release kept only the means, which cannot be paired
                await self._score(self._start.with_adapter(leader.adapter), leader.step)
            leaderboard.add(leader.step, read_evaluation(path))
        result = await self._score(self._actor_after(step), step)
        figures = result.as_json("episodes")
        self._history.add_validation(step, {key: figures[key] for key in _VALIDATION_FIGURES})
        if leaderboard.add(step, result).best == step:
            with staged(self._folder.best(step)) as folder:
                self._trainer.save(folder)
        log.info("Step %d: validation %s.", step, result.headline)

    async def _score(self, actor: Model, step: int) -> EvalResult:
        tasks = []
        for name, pool in self._envs.items():
            ids = shuffled(await choose_tasks(pool, "validation", None, ""), "validation")
            tasks += [Task(name, id) for id in ids[: self._rl.validation_tasks]]
        result = await validate(actor, self._envs, tasks, self._envs.spec.eval, self._run.iteration(step))
        write_result(self._validation_path(step), result, indent=False)
        return result

    def _validation_path(self, step: int) -> Path:
        return self._folder.folder / f"validation-{step:06d}.json"
