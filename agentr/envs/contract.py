"""What an environment must do and may do, and the checks on what it returns.

An environment is a plain class that inherits from nothing here. It has the members of `Environment`, any of the methods
of `Hooks`, and any of the attributes in traits.py. A method may be `async`, unless its docstring says otherwise.

The constructor's keyword arguments come from the settings `envs.NAME`; it raises `ValueError` or `UsageError` for bad
ones.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from agentr.chat.messages import Conversation
from agentr.chat.replies import Reply
from agentr.errors import EnvironmentFault, RewardFault
from agentr.files import sanitize
from agentr.types import Step

MAX_OBSERVATION_CHARACTERS = 4_000_000
_ROUNDING = 1e-6


class Played(NamedTuple):
    """A step, and what is stored with it."""

    step: Step
    recorded: str = ""  # what the step drew from outside, which a replay hands back
    counted: tuple[str, ...] = ()  # events that the search's figures count, such as a result that was cut
    results: tuple[str, ...] = ()  # one for each call, where a reply made several
    prompt: Conversation | None = None  # the next one, unless it is the last one, the reply and the observation
    reason: str = ""  # for the reward of an episode that ends here. People read it, and no model


class Environment(Protocol):
    instructions: str  # the system prompt; `reset` may set it for its task

    def tasks(self, split: str) -> list[str]:
        """List the task ids of "train" or "test", and of "validation" if there is such a split."""

    def reset(self, task: str, seed: int) -> str:
        """Start an episode, and return its first observation."""

    def step(self, action: str) -> tuple[str, float, bool] | Step:
        """Return the observation, this turn's reward, and whether the episode is over."""


class Hooks(Protocol):
    """An environment may define any of these.

    The core names them by this class, as in `pool.offers(Hooks.expert)`.
    """

    def outcome(self) -> float:
        """Return the outcome so far, from 0 to 1. Without it, that is the sum of rewards, scaled by `reward_range`."""

    def measures(self) -> Mapping[str, float]:
        """Return named figures of the episode so far, which evaluation averages."""

    def out_of_turns(self) -> float:
        """Return a reward for an episode of RL that the turn cap ended, in place of 0.

        Define it if failure earns less than 0, or a policy can learn to stall.
        """

    def step_reply(self, action: str, reply: str, recorded: str) -> Played:
        """Take the place of `step`, to score a reply's form or to draw on something unrepeatable.

        On replay, `recorded` is what the step returned as such before.
        """

    def snapshot(self) -> Any:
        """Return the present state. With `restore`, it takes the place of replay."""

    def restore(self, state: Any) -> None:
        """Go back to a state. One is restored many times, on any instance that was reset to its task and seed."""

    def demonstration(self) -> Sequence[str]:
        """List actions that solve the task just reset, for the warm start. Each may be a reply with its thought."""

    def expert(self) -> Sequence[str] | None:
        """List actions that finish from the present state, for guidance, or return None if the task is lost."""

    def reached_tasks(self) -> Sequence[str]:
        """List other tasks that this episode's actions would have solved, for hindsight and grafts.

        `reset` must take these ids, though `tasks` need not list them. Grafts play actions that no model chose.
        """

    def demonstration_tasks(self) -> Sequence[str]:
        """List training ids in the order that the warm start takes them, in place of a draw."""

    def wrong_actions(self) -> Sequence[str]:
        """List mistakes for the start of the task just reset.

        Two are planted to measure recovery. Without it, two meaningless actions are.
        """

    def label_steps(self, task: str, steps: Sequence[tuple[str, str]]) -> list[str]:
        """Label each (action, observation) of a stored episode "useful", "useless" or "refused".

        `audit` and the measures of reflection use it, and an expert guide blames no useful step. It is never `async`,
        and is called on an instance of its own, which plays no episode and is not closed.
        """

    def resolve_task(self, task: str) -> str:
        """Return a task's own id for any accepted spelling. Raise `ValueError` if there is no such task."""

    def task_fields(self, task: str) -> Mapping[str, Any]:
        """Return a task's fields, by which `--by` groups scores."""

    def close(self) -> None:
        """Release what the instance holds."""

    # The rest serve `--env agent`, whose program keeps the conversation itself.

    def step_message(self, reply: Reply, recorded: str) -> Played:
        """Do as `step_reply`, given the whole reply. It may return the next `prompt`."""

    def recall(self, recorded: str) -> None:
        """Receive the record of the first step, before a replay's reset."""

    def abandon(self) -> None:
        """Learn that nobody will step the episode again. It is quick, and never `async`."""


