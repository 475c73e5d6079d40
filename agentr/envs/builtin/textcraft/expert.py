"""An expert that finishes a goal from any inventory, and can say why it takes each step.

Each step depends on the inventory alone: go down from the goal to the first ingredient that is short, and fetch or
craft it. So no step needs more arithmetic than one addition, which a very small model can learn.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agentr.chat.replies import format_reply
from agentr.envs.builtin.textcraft.recipes import Recipe, RecipeBook
from agentr.envs.builtin.textcraft.solver import simplest

STACK = 64  # fetching is free, so a whole stack spares the counting of raw items


class _Link(NamedTuple):
    recipe: Recipe
    wanted: int  # of its output


def expert_steps(rules: RecipeBook, goal: str, inventory: Mapping[str, int], *, thoughts: bool) -> Iterator[str]:
    held = Counter(inventory)
    known: list[Recipe] = []  # the recipes that the thoughts have looked up and are still working on
    while True:
        chain = [_Link(simplest(rules, goal, held), 1)]
        while (short := _first_short(chain[-1].recipe, held)) and short[0] not in rules.raw:
            chain.append(_Link(simplest(rules, short[0], held), short[1]))
        said = [f"{link.recipe.output} using {link.recipe.pieces}." for link in chain if link.recipe not in known]
        known = [link.recipe for link in chain]
        recipe, wanted = chain[-1]
        if short:
            action = f"get {STACK} {short[0]}"
            held[short[0]] += STACK
            said = said or [f"Also {short[0]}."]
        else:
            action = recipe.command
            held.subtract(dict(recipe.ingredients))
            held[recipe.output] += recipe.amount
            if len(chain) > 1:
                said.append(_tally(recipe.output, held[recipe.output], wanted))
            else:
                said.append(f"Now {goal}.")
        yield format_reply(action, " ".join(said)) if thoughts else action
        if not short and len(chain) == 1:
            return


def _first_short(recipe: Recipe, held: Mapping[str, int]) -> tuple[str, int] | None:
    return next(((name, count) for name, count in recipe.ingredients if held[name] < count), None)


def _tally(item: str, count: int, wanted: int) -> str:
    return f"{item}: need {wanted}, this makes {count}, {'enough' if count >= wanted else 'again'}."
