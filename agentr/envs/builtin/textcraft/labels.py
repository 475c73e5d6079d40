"""The solver's label for each step of a TextCraft episode."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal

from agentr.chat.turns import Turn
from agentr.envs.builtin.textcraft.env import TextCraft
from agentr.envs.registry import EnvSpec
from agentr.errors import ReplayMismatch

StepLabel = Literal["refused", "useless", "useful", "reflection"]
Labeller = Callable[[str, Iterable[Turn]], list[StepLabel]]


def step_labeller(spec: EnvSpec) -> Labeller | None:
    """`label_steps` for this environment's level, or None if it is not TextCraft."""
    return partial(label_steps, TextCraft(**spec.options)) if spec.cls is TextCraft else None


def label_steps(env: TextCraft, task: str, turns: Iterable[Turn]) -> list[StepLabel]:
    """Play the turns again. A legal step is useful if it brings an item that the goal still lacked."""
    env.reset(task, 0)
    labels: list[StepLabel] = []
    for turn in turns:
        if turn.reflection or turn.action is None:
            labels.append("reflection" if turn.reflection else "refused")
            continue
        before = env.inventory
        step = env.step(turn.action)
        if step.observation != turn.observation:
            raise ReplayMismatch(f"{turn.action!r} gives {step.observation!r}, not {turn.observation!r}.")
        gained = [item for item, count in env.inventory.items() if count > before.get(item, 0)]
        useful = gained and not env.lacking(before).isdisjoint(gained)
        labels.append("useful" if useful else "useless" if step.valid else "refused")
    return labels
