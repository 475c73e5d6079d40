"""A plan for any goal: short, though not always the shortest."""

from collections import Counter
from collections.abc import Mapping
from math import ceil

from agentr.envs.builtin.textcraft.recipes import Recipe, RecipeBook


def direct_plan(recipe: Recipe, held: Mapping[str, int]) -> list[str]:
    """The plan where every ingredient can be fetched."""
    gets = (f"get {count} {name}" for name, count in recipe.ingredients if held.get(name, 0) < count)
    return [*gets, recipe.command]


def plan(rules: RecipeBook, goal: str) -> list[str]:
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
        recipe = simplest(rules, name)
        batches = ceil(needed[name] / recipe.amount)
        crafts += [recipe.command] * batches
        for ingredient, count in recipe.ingredients:
            needed[ingredient] += count * batches
    return gets[::-1] + crafts[::-1]


def simplest(rules: RecipeBook, item: str, held: Mapping[str, int] = {}) -> Recipe:
    """The item's shallowest recipe, or the one of those that yields most, with an item in place of each tag.

    A recipe whose ingredients are all `held` comes before any other, and so does a kind of which enough is held.
    """

    def kind(name: str, count: int) -> str:
        return min(rules.members.get(name, [name]), key=lambda each: (held.get(each, 0) < count, rules.depth[each]))

    def rank(recipe: Recipe) -> tuple[bool, int, int]:
        lacking = any(held.get(kind(name, count), 0) < count for name, count in recipe.ingredients)
        return lacking, rules.recipe_depth(recipe), -recipe.amount

    recipe = min(rules.recipes[item], key=rank)
    return recipe._replace(ingredients=tuple((kind(name, count), count) for name, count in recipe.ingredients))
