"""A tool environment to copy. Try it with: agentr play --env envs/ledger.py:Ledger"""

import random
from typing import Literal

from agentr.envs.tools import Tool, ToolCall, ToolEnv

CUSTOMERS = ["Ada", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "Hal", "Ida", "Jo"]
PRICES = {"tea": 3, "rice": 5, "soap": 7, "oil": 11}


def price(item: Literal["tea", "rice", "soap", "oil"], count: int = 1) -> int:
    """What some units of an item cost.

    Args:
        count: How many units.
    """
    return PRICES[item] * count


class Ledger(ToolEnv):
    """Look up a customer's order, price it, and say what is owed."""

    instructions = "Find what the customer owes. Reply with the number alone."
    max_turns = 5
    blocking = False

    def __init__(self) -> None:
        self.tools = [self.order, price]  # Tool(function, repeatable=False) for one that reads a clock or the web

    def order(self, customer: str) -> dict[str, str | int]:
        """A customer's open order."""
        if customer != self.customer:
            raise LookupError(f"{customer} has no open order")  # the model sees this, and the episode goes on
        return {"item": self.item, "count": self.count}

    def tasks(self, split: str) -> list[str]:
        return CUSTOMERS[8:] if split == "test" else CUSTOMERS[:8]

    def reset(self, task: str, seed: int) -> str:
        rng = random.Random(f"{task} {seed}")
        self.customer, self.item, self.count = task, rng.choice(sorted(PRICES)), rng.randint(2, 9)
        self.solved = False
        return f"What does {task} owe?"

    def on_call(self, call: ToolCall) -> float:
        """Optional: a process reward, for RL."""
        return 0.0 if call.ok else -0.1

    def on_answer(self, answer: str) -> float:
        self.solved = answer.rstrip(".") == str(PRICES[self.item] * self.count)
        return float(self.solved)

    def outcome(self) -> float:
        """Needed only because of the penalty: search and evaluation go by success alone."""
        return float(self.solved)

    def demonstration(self) -> list[str]:
        calls = [Tool(self.order).action(customer=self.customer), Tool(price).action(item=self.item, count=self.count)]
        return [*calls, str(PRICES[self.item] * self.count)]

    def wrong_actions(self) -> list[str]:
        return [Tool(self.order).action(customer=name) for name in CUSTOMERS if name != self.customer]
