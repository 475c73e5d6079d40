"""The solver's label for each step of a TextCraft episode.

The judge audit and the measures of reflection call a legal step useful if it brings an item that the goal still lacks,
even part of the amount. Any other legal step is useless: fetching or crafting for a distractor, fetching more than
enough, or `inventory`.

Where there are several recipes or kinds of an ingredient, any may be begun. After that, only the shortest way and the
one furthest along count. Spare planks from a batch count as held, so in 18 standard goals the solver's own fetch of
bamboo for sticks is useless. On the easy level, gathering materials for an ingredient that can be fetched is useless.
"""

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