def checked_played(value: Any) -> Played:
    if not isinstance(value, Played) or not isinstance(value.recorded, str):
        raise EnvironmentFault(f"step_reply() must return Played(step, recorded text), not {str(value)[:80]}.")
    results = tuple(map(sanitize, value.results))
    recorded, reason = sanitize(value.recorded), sanitize(value.reason)
    return value._replace(step=checked_step(value.step), recorded=recorded, results=results, reason=reason)


def checked_observation(value: Any, method: str) -> str:
    if not isinstance(value, str):
        raise EnvironmentFault(f"{method}() must give its observation as a string, not {type(value).__name__}.")
    if len(value) > MAX_OBSERVATION_CHARACTERS:
        raise EnvironmentFault(
            f"{method}() gave {len(value):,} characters; the limit is {MAX_OBSERVATION_CHARACTERS:,}."
        )
    return sanitize(value)


def checked_step(value: Any) -> Step:
    if not isinstance(value, Step) and not (isinstance(value, tuple | list) and len(value) == 3):
        raise EnvironmentFault(
            f"step() must return (observation, reward, done) or an agentr.Step, not {str(value)[:80]}."
        )
    step = Step(*value)
    observation = checked_observation(step.observation, "step")
    reward = _finite(step.reward, "step() gave the reward")
    return Step(observation, reward, _truth(step.done, "done"), _truth(step.valid, "valid"))


def _truth(value: Any, name: str) -> bool:
    """A text or a dict would pass for true, whatever it says."""
    plain = _scalar(value)
    if plain is not None and not (isinstance(plain, int | float) and plain in (0, 1)):
        raise EnvironmentFault(f"step() gave {name} as {value!r:.80}. It must be True or False.")
    return bool(plain)


def _scalar(value: Any) -> Any:
    """A NumPy or PyTorch array of one value stands for that value."""
    if hasattr(value, "item"):
        with suppress(TypeError, ValueError, RuntimeError):
            return value.item()
    return value


def scaled_outcome(total: float, reward_range: tuple[float, float]) -> float:
    low, high = reward_range
    outcome = (total - low) / (high - low)
    if not -_ROUNDING <= outcome <= 1 + _ROUNDING:
        raise RewardFault(
            f"The rewards add up to {total:g}, outside reward_range ({low:g}, {high:g}). step() returns what one "
            "turn earned, not a running score. Declare the true reward_range, or define outcome()."
        )
    return _clamped(outcome)


def checked_outcome(value: Any) -> float:
    outcome = _finite(value, "outcome() gave")
    if not -_ROUNDING <= outcome <= 1 + _ROUNDING:
        raise RewardFault(f"outcome() gave {outcome:g}; it must lie between 0 and 1.")
    return _clamped(outcome)


def checked_reward(value: Any, method: str) -> float:
    return _finite(value, f"{method}() gave")


def checked_measures(value: Any) -> dict[str, float]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise RewardFault(f"measures() must return a dict from names to numbers, not {str(value)[:80]}.")
    return {sanitize(name): _finite(figure, f"measures() gave {name!r} as") for name, figure in value.items()}


def _clamped(outcome: float) -> float:
    # Rounded, so that ten rewards of 0.1 reach an alpha of 1.
    return min(1.0, max(0.0, round(outcome, 9)))


def _finite(value: Any, what: str) -> float:
    plain = _scalar(value)
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(plain, str | bytes) and math.isfinite(plain):
            return float(plain)
    raise RewardFault(f"{what} {value!r:.80}, which is not a finite number.")
