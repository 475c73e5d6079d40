"""Scripted actions: a purchase of the goal's product from any page, and a wrong turn to recover from."""

import re
from typing import TYPE_CHECKING

from agentr.envs.builtin.webshop.goals import Goal
from agentr.envs.builtin.webshop.pages import BUY, NEXT, PAGE_SIZE, PREVIOUS, Details, Item, Page, Results
from agentr.seeds import rng_for

if TYPE_CHECKING:
    from agentr.envs.builtin.webshop.catalogue import Catalogue

_DETOURS_TRIED = 50


def _query(text: str) -> str:
    """Text that can stand between an action's brackets."""
    return " ".join(re.sub(r"[\[\]]", " ", text).lower().split()).removeprefix("find me ")


def purchase(catalogue: "Catalogue", goal: Goal) -> list[str]:
    """Empty if no search reaches the product. The instruction's words come first: an actor cannot know the title."""
    product = goal.product
    for query in map(_query, (goal.wish, product.title, f"{product.title} {goal.wish} {product.description}")):
        asins = [hit.asin for hit in catalogue.index.search(query)]
        if product.asin in asins:
            labels = [*[NEXT] * (asins.index(product.asin) // PAGE_SIZE), product.asin, *goal.options.values(), BUY]
            return [f"search[{query}]", *(f"click[{label}]" for label in labels)]
    return []


def purchase_from(page: Page, catalogue: "Catalogue", goal: Goal) -> list[str] | None:
    """The shorter way on: through the pages that are open, or by a new search. None if neither reaches the product."""
    labels = _clicks_from(page, goal)
    by_clicks = [f"click[{label}]" for label in labels or ()]
    return min(filter(None, (by_clicks, purchase(catalogue, goal))), key=len, default=None)


def _clicks_from(page: Page, goal: Goal) -> list[str] | None:
    if isinstance(page, Item) and page.product is goal.product:
        return [*(value for name, value in choices(goal).items() if page.chosen.get(name) != value), BUY]
    if isinstance(page, Item | Details):
        previous = page.results if isinstance(page, Item) else page.item
        onward = _clicks_from(previous, goal)
        return onward and [PREVIOUS, *onward]
    if isinstance(page, Results) and goal.product in page.hits:
        ahead = page.hits.index(goal.product) // PAGE_SIZE + 1 - page.number
        paging = [NEXT] * max(0, ahead) + [PREVIOUS] * max(0, -ahead)
        return [*paging, goal.product.asin, *choices(goal).values(), BUY]
    return None


def choices(goal: Goal) -> dict[str, str]:
    """What clicking the goal's options leaves chosen. A value may belong to two options, or be no legal label."""
    item = Item(Results(()), goal.product)
    for value in goal.options.values():
        after = item.click(value)
        if isinstance(after, Item) and value and not re.search(r"[\[\n]", value):
            item = after
    return item.chosen


def detour(catalogue: "Catalogue", goal: Goal) -> list[str]:
    """Search for another kind of product, and open one. Nothing is bought, so the task can still be solved."""
    rng = rng_for("webshop detour", goal.product.asin, goal.options)
    for other in rng.choices(catalogue.products, k=_DETOURS_TRIED):
        query = _query(other.query or other.title)
        shown = catalogue.index.search(query)[:PAGE_SIZE]
        if shown and all(hit is not goal.product for hit in shown) and shown[0].query != goal.product.query:
            return [f"search[{query}]", f"click[{shown[0].asin}]"]
    return [f"click[{NEXT}]", f"click[{goal.product.asin}]"]  # a shop of one kind: clicks before any search
