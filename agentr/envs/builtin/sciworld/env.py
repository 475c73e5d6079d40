"""ScienceWorld as an environment: one JVM an instance, started at the first reset and reused.

It runs version 1.2.3 (Apache-2.0) in Java, with none of its simplifications, and is tested with Java 17.

An episode follows these rules:

- First observation: The task's description, then the room.
- Outcome: The score divided by 100, partial credit included. A turn's reward is the change in it.
- Failure: A negative score, as after a wrong `focus on`, ends the episode with outcome 0.
- Length: 100 turns in evaluation, or `eval.max_turns`. The package's limit of 100 moves, of which one `wait` uses 11,
  does not apply.
- Reflection: `Action: reflect`, because `wait` is a real action.
- Menus: An ambiguous action gets a numbered menu, and the next action must be a number. Anything else closes the menu
  and is refused.
- Refusals: Unknown input, actions that the world rejects (`The door is not open.`, `The door is already open.`) and
  actions over 1,000 characters. They are recognised by the simulator's wording.
- Demonstration: The simulator's gold path, up to the step that ends the task. Its refused actions are left out if the
  rest scores as much.
- `expert()`: The rest of the gold path, after a walk back to the room where the actor left it. It is tried in the
  simulator first, and is `None` if it scores less than the gold path. It undoes nothing else, so a task that it gives
  up may still be solvable.
- Planted mistakes: Two refused actions: walking into a closed door, and one on the air.

Unlike the authors' code, Agent-R does not replace an invalid action with the most similar valid one.
"""

import re
from collections.abc import Sequence

from agentr.envs.builtin.sciworld import rules
from agentr.envs.builtin.sciworld.jvm import Jvm, find_jar, find_java
from agentr.envs.builtin.sciworld.plans import History, ways_on
from agentr.envs.builtin.sciworld.tasks import NUMBERINGS, Variation, choose_types, parse_task, split_tasks
from agentr.envs.options import one_of, whole
from agentr.errors import EnvironmentFault
from agentr.seeds import rng_for
from agentr.types import Step

MAX_JVMS = 1024
MAX_ACTION_CHARACTERS = 1000
_DOOR = re.compile(r"A door to the (.+) \(that is closed\)")


class ScienceWorld:
    """School science experiments.

    Args:
        jvms: This bounds the simulators.
        types: This chooses among the 30 types of task, as in `lifespan-*,find-*`.
        numbering: Ids such as `sciworld_536` are read as `agent-r` or as `agentgym` counts them.
    """

    instructions = rules.INSTRUCTIONS
    reflection_action = rules.REFLECTION_ACTION
    max_turns = rules.MAX_TURNS
    credit = rules.CREDIT

    def __init__(self, jvms: int = 4, types: str | Sequence[str] | None = None, numbering: str = "agent-r") -> None:
        self.max_instances = whole("jvms", jvms, 1, MAX_JVMS)
        self._numbering = one_of("numbering", numbering, NUMBERINGS)
        self._types = NUMBERINGS[self._numbering] if types is None else choose_types(types)
        find_jar()
        find_java()
        self._jvm: Jvm | None = None
        self._task: Variation | None = None
        self._outcome = 0.0
        self._played: History = []  # since the start
        self._solution: list[str] = []  # the last that the expert checked, from the start

    def tasks(self, split: str) -> list[str]:
        return split_tasks(self._types, split)

    def resolve_task(self, task: str) -> str:
        return str(parse_task(task, self._numbering))

    def reset(self, task: str, seed: int) -> str:
        """The variation fixes the whole world, so `seed` is not used."""
        wanted = parse_task(task, self._numbering)
        if wanted != self._task:
            self._task, self._solution = wanted, []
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
        step = Step(observation, reward, complete or score < 0, valid=not rules.is_refusal(observation))
        self._played.append((action, step))
        return step

    def outcome(self) -> float:
        return self._outcome

    def demonstration(self) -> list[str]:
        """Give the gold path up to the step that ends the task, without its refused actions if it can spare them."""
        jvm, task = self._playing()
        played = self._without_refusals([], jvm.gold_path(task))
        self._restart()
        return [action for action, _ in played]

    def expert(self) -> list[str] | None:
        """Give the rest of the gold path, after a walk back to it. None if that no longer scores as much.

        The simulator cannot be copied, so each plan is tried in it, and then the episode is replayed.
        """
        history = self._played
        if history and history[-1][1].done:
            return [] if self._outcome == 1 else None
        actions = [action for action, _ in history]
        if len(self._solution) <= len(actions) or self._solution[: len(actions)] != actions:
            try:
                plan = self._checked_plan(history)
            finally:
                self._try(actions)
            if plan is None:
                return None
            self._solution = actions + plan
        return self._solution[len(actions) :]

    def wrong_actions(self) -> list[str]:
        """Give two refused actions. A wrong room would not do, since most tasks give points for any first move."""
        _, task = self._playing()
        rooms = sorted(_DOOR.findall(self._restart()))
        rng = rng_for("sciworld", str(task))
        through_a_closed_door = f"go to {rng.choice(rooms)}" if rooms else "open air"
        return [through_a_closed_door, rng.choice(("pick up air", "activate air", "read air"))]

    def close(self) -> None:
        if self._jvm is not None:
            self._jvm.close()
            self._jvm = None

    def _playing(self) -> tuple[Jvm, Variation]:
        if self._jvm is None or self._task is None:
            raise EnvironmentFault("ScienceWorld has no episode. Call reset() first.")
        return self._jvm, self._task

    def _checked_plan(self, history: History) -> list[str] | None:
        jvm, task = self._playing()
        gold = self._without_refusals([], jvm.gold_path(task))
        wanted = sum(step.reward for _, step in gold)
        for plan in ways_on(self._restart(), history, gold):
            played = self._without_refusals([action for action, _ in history], plan)
            if played and round(sum(step.reward for _, step in history + played) - wanted, 2) >= 0:
                return [action for action, _ in played]
        return None

    def _without_refusals(self, before: Sequence[str], actions: Sequence[str]) -> History:
        """Play `actions` after `before`, until the episode ends. Refused ones are left out if the rest earn as much."""
        played = self._try([*before, *actions])[len(before) :]
        reached = self._outcome
        accepted = [action for action, step in played if step.valid]
        if len(accepted) == len(played):
            return played
        shorter = self._try([*before, *accepted])[len(before) :]
        return shorter if self._outcome >= reached else played

    def _restart(self) -> str:
        jvm, task = self._playing()
        description = jvm.load(task)
        room, _, _ = jvm.step("look around")
        self._outcome = 0.0  # any points that the start is worth count in the first step's reward
        self._played = []
        return rules.opening(description, room)

    def _try(self, actions: Sequence[str]) -> History:
        """Play actions from the start until the episode ends."""
        self._restart()
        played = []
        for action in actions:
            step = self.step(action)
            played.append((action, step))
            if step.done:
                break
        return played
