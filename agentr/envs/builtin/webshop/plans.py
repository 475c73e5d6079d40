"""Scripted actions: a purchase of the goal's product, and a wrong turn to recover from."""

import re
from typing import TYPE_CHECKING

from agentr.envs.builtin.webshop.goals import Goal
from agentr.envs.builtin.webshop.pages import BUY, NEXT, PAGE_SIZE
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


def detour(catalogue: "Catalogue", goal: Goal) -> list[str]:
    """Search for another kind of product, and open one. Nothing is bought, so the task can still be solved."""
    rng = rng_for("webshop detour", goal.product.asin, goal.options)
    for other in rng.choices(catalogue.products, k=_DETOURS_TRIED):
        query = _query(other.query or other.title)
        shown = catalogue.index.search(query)[:PAGE_SIZE]
        if shown and all(hit is not goal.product for hit in shown) and shown[0].query != goal.product.query:
            return [f"search[{query}]", f"click[{shown[0].asin}]"]
    return [f"click[{NEXT}]", f"click[{goal.product.asin}]"]  # a shop of one kind: clicks before any search
