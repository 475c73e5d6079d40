"""The loop of online RL. A step is done when its state is stored, which comes after its metrics and its validation."""

import logging
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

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
from agentr.online_rl.update import update_policy
from agentr.runtime.session import Session, progress
from agentr.seeds import derive_seed, shuffled
from agentr.stages.evaluate import evaluate_actor, limit_failures
from agentr.store.rl import STATE, RlFolder, copy_adapter, discard
from agentr.store.run import Run
from agentr.training.checkpoints import load_state, save_state
from agentr.training.trainer import Trainer, open_trainer
from agentr.types import Task

log = logging.getLogger(__name__)


async def learn(session: Session, run: Run) -> None:
    """Take the steps that are missing."""
    settings = session.settings
    critic = method_of(settings.rl).estimator == "ppo"
    await session.release()
    with open_trainer(settings, session.actor_before(1), derive_seed(settings.seed, "rl"), critic=critic) as trainer:
        await _Learner(session, run, trainer).run()


class _Learner:
    def __init__(self, session: Session, run: Run, trainer: Trainer) -> None:
        self._session = session
        self._settings = session.settings
        self._rl = session.settings.rl
        self._run = run
        self._folder = RlFolder(run)
        self._trainer = trainer
        self._template = load_text(session.settings, session.today).template

    async def run(self) -> None:
        rl, done = self._rl, self._restore()
        tasks = await self._tasks("train")
        history = History(self._run, done)
        with progress("rl", rl.steps, "step") as bar:
            bar.update(done)
            for step in range(done + 1, rl.steps + 1):
                figures = await self._step(step, tasks, history)
                bar.set_postfix(reward=f"{figures['reward']:.3f}", outcome=f"{figures['outcome']:.2f}", refresh=False)
                bar.update()
                history = History(self._run, step)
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
        return self._folder.step(step) if step else self._session.actor_before(1)

    async def _tasks(self, split: str) -> list[Task]:
        settings = self._settings
        validating = bool(self._rl.validate_every) or settings.eval.split == "validation"
        tasks = []
        for name, pool in self._session.pools.items():
            if split == "train":
                choice = settings.tasks.get(name) if isinstance(settings.tasks, dict) else settings.tasks
                ids = await choose_tasks(pool, split, choice, settings.seed, validating=validating)
            else:
                ids = shuffled(await choose_tasks(pool, split, None, ""), "validation")[: self._rl.validation_tasks]
            tasks += [Task(name, id) for id in ids]
        return tasks

    async def _sample(self, step: int, tasks: list[Task], dropped: Counter[str]) -> list[Group]:
        """Tasks are dealt from one shuffled pass after another."""
        session, settings, count = self._session, self._settings, self._rl.groups
        places = [divmod(place, len(tasks)) for place in range((step - 1) * count, step * count)]
        passes = {number: shuffled(tasks, settings.seed, "rl tasks", number) for number in {n for n, _ in places}}
        dealt = [passes[number][index] for number, index in places]
        draws: Counter[Task] = Counter()  # a task may come up twice in a step

        async def sample(task: Task) -> Group:
            draws[task] += 1
            seed = derive_seed(settings.seed, "rl", step, *task, draws[task])
            return await GroupSampler(session, task, seed, dropped).sample()

        groups: list[Group] = []
        await session.use(self._adapter(step - 1))
        faults = await session.for_tasks("rl", step, dealt, sample, groups.append)
        limit_failures(session, self._run, {"failed_tasks": len(faults), "failures": faults[:1]}, count)
        dropped["fault"] += len(faults) * self._rl.group_size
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

    async def _step(self, step: int, tasks: list[Task], history: History) -> dict[str, Any]:
        rl, trainer, started = self._rl, self._trainer, time.monotonic()
        dropped: Counter[str] = Counter()
        groups = await self._sample(step, tasks, dropped)
        figures = rollout_signals(groups)
        figures["sampling_seconds"] = round(time.monotonic() - started, 1)
        if rl.probe_every and (step - 1) % rl.probe_every == 0:
            figures |= probe_reasoning(trainer, self._template, groups)
        kept = [groups[i] for i in kept_groups(list(map(reward_spread, groups)), method_of(rl).keep, rl.keep_top_p)]
        dropped["filtered"] = figures["rollouts"] - sum(len(group.rollouts) for group in kept)
        if kept:
            figures |= update_policy(trainer, kept, self._settings, step, derive_seed(self._settings.seed, "rl", step))
        figures |= {"groups_kept": len(kept), "dropped": dict(+dropped)}
        figures["failed_tasks"] = dropped["fault"] // rl.group_size
        ringing = list(alarms([*history.steps, figures], list(history.validations.values())))
        figures |= {"alarms": [alarm.signal for alarm in ringing], "warnings": []}
        figures["collapse"] = next((alarm.sentence for alarm in ringing if alarm.fatal), None)
        for alarm in ringing:
            if not history.steps or alarm.signal not in history.steps[-1]["alarms"]:
                log.warning("Step %d: %s", step, alarm.sentence)
                figures["warnings"].append(alarm.sentence)
        self._run.record_metrics(step, "rl", figures | {"seconds": round(time.monotonic() - started, 1)})
        await self._store(step, history)
        return figures

    async def _store(self, step: int, history: History) -> None:
        for leftover in (self._folder.step(step), self._folder.best(step)):  # of an attempt that was cut off
            discard(leftover)
        with staged(self._folder.step(step)) as folder:
            self._trainer.save(folder)
        if self._rl.validate_every and step % self._rl.validate_every == 0:
            await self._validate(step, history)
        save_state(self._trainer, self._folder.step(step) / STATE, f"rl step {step}", {})

    async def _validate(self, step: int, history: History) -> None:
        session, settings = self._session, self._settings
        plain = {"recovery": False, "from_failure": False, "search": False, "split": "validation"}
        session.settings = settings.model_copy(update={"eval": settings.eval.model_copy(update=plain)})
        try:
            report = await evaluate_actor(session, self._adapter(step), step, tasks=await self._tasks("validation"))
        finally:
            session.settings = settings
        if report["score"] is None:
            raise AgentRError(f"Every validation task failed, such as {report['failures'][0]}")
        if report["score"] >= max(history.validations.values(), default=0):
            copy_adapter(self._folder.step(step), self._folder.best(step))
        shown = ("score", "interval", "tasks", "measures", "failed_tasks")
        self._run.record_metrics(step, "validation", {key: report[key] for key in shown})
        log.info("Step %d: validation score %.2f.", step, report["score"])
