"""ScienceWorld as an environment: one JVM an instance, started at the first reset and reused."""

import re
from collections.abc import Sequence

from agentr.envs.builtin.sciworld import rules
from agentr.envs.builtin.sciworld.jvm import Jvm, find_jar, find_java
from agentr.envs.builtin.sciworld.tasks import NUMBERINGS, Task, choose_types, parse_task, split_tasks
from agentr.errors import EnvironmentFault
from agentr.seeds import rng_for
from agentr.types import Step

MAX_JVMS = 1024
MAX_ACTION_CHARACTERS = 1000
_DOOR = re.compile(r"A door to the (.+) \(that is closed\)")


class ScienceWorld:
    instructions = rules.INSTRUCTIONS
    reflection_action = rules.REFLECTION_ACTION
    max_turns = rules.MAX_TURNS
    credit = rules.CREDIT

    def __init__(self, jvms: int = 4, types: str | Sequence[str] | None = None, numbering: str = "agent-r") -> None:
        if type(jvms) is not int or not 1 <= jvms <= MAX_JVMS:
            raise ValueError(f"jvms must be a whole number from 1 to {MAX_JVMS:,}, not {jvms!r}.")
        self._numbering = str(numbering).lower()
        if self._numbering not in NUMBERINGS:
            raise ValueError(f"numbering must be {' or '.join(NUMBERINGS)}, not {numbering!r}.")
        self._types = NUMBERINGS[self._numbering] if types is None else choose_types(types)
        find_jar()
        find_java()
        self.max_instances = jvms
        self._jvm: Jvm | None = None
        self._task: Task | None = None
        self._outcome = 0.0

    def tasks(self, split: str) -> list[str]:
        return split_tasks(self._types, split)

    def resolve_task(self, task: str) -> str:
        return str(parse_task(task, self._numbering))

    def reset(self, task: str, seed: int) -> str:
        """The variation fixes the whole world, so `seed` is not used."""
        self._task = parse_task(task, self._numbering)
        if self._jvm is None or not self._jvm.alive:
            self.close()
            self._jvm = Jvm()
        return self._restart()

    def step(self, action: str) -> Step:
        jvm, _ = self._playing()
        if len(action) > MAX_ACTION_CHARACTERS:
            return Step(f"An action has at most {MAX_ACTION_CHARACTERS:,} characters.", 0.0, False, valid=False)
        observation, score, complete = jvm.step(action)
        rules.checked_text(observation)
        before, self._outcome = self._outcome, rules.outcome_of(score)
        reward = round(self._outcome - before, 2)
        return Step(observation, reward, complete or score < 0, valid=not rules.is_refusal(observation))

    def outcome(self) -> float:
        return self._outcome

    def demonstration(self) -> list[str]:
        """The gold path up to the step that ends the task, without its refused actions if it can spare them."""
        jvm, task = self._playing()
        played = self._try(jvm.gold_path(task))
        reached = self._outcome
        actions = [action for action, _ in played]
        accepted = [action for action, step in played if step.valid]
        if accepted != actions:
            shorter = self._try(accepted)
            if self._outcome >= reached:
                actions = [action for action, _ in shorter]
        self._restart()
        return actions

    def wrong_actions(self) -> list[str]:
        """Two refused actions. A walk into a wrong room would not do: most tasks give points for any first move."""
        _, task = self._playing()
        rooms = sorted(_DOOR.findall(self._restart()))
        rng = rng_for("sciworld", str(task))
        through_a_closed_door = f"go to {rng.choice(rooms)}" if rooms else "open air"
        return [through_a_closed_door, rng.choice(("pick up air", "activate air", "read air"))]

    def close(self) -> None:
        if self._jvm is not None:
            self._jvm.close()
            self._jvm = None

    def _playing(self) -> tuple[Jvm, Task]:
        if self._jvm is None or self._task is None:
            raise EnvironmentFault("ScienceWorld has no episode. Call reset() first.")
        return self._jvm, self._task

    def _restart(self) -> str:
        jvm, task = self._playing()
        description = jvm.load(task)
        room, _, _ = jvm.step("look around")
        self._outcome = 0.0  # any points that the start is worth count in the first step's reward
        return rules.opening(description, room)

    def _try(self, actions: Sequence[str]) -> list[tuple[str, Step]]:
        """Play actions from the start until the episode ends."""
        self._restart()
        played = []
        for action in actions:
            step = self.step(action)
            played.append((action, step))
            if step.done:
                break
        return played
