"""An environment's own label for each step of a stored episode, for the audit and the measures of reflection."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

from agentr.chat.turns import Turn
from agentr.envs.contract import Hooks
from agentr.envs.registry import BUILT_IN, EnvSpec, env_name, find_class, load_env
from agentr.envs.traits import defines
from agentr.errors import EnvironmentFault, UsageError

StepLabel = Literal["refused", "useless", "useful", "reflection"]
Labeller = Callable[[str, Iterable[Turn]], list[StepLabel]]
_VERDICTS = ("useful", "useless", "refused")


def step_labeller(spec: EnvSpec) -> Labeller | None:
    """Return a function from a task and its turns to their labels, or None if the class has no `label_steps`."""
    if not defines(spec.cls, Hooks.label_steps):
        return None
    return partial(_label_turns, spec.name, spec.cls(**spec.options))


def built_in_labeller(reference: str, options: Mapping[str, Any]) -> Labeller | None:
    """As `step_labeller`, for the `--env` of a stored run. No user's code is imported."""
    used = str(options.get("use", reference))
    path = BUILT_IN.get(used.lower(), used)
    if path not in BUILT_IN.values() or not path.startswith("agentr.envs.builtin."):
        return None
    try:
        cls = find_class(path)
    except UsageError:  # its extra is not installed, and a report needs none
        return None
    if not defines(cls, Hooks.label_steps):
        return None
    try:
        return step_labeller(load_env(reference, options))
    except ValueError as error:
        raise UsageError(f"envs.{env_name(reference)} in the run's config.json: {error}") from error


def _label_turns(name: str, env: Hooks, task: str, turns: Iterable[Turn]) -> list[StepLabel]:
    turns = list(turns)
    steps = [(turn.action or "", turn.observation) for turn in turns if turn.reaches_environment]
    verdicts: Any = env.label_steps(task, steps)
    if not isinstance(verdicts, list) or len(verdicts) != len(steps) or any(v not in _VERDICTS for v in verdicts):
        raise EnvironmentFault(f"{name}.label_steps() must return a list with one of {_VERDICTS} for each step.")
    remaining = iter(verdicts)
    labels: list[StepLabel] = []
    for turn in turns:
        if turn.reaches_environment:
            labels.append(next(remaining))
        elif turn.reflection:
            labels.append("reflection")
        else:
            labels.append("refused")
    return labels
