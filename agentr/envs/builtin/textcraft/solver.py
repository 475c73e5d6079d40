"""A plan for any goal: short, though not always the shortest."""

from collections import Counter
from math import ceil

from agentr.envs.builtin.textcraft.recipes import Recipe, Rules


def direct_plan(recipe: Recipe) -> list[str]:
    """The plan where every ingredient can be fetched."""
    return [*(f"get {count} {name}" for name, count in recipe.ingredients), recipe.command]


def plan(rules: Rules, goal: str) -> list[str]:
    """Fetch each raw item once, in its full amount, then craft from the bottom up."""
    needed = Counter({goal: 1})
    gets: list[str] = []
    crafts: list[str] = []
    # Going down the graph, an item's whole demand is known before it is reached.
    for name in reversed(rules.order):
        if not needed[name]:
            continue
        if name in rules.raw:
            gets.append(f"get {needed[name]} {name}")
            continue
        recipe = _simplest(rules, name)
        batches = ceil(needed[name] / recipe.amount)
        crafts += [recipe.command] * batches
        for ingredient, count in recipe.ingredients:
            needed[ingredient] += count * batches
    return gets[::-1] + crafts[::-1]


def _simplest(rules: Rules, item: str) -> Recipe:
    """The item's shallowest recipe, or the one of those that yields most, with an item in place of each tag."""
    recipe = min(rules.recipes[item], key=lambda recipe: (rules.recipe_depth(recipe), -recipe.amount))
    ingredients = tuple(
        (min(rules.members.get(name, [name]), key=rules.depth.__getitem__), count) for name, count in recipe.ingredients
    )
    return recipe._replace(ingredients=ingredients)
