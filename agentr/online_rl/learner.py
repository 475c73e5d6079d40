"""The loop of online RL. A step is done when its state is stored, which comes after its metrics and its validation.

The learning rate warms up because Adam's first steps move every weight by the full rate, however few groups had
anything to teach. The trainer and the engine both stay in memory, and `train.batch_tokens` sets most of the rest:
without gradient checkpointing, a 135M model keeps about 2 MB a token in float32.
"""

import logging
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentr.config import Settings
from agentr.envs.splits import choose_tasks
from agentr.errors import AgentRError, NothingToTrain
from agentr.files import staged
from agentr.model.source import load_text
from agentr.online_rl.credit.algorithms import method_of
from agentr.online_rl.credit.collapse import alarms
from agentr.online_rl.credit.filters import kept_groups
from agentr.online_rl.history import History
from agentr.online_rl.rollouts import Group, GroupSampler
from agentr.online_rl.signals import probe_reasoning, reward_spread, rollout_signals
from agentr.online_rl.starts import Start, Starts, play_mistake, turn_cap_warnings
from agentr.online_rl.update import update_policy
from agentr.runtime.adapters import adapter_before
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Policy
from agentr.runtime.progress import progress
from agentr.runtime.tasks import limit_failures
from agentr.seeds import derive_seed, shuffled
from agentr.stages.evaluate import evaluate
from agentr.store.rl import STATE, RlFolder, discard
from agentr.store.run import Run
from agentr.training.checkpoints import load_state, save_state
from agentr.training.factory import open_trainer
from agentr.training.trainer import Trainer
from agentr.types import Task

log = logging.getLogger(__name__)
_VALIDATION_FIGURES = ("score", "interval", "recovery", "recovery_interval", "tasks", "measures", "failed_tasks")


async def learn(policy: Policy, pools: Environments, settings: Settings, run: Run) -> None:
    """Take the steps that are missing."""
    critic = method_of(settings.rl).estimator == "ppo"
    await policy.release()
    start = adapter_before(run.iteration(1), settings)
    with open_trainer(settings.actor, start, derive_seed(settings.seed, "rl"), critic=critic) as trainer:
        await _Learner(policy, pools, settings, run, trainer).run()


