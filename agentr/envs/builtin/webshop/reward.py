"""What a purchase earns: WebShop's formula, quirks included, so that scores compare with published ones.

    kind * (attributes met + options met + price within the cap) / (attributes + options + 1)

`kind` is 0, 0.1, 0.5 or 1, by the nouns that the two titles share and by the products' categories. Attributes and
options match fuzzily. As in the original, a chosen option is first reduced to a colour word that it contains, so even
the exact purchase can earn less than 1.

Two parts depend on what is installed. Keep them the same throughout a run, since replay compares rewards.

- For nouns, it uses spaCy with `en_core_web_lg` (AgentGym's), `_sm` (WebShop's) or `_md`, in that order. Otherwise it
  uses every word but numbers and function words.
- For colour words, it uses `color-words.json` in the data folder: a JSON list, such as the 102 words in WebShop's
  `web_agent_site/engine/normalize.py`. Otherwise it uses our own list of 69.

The reference is spaCy 3.8.11, `en_core_web_sm` 3.8.0 and WebShop's colour words. With it, the 6,910 purchases of a
goal's own product and options have a mean reward of 0.990, and 458 earn less than 1. The 1,823 other products on the
first result pages of the test goals have a mean of 0.272. Approximate nouns change 114 of the latter (mean 0.256) and
none of the former. Our colour words change 73 of the former (mean 0.992) and none of the latter.
"""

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
class PurchaseScorer:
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
        if not overlap:
            return 0.0
        if overlap < 0.1:
            return 0.1
        same_shelf = wanted.query == bought.query or len(set(wanted.categories).intersection(bought.categories)) >= 2
        return 1.0 if same_shelf or overlap > 0.2 else 0.5
