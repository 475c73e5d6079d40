"""WebShop's synthetic goals, in AgentGym's order, and their splits.

A task is the goal's index in AgentGym's order: `12`, or `webshop_12`. A product has a goal for each combination of its
options, so goals of one product are near-copies.

The option `split` chooses between two ways to hold out goals:

- `goal` gives 6,509, 200, 200 training, validation and test goals. The test goals are the Agent-R authors' 200. Most
  share their product with a training goal.
- `product` gives 5,288, 200, 200 training, validation and test goals. The test goals come in turn from a tenth of the
  products, which training never asks for. Validation has another tenth.

The other goals are in no split: they repeat a held-out instruction word for word, or belong to a held-out product.
"""

import logging
import random
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from math import prod
from typing import NamedTuple

from agentr.envs.builtin.webshop.products import Product
from agentr.errors import UsageError
from agentr.seeds import digest

log = logging.getLogger(__name__)

MAX_GOALS = 50_000_000
NO_CAP = 1_000_000.0
_HELD_OUT = 200
_AGENTGYM_SEED = 233
_TEST_SEED = 42  # on the 6,910 goals, this draws the Agent-R authors' test ids


class Goal(NamedTuple):
    product: Product
    options: dict[str, str]
    cap: float

    @property
    def wish(self) -> str:
        """The instruction without its price."""
        options = ", and ".join(f"{name}: {value}" for name, value in self.options.items())
        return f"{self.product.instruction} with {options}" if options else self.product.instruction

    @property
    def text(self) -> str:
        if self.cap == NO_CAP:
            return self.wish
        return f"{self.wish}, and price lower than {self.cap:.2f} dollars"


def _cap(price: float, rng: random.Random) -> float:
    above = [float(cap) for cap in range(10, 1000, 10) if cap > price][:4]
    return max(rng.sample(above, 2)) if len(above) >= 2 else NO_CAP


class Goals:
    """A goal for each combination of a product's options. Only their order is stored."""

    def __init__(self, products: Sequence[Product]) -> None:
        self._products = [product for product in products if product.instruction]
        rng = random.Random(_AGENTGYM_SEED)
        self._caps = [_cap(product.price, rng) for product in self._products]
        self._starts = [0, *accumulate(prod(map(len, product.options.values())) for product in self._products)]
        if self._starts[-1] > MAX_GOALS:
            raise UsageError(f"The products' options make over {MAX_GOALS:,} goals, the limit. Use fewer products.")
        self._order = array("i", range(self._starts[-1]))
        random.Random(_AGENTGYM_SEED).shuffle(self._order)

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Goal:
        owner = self._owner(index)
        product, combination = self._products[owner], self._order[index] - self._starts[owner]
        options = []
        for name, values in sorted(product.options.items(), reverse=True):
            combination, choice = divmod(combination, len(values))
            options.append((name, values[choice]))
        return Goal(product, dict(reversed(options)), self._caps[owner])

    def _owner(self, index: int) -> int:
        return bisect_right(self._starts, self._order[index]) - 1

    def splits(self, by: str) -> dict[str, list[int]]:
        test, validation, train = self._by_goal() if by == "goal" else self._by_product()
        # Two products can share an instruction word for word, and training must not see a held-out one.
        held_out = {self[index].text for index in test}
        validation = [index for index in validation if self[index].text not in held_out]
        held_out.update(self[index].text for index in validation)
        train = [index for index in train if self[index].text not in held_out]
        if unused := len(self) - len(train) - len(validation) - len(test):
            log.info("WebShop: %d of %d goals are in no split, being too close to a held-out one.", unused, len(self))
        return {"train": train, "validation": validation, "test": test}

    def _by_goal(self) -> tuple[list[int], list[int], list[int]]:
        size = min(_HELD_OUT, -(-len(self) // 10))
        test = random.Random(_TEST_SEED).sample(range(len(self)), size)
        rest = sorted(set(range(len(self))).difference(test))
        cut = max(1, len(rest) - size)
        return test, rest[cut:], rest[:cut]

    def _by_product(self) -> tuple[list[int], list[int], list[int]]:
        owned: dict[str, list[int]] = {}
        for index in range(len(self)):
            owned.setdefault(self._products[self._owner(index)].asin, []).append(index)
        groups = [owned[asin] for asin in sorted(owned, key=lambda asin: digest("webshop split", asin))]
        size = min(_HELD_OUT, -(-len(groups) // 10))
        train = sorted(index for group in groups[2 * size :] for index in group)
        return _in_turn(groups[:size]), _in_turn(groups[size : 2 * size]), train


def _in_turn(groups: list[list[int]]) -> list[int]:
    """Goals from each product in turn, so that one with hundreds of variants does not fill the split."""
    return [index for turn in zip_longest(*groups) for index in turn if index is not None][:_HELD_OUT]
