"""An expert that finishes a goal from any inventory, and can say why it takes each step.

Each step depends on the inventory alone: go down from the goal to the first ingredient that is short, and fetch or
craft it. Every thought walks that whole way and says what is held. So it differs from the thought before by one
addition or subtraction, and a very small model has nothing to keep in mind.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from agentr.chat.replies import format_reply
from agentr.envs.builtin.textcraft.recipes import Recipe, RecipeBook
from agentr.envs.builtin.textcraft.solver import simplest

STACK = 64  # fetching is free, so a whole stack spares the counting of raw items


def expert_steps(rules: RecipeBook, goal: str, inventory: Mapping[str, int], *, thoughts: bool) -> Iterator[str]:
    held = Counter(inventory)
    while True:
        chain = [simplest(rules, goal, held)]
        while (short := _first_short(chain[-1], held)) and short not in rules.raw:
            chain.append(simplest(rules, short, held))
        recipe = chain[-1]
        action = f"get {STACK} {short}" if short else recipe.command
        yield format_reply(action, " ".join(_stock(rules, link, held) for link in chain)) if thoughts else action
        if short:
            held[short] += STACK
        elif len(chain) == 1:
            return
        else:
            held.subtract(dict(recipe.ingredients))
            held[recipe.output] += recipe.amount


def _first_short(recipe: Recipe, held: Mapping[str, int]) -> str | None:
    return next((name for name, count in recipe.ingredients if held[name] < count), None)


def _stock(rules: RecipeBook, recipe: Recipe, held: Mapping[str, int]) -> str:
    """Go through a recipe's ingredients, as far as the first that is short."""
    said = []
    for name, count in recipe.ingredients:
        amount = "" if name in rules.raw else f"have {held[name]}, "
        said.append(f"{count} {name} ({amount}{'short' if held[name] < count else 'ok'})")
        if held[name] < count:
            break
    return f"{recipe.output} using {', '.join(said)}."
