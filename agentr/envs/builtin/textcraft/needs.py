"""What a goal still lacks, given an inventory: the solver's view of which steps are of use."""

from collections.abc import Mapping
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from agentr.envs.builtin.textcraft.recipes import Recipe, RecipeBook, Stack

Stock = Mapping[str, int]


class _Route(NamedTuple):
    actions: int  # still to take
    lacking: frozenset[str]
    stock: Stock  # what is left afterwards


class Needs:
    def __init__(self, rules: RecipeBook, goal: str, fetchable: frozenset[str]) -> None:
        self._rules = rules
        self._goal = goal
        self._fetchable = fetchable
        self._from_nothing: dict[tuple[str | Recipe, int], int] = {}
        self._lacking = lru_cache(maxsize=256)(self._work_out)

    def lacking(self, inventory: Stock) -> frozenset[str]:
        """Find the items of which one more would help, on a shortest route or on the one that is furthest along."""
        return self._lacking(frozenset(inventory.items()))

    def _work_out(self, held: frozenset[Stack]) -> frozenset[str]:
        return self._item(self._goal, 1, dict(held)).lacking

    def _ingredient(self, name: str, count: int, stock: Stock) -> _Route:
        kinds = self._rules.members.get(name, [])
        if name in self._fetchable:  # the easy level hands out `planks`, so no kind of them is worth making
            held = next((item for item in (name, *kinds) if stock.get(item, 0) >= count), None)
            if held:
                return self._item(held, count, stock)
            route = self._item(name, count, stock)
            return route._replace(lacking=route.lacking.union(kinds))
        return self._choose([name, *kinds] if name in self._rules.recipes else list(kinds), count, stock)

    def _item(self, item: str, count: int, stock: Stock) -> _Route:
        missing = count - stock.get(item, 0)
        left = {**stock, item: max(0, -missing)}
        if missing <= 0:
            return _Route(0, frozenset(), left)
        if item in self._fetchable:
            return _Route(1, frozenset([item]), left)
        route = self._choose(list(self._rules.recipes[item]), missing, left)
        return route._replace(lacking=route.lacking | {item})

    def _craft(self, recipe: Recipe, count: int, stock: Stock) -> _Route:
        actions = batches = ceil(count / recipe.amount)
        lacking: frozenset[str] = frozenset()
        for name, each in recipe.ingredients:
            route = self._ingredient(name, each * batches, stock)
            actions, lacking, stock = actions + route.actions, lacking | route.lacking, route.stock
        return _Route(actions, lacking, {**stock, recipe.output: batches * recipe.amount - count})

    def _follow(self, way: str | Recipe, count: int, stock: Stock) -> _Route:
        if isinstance(way, str):
            return self._item(way, count, stock)
        return self._craft(way, count, stock)

    def _choose(self, ways: list[str | Recipe], count: int, stock: Stock) -> _Route:
        """Choose among the kinds of an ingredient, or the recipes of an item. Before any is begun, all are open."""
        routes = [self._follow(way, count, stock) for way in ways]
        best = min(routes, key=lambda route: route.actions)
        if len(routes) == 1 or not best.actions:
            return best
        saved = [self._in_full(way, count) - route.actions for way, route in zip(ways, routes, strict=True)]
        kept = (
            route.lacking
            for route, done in zip(routes, saved, strict=True)
            if route.actions == best.actions or done == max(saved)
        )
        return best._replace(lacking=frozenset().union(*kept))

    def _in_full(self, way: str | Recipe, count: int) -> int:
        if (way, count) not in self._from_nothing:
            self._from_nothing[way, count] = self._follow(way, count, {}).actions
        return self._from_nothing[way, count]
