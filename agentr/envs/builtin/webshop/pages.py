"""The shop's pages: what each shows, and where a click leads."""

import json
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from agentr.envs.builtin.webshop.products import Product

PAGE_SIZE = 10
BACK, PREVIOUS, NEXT, BUY = "Back to Search", "< Prev", "Next >", "Buy Now"


class Tab(Enum):
    DESCRIPTION = auto()
    FEATURES = auto()
    REVIEWS = auto()


_TABS = {tab.name.lower(): tab for tab in Tab}


def _joined(*pieces: str) -> str:
    return " [SEP] ".join(filter(None, map(str.strip, pieces)))


@dataclass(frozen=True)
class StartPage:
    def text(self, instruction: str) -> str:
        return _joined("WebShop", "Instruction:", instruction, "Search")

    def click(self, label: str) -> "Page | None":
        return None


@dataclass(frozen=True)
class Results:
    hits: tuple[Product, ...]
    number: int = 1

    @property
    def shown(self) -> tuple[Product, ...]:
        return self.hits[(self.number - 1) * PAGE_SIZE : self.number * PAGE_SIZE]

    def text(self, instruction: str) -> str:
        heading = f"Page {self.number} (Total results: {len(self.hits)})"
        rows = (piece for product in self.shown for piece in (product.asin, product.title, product.price_tag))
        return _joined("Instruction:", instruction, BACK, heading, PREVIOUS if self.number > 1 else "", NEXT, *rows)

    def click(self, label: str) -> "Page | None":
        if label == BACK.lower():
            return StartPage()
        if label == NEXT.lower():
            return replace(self, number=self.number + 1)
        if label == PREVIOUS.lower() and self.number > 1:
            return replace(self, number=self.number - 1)
        return next((Item(self, product) for product in self.shown if product.asin.lower() == label), None)


@dataclass(frozen=True)
class Item:
    results: Results
    product: Product
    chosen: dict[str, str] = field(default_factory=dict)  # not shown on the page

    def text(self, instruction: str) -> str:
        options = (piece for name, values in self.product.options.items() for piece in (name, *values))
        facts = (self.product.title, f"Price: {self.product.price_tag}", "Rating: N.A.")
        return _joined("Instruction:", instruction, BACK, PREVIOUS, *options, *facts, *map(str.title, _TABS), BUY)

    def click(self, label: str) -> "Page | None":
        if label == BACK.lower():
            return StartPage()
        if label == PREVIOUS.lower():
            return self.results
        if label == BUY.lower():
            return Receipt(self.product, self.chosen)
        if label in _TABS:
            return Details(self, _TABS[label])
        # As in the original, a value that two options share belongs to the later one.
        for name, values in reversed(self.product.options.items()):
            if label in values:
                return replace(self, chosen=self.chosen | {name: label})
        return None


@dataclass(frozen=True)
class Details:
    item: Item
    tab: Tab

    def text(self, instruction: str) -> str:
        product = self.item.product
        body = {Tab.DESCRIPTION: (product.description,), Tab.FEATURES: product.bullets, Tab.REVIEWS: ()}[self.tab]
        return _joined("Instruction:", instruction, BACK, PREVIOUS, *body)

    def click(self, label: str) -> "Page | None":
        if label == BACK.lower():
            return StartPage()
        return self.item if label == PREVIOUS.lower() else None


@dataclass(frozen=True)
class Receipt:
    """The original also prints the score here, which would leak into training text."""

    product: Product
    chosen: dict[str, str]

    def text(self, instruction: str) -> str:
        options = json.dumps(self.chosen, sort_keys=True, ensure_ascii=False)
        return _joined("Thank you for shopping with us!", "Purchased", "asin", self.product.asin, "options", options)

    def click(self, label: str) -> "Page | None":
        return None


Page = StartPage | Results | Item | Details | Receipt
