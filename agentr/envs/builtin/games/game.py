"""What the games share: task ids, and turns of several actions with their caps and the format penalty.

The task fixes the layout, and the episode's seed fixes only the payoffs and slips. An episode's outcome is success, 0
or 1. Its rewards serve RL alone. Task ids run from `train-0` to `train-4095`, `validation-0` to `validation-127` and
`test-0` to `test-255`; a bare number is a training task.

The actions of a reply run in order, and their rewards add up. `measures()` counts each case:

- `actions` counts a known action: it is played.
- `unknown_actions` counts an unknown action: the turn is refused and loses `format_penalty` (0.1), once; its known
  actions still run.
- `dropped_actions` counts an action over `actions_per_turn` or `max_actions`: it is dropped without penalty, and the
  observation says so.
- `actions_after_end` counts an action after a win or a fall: it is not played.
- `ineffective_actions` counts a move into a wall, a stuck box or, without slips, the lake's edge: it uses up a move; a
  turn of only such moves is refused, without the format penalty.

The episode ends once `max_actions` have been played. A reply without an `Action:` line never reaches the game.
"""

import random
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from agentr.envs.options import check_split, number
from agentr.seeds import rng_for
from agentr.types import Step

SPLIT_SIZES = {"train": 4096, "validation": 128, "test": 256}
SEPARATOR = "||"
RAGEN = "The rules and rewards follow RAGEN (Wang et al., 2025); the code and the tasks are Agent-R's own."
_TASK = re.compile(r"(?:(train|validation|test)[-_: ]?)?([0-9]{1,9})")
_COUNTED = ("actions", "ineffective_actions", "unknown_actions", "dropped_actions", "actions_after_end")


class TaskId(NamedTuple):
    split: str
    number: int

    def __str__(self) -> str:
        return f"{self.split}-{self.number}"


class Effect(NamedTuple):
    reward: float
    effective: bool = True  # False for an action that could not have changed anything


def parse_task(task: str) -> TaskId:
    """Read `test-3` in any spelling. A bare number is a training task."""
    found = _TASK.fullmatch(task.strip().lower())
    if not found or int(found[2]) >= SPLIT_SIZES[found[1] or "train"]:
        ranges = ", ".join(f"{split}-0 to {split}-{size - 1}" for split, size in SPLIT_SIZES.items())
        raise ValueError(f"there is no task {task[:80]!r}. The ids are {ranges}.")
    return TaskId(found[1] or "train", int(found[2]))


def spelling(action: str) -> str:
    """Strip an action of its case, spacing, quotes and full stop."""
    return " ".join(action.split()).strip(" .!'\"`*").casefold()


def either(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"


class Game(ABC):
    """The task fixes the layout. The seed fixes only `_noise`, which nothing in the first observation draws on."""

    blocking = False
    instructions: str
    _task: TaskId
    _noise: random.Random

    def __init__(self, actions_per_turn: int, max_actions: int, format_penalty: float) -> None:
        self._actions_per_turn = actions_per_turn
        self._max_actions = max_actions
        self._format_penalty = number("format_penalty", format_penalty, 0, 1000)
        self._counts: Counter[str] = Counter()

    @abstractmethod
    def _start(self) -> None:
        """Set up the task just named."""

    @abstractmethod
    def _actions(self) -> Sequence[str]: ...

    @abstractmethod
    def _play(self, action: str) -> Effect: ...

    @abstractmethod
    def _ending(self) -> str | None:
        """Say how the game ended, if it has."""

    @abstractmethod
    def _view(self) -> str: ...

    @abstractmethod
    def outcome(self) -> float: ...

    def tasks(self, split: str) -> list[str]:
        check_split(split, SPLIT_SIZES)
        return [str(TaskId(split, index)) for index in range(SPLIT_SIZES[split])]

    def resolve_task(self, task: str) -> str:
        return str(parse_task(task))

    def reset(self, task: str, seed: int) -> str:
        self._task = parse_task(task)
        self._noise = rng_for("noise", str(self._task), seed)
        self._counts = Counter()
        self._start()
        return self._view()

    def step(self, action: str) -> Step:
        if self._over():
            return Step("The game is over.", 0.0, True, valid=False)
        known = {spelling(name): name for name in self._actions()}
        written = [word for piece in action.split(SEPARATOR) if (word := spelling(piece))] or [""]
        # As in RAGEN, the turn's cap comes first, so an unknown action beyond it costs nothing.
        taken = written[: self._actions_per_turn]
        asked = [known[word] for word in taken if word in known]
        turn = Counter(unknown_actions=len(taken) - len(asked), dropped_actions=len(written) - len(taken))
        reward = -self._format_penalty if turn["unknown_actions"] else 0.0
        for name in asked:
            if self._ending():
                turn["actions_after_end"] += 1
            elif self._counts["actions"] + turn["actions"] == self._max_actions:
                turn["dropped_actions"] += 1
            else:
                effect = self._play(name)
                reward += effect.reward
                turn.update(actions=1, ineffective_actions=int(not effect.effective))
        self._counts.update(turn)
        valid = not turn["unknown_actions"] and turn["ineffective_actions"] < turn["actions"]
        return Step(self._observation(turn), round(reward, 9) + 0.0, self._over(), valid)

    def measures(self) -> dict[str, float]:
        return {name: float(self._counts[name]) for name in _COUNTED}

    def _over(self) -> bool:
        return bool(self._ending()) or self._counts["actions"] == self._max_actions

    def _observation(self, turn: Counter[str]) -> str:
        notes = []
        if turn["unknown_actions"]:
            notes.append(f"Unknown action. Use {either(self._actions())}.")
        if turn["actions"] and turn["ineffective_actions"] == turn["actions"]:
            notes.append("Blocked.")
        if dropped := turn["dropped_actions"]:
            notes.append(f"Dropped {dropped} action{'s' * (dropped > 1)} over the limit.")
        if self._over():
            notes.append(self._ending() or "Out of moves.")
        return "\n".join(filter(None, [" ".join(notes), self._view()]))
