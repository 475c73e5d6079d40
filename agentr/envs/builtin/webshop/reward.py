"""What a purchase earns: WebShop's formula, quirks included, so that scores compare with published ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rapidfuzz import fuzz, utils

from agentr.envs.builtin.webshop.goals import Goal
from agentr.envs.builtin.webshop.products import Product
from agentr.envs.builtin.webshop.words import Nouns

_SIMILAR = 85
_LATIN_1 = dict.fromkeys(range(128, 256))  # the original's fuzzy matcher deletes these characters


def _similar(first: str, second: str) -> bool:
    texts = (utils.default_process(text.translate(_LATIN_1)) for text in (first, second))
    return round(fuzz.token_set_ratio(*texts)) > _SIMILAR


def _has(product: Product, attribute: str) -> bool:
    if any(_similar(own, attribute) for own in product.attributes):
        return True
    return any(attribute in text.lower() for text in (product.title, " ".join(product.bullets), product.description))


@dataclass(frozen=True)
class Scorer:
    nouns: Nouns
    colours: Sequence[str]

    def reward(self, goal: Goal, bought: Product, choices: Collection[str]) -> float:
        attributes = goal.product.wanted_attributes
        # Only the choice is reduced to its colour, so the right one can miss: "peppermint" becomes "mint".
        chosen = [next((colour for colour in self.colours if colour in choice), choice) for choice in choices]
        hits = sum(_has(bought, attribute) for attribute in attributes) + (bought.price <= goal.cap)
        hits += sum(any(_similar(c, f"{name} {value}") for c in chosen) for name, value in goal.options.items())
        return hits / (len(attributes) + len(goal.options) + 1) * self._kind(goal.product, bought)

    def _kind(self, wanted: Product, bought: Product) -> float:
        """How far the purchase is the right kind of thing."""
        nouns = self.nouns(wanted.title)
        overlap = len(set(nouns).intersection(self.nouns(bought.title))) / len(nouns) if nouns else 0.2
        if overlap < 0.1:
            return 0.1 if overlap else 0.0
        same_shelf = wanted.query == bought.query or len(set(wanted.categories).intersection(bought.categories)) >= 2
        return 1.0 if same_shelf or overlap > 0.2 else 0.5
