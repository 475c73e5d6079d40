"""What an environment must do, and the checks on what it returns.

An environment is a plain class. `reset` may set `instructions` and `reply_grammar` for its task.
Beyond `Environment`, it may define any of:

- `reward_range = (low, high)`: scales the summed rewards to an outcome (default 0 to 1).
- `outcome() -> float`: the outcome so far, from 0 to 1, in place of that sum.
- `measures() -> dict[str, float]`: named figures of the episode so far, which evaluation averages.
- `out_of_turns() -> float`: in RL, a reward for an episode that the turn cap ended.
- `reflection_action`: the action of a reflection turn (default "wait").
- `reply_grammar`: a `chat.grammar.Grammar` that reads and writes its replies, in place of `Action: ...`.
- `step_reply(action, reply, recorded) -> Played`: called in place of `step`, by an environment that scores a reply's
  form or draws on something unrepeatable. On replay, `recorded` is what the step returned as such before.
- `repeatable = False`: observations may differ between plays, as with a clock or new ids. Each row is then one play.
- `snapshot() -> state` and `restore(state)`: they take the place of replay. A state is restored many times, and on
  any instance that was reset to the same task and seed.
- `inline_reflections = True`: on the class, it makes `splice.style` default to `inline`.
- `takes_rubric = True`: on the class, it turns the argument `rubric` into a `rubric.Rubric`, which grades episodes.
- `demonstration() -> list[str]`: actions that solve the task just reset. Each may be a whole reply with its thought.
- `expert() -> list[str] | None`: the same from the state that it is now in, or None if the task is lost.
- `format_demonstrations = True`: its demonstrations teach only the format, so the warm start keeps those that fail.
- `demonstration_tasks() -> list[str]`: training ids in the order that the warm start takes them, in place of a draw.
- `wrong_actions() -> list[str]`: mistakes to plant at the start of the task just reset, to measure recovery.
- `resolve_task(task) -> str`: a task's own id for any accepted spelling; `ValueError` if there is no such task.
- `close()`: release what the instance holds.
- `blocking = False`: its methods are quick and never wait, so they need no thread.
- `slow_start = True`: its first instance loads what later ones share, so making that one may take an hour.
- `max_instances`: the most instances that may be alive at once.
- `max_turns`: its default turn cap in evaluation.
- `credit`: a sentence on its origin and terms, for dataset cards.

These serve `--env agent`, whose program keeps the conversation itself:

- `step_message(reply, recorded) -> Played`: as `step_reply`, given the whole `Reply`. It may return the next `prompt`.
- `recall(recorded)`: before a replay's reset, it is given the record of the first step.
- `abandon()`: a quick, plain method, called when nobody will step the episode again.
- `last_words`: text that is added to the message about a call that hangs.
- `starts_programs = True`: its argument `withheld` names the variables that hold the keys of the run's models.
- `default_instances`: the size of its pool, unless `pool.max_instances` is set.

Any other method may be `async`. The constructor's keyword arguments come from the settings `envs.NAME`; it raises
`ValueError` or `UsageError` for bad ones.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from agentr.chat.messages import Conversation
from agentr.errors import EnvironmentFault, RewardFault
from agentr.files import sanitize
from agentr.types import Step

MAX_OBSERVATION_CHARACTERS = 4_000_000
_ROUNDING = 1e-6


class Environment(Protocol):
    instructions: str

    def tasks(self, split: str) -> list[str]: ...

    def reset(self, task: str, seed: int) -> str: ...

    def step(self, action: str) -> tuple[str, float, bool] | Step: ...


class Played(NamedTuple):
    step: Step
    recorded: str = ""
    counted: tuple[str, ...] = ()  # events that the search's figures count, such as a result that was cut
    results: tuple[str, ...] = ()  # one for each call, where a reply made several
    prompt: Conversation | None = None  # the next one, unless it is the last one, the reply and the observation


def checked_played(value: Any) -> Played:
    if not isinstance(value, Played) or not isinstance(value.recorded, str):
        raise EnvironmentFault(f"step_reply() must return Played(step, recorded text), not {str(value)[:80]}.")
    results = tuple(map(sanitize, value.results))
    return Played(checked_step(value.step), sanitize(value.recorded), value.counted, results, value.prompt)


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