class _Learner:
    def __init__(self, policy: Policy, pools: Environments, settings: Settings, run: Run, trainer: Trainer) -> None:
        self._policy = policy
        self._pools = pools
        self._settings = settings
        self._rl = settings.rl
        self._run = run
        self._folder = RlFolder(run)
        self._trainer = trainer
        self._template = load_text(settings.actor, policy.today).template

    async def run(self) -> None:
        rl, done = self._rl, self._restore()
        self._folder.forget_after(done or -1)  # until a step is done, the settings of step 0's validation may change
        tasks = await self._tasks("train")
        starts, history = Starts(self._pools, self._settings, tasks), History(self._run, done)
        warnings = await turn_cap_warnings(self._pools, self._settings, tasks)
        for warning in warnings:
            log.warning("%s", warning)
        if rl.validate_every and not done:
            await self._validate(0, history)
        with progress("rl", rl.steps, "step") as bar:
            bar.update(done)
            for step in range(done + 1, rl.steps + 1):
                figures = await self._step(step, starts.of_step(step), history, warnings if step == 1 else [])
                bar.set_postfix(reward=f"{figures['reward']:.3f}", outcome=f"{figures['outcome']:.2f}", refresh=False)
                bar.update()
                self._folder.prune()
                if history.stopped(rl):
                    break

    def _restore(self) -> int:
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

    def _adapter(self, step: int) -> Path | None:
        return self._folder.step(step) if step else adapter_before(self._run.iteration(1), self._settings)

    async def _tasks(self, split: str) -> list[Task]:
        settings = self._settings
        tasks = []
        for name, pool in self._pools.items():
            if split == "train":
                choice = settings.tasks.get(name) if isinstance(settings.tasks, dict) else settings.tasks
                ids = await choose_tasks(pool, split, choice, settings.seed)  # without those that are held out
            else:
                ids = shuffled(await choose_tasks(pool, split, None, ""), "validation")[: self._rl.validation_tasks]
            tasks += [Task(name, id) for id in ids]
        return tasks

    async def _sample(self, step: int, starts: list[Start], dropped: Counter[str], kinds: Counter[str]) -> list[Group]:
        settings, count, drawn = self._settings, len(starts), [start.task for start in starts]
        by_task: dict[Task, list[Start]] = defaultdict(list)  # a task may come up twice in a step
        for start in starts:
            by_task[start.task].append(start)
        draws: Counter[Task] = Counter()

        async def sample(task: Task) -> Group:
            start, pool = by_task[task][draws[task]], self._pools[task.env]
            draws[task] += 1
            seed = derive_seed(settings.seed, "rl", step, *task, draws[task])
            mistake = await play_mistake(pool, start, seed)
            kinds[start.kind if mistake or start.kind == "plain" else "no_mistake_found"] += 1
            return await GroupSampler(self._policy, pool, settings, task, seed, dropped, mistake).sample()

        groups: list[Group] = []
        await self._policy.use(self._adapter(step - 1))
        self._policy.expect(len(drawn))
        faults = await self._pools.runner.at(self._run.iteration(step)).run("rl", drawn, sample, groups.append)
        failed = count - len(groups)  # the runner lists a task once, however often it came up
        limit_failures({"failed_tasks": failed, "failures": faults[:1]}, count, settings.max_failed, self._run)
        dropped["fault"] += failed * self._rl.group_size
        return self._within_length(groups, dropped)

    def _within_length(self, groups: list[Group], dropped: Counter[str]) -> list[Group]:
        limit, usable = self._settings.train.max_length, []
        for group in groups:
            kept = [r for r in group.rollouts if all(len(s.prompt_ids) + len(s.token_ids) <= limit for s in r.samples)]
            dropped["too_long"] += len(group.rollouts) - len(kept)
            if len(kept) > 1:
                usable.append(replace(group, rollouts=kept))
            else:
                dropped["alone_in_group"] += len(kept)
        if not usable:
            reasons = ", ".join(f"{count} {reason}" for reason, count in (+dropped).items())
            raise NothingToTrain(
                f"No rollout is left ({reasons}). With a new --out, lower rl.max_turns or sampling.max_tokens, or "
                "raise sampling.context and train.max_length if the model's window allows."
            )
        return usable

    async def _step(self, step: int, starts: list[Start], history: History, warnings: list[str]) -> dict[str, Any]:
        rl, trainer, started = self._rl, self._trainer, time.monotonic()
        dropped: Counter[str] = Counter()
        kinds: Counter[str] = Counter()
        groups = await self._sample(step, starts, dropped, kinds)
        figures = rollout_signals(groups)
        figures["starts"] = dict(sorted(kinds.items()))
        figures["sampling_seconds"] = round(time.monotonic() - started, 1)
        if rl.probe_every and (step - 1) % rl.probe_every == 0:
            figures |= probe_reasoning(trainer, self._template, groups)
        kept = [groups[i] for i in kept_groups(list(map(reward_spread, groups)), method_of(rl).keep, rl.keep_top_p)]
        dropped["filtered"] = figures["rollouts"] - sum(len(group.rollouts) for group in kept)
        if kept:
            figures |= update_policy(trainer, kept, self._settings, step, derive_seed(self._settings.seed, "rl", step))
        figures |= {"groups_kept": len(kept), "dropped": dict(+dropped)}
        figures["failed_tasks"] = dropped["fault"] // rl.group_size
        earlier = [line.figures() for line in history.steps]
        scores = [line.score for number, line in history.validations.items() if number]
        raised = list(alarms([*earlier, figures], scores))
        figures |= {"alarms": [alarm.signal for alarm in raised], "warnings": list(warnings)}
        figures["collapse"] = next((alarm.sentence for alarm in raised if alarm.fatal), None)
        for alarm in raised:
            if not history.steps or alarm.signal not in history.steps[-1].alarms:
                log.warning("Step %d: %s", step, alarm.sentence)
                figures["warnings"].append(alarm.sentence)
        history.add_step(step, figures | {"seconds": round(time.monotonic() - started, 1)})
        await self._store(step, history)
        return figures

    async def _store(self, step: int, history: History) -> None:
        rl = self._rl
        discard(self._folder.step(step))  # of an attempt that was cut off
        with staged(self._folder.step(step)) as folder:
            self._trainer.save(folder)
        if rl.validate_every and (step % rl.validate_every == 0 or step == rl.steps):
            await self._validate(step, history)
        save_state(self._trainer, self._folder.step(step) / STATE, f"rl step {step}")

    async def _validate(self, step: int, history: History) -> None:
        plain = {"from_failure": False, "failures": None, "search": False, "split": "validation"}
        settings = self._settings.model_copy(update={"eval": self._settings.eval.model_copy(update=plain)})
        tasks, adapter = await self._tasks("validation"), self._adapter(step)
        result = await evaluate(
            self._policy, self._pools, tasks, settings, adapter, run=self._run, iteration=step, stage="validation"
        )
        if result.score is None:
            raise AgentRError(f"Every validation task failed, such as {result.failures[0]}")
        figures = result.as_json("episodes")
        history.add_validation(step, {key: figures[key] for key in _VALIDATION_FIGURES})
        if history.best_step == step:
            with staged(self._folder.best(step)) as folder:
                self._trainer.save(folder)
        recovery = "" if result.recovery is None else f", recovery {result.recovery:.2f}"
        log.info("Step %d: validation score %.2f%s.", step, result.score, recovery)
