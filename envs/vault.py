"""An environment to copy. Try it with: agentr play --env envs/vault.py:Vault"""

import random

from agentr import Step

PLACES = ["drawer", "shelf", "vase", "rug", "chest", "clock", "sofa", "stove"]
KEYS = ["red", "blue", "green", "black", "white", "gold"]


class Vault:
    """A note says where the key is. Fetch it and unlock the vault; forcing the lock jams it for good."""

    instructions = 'Open the vault. Reply "Action: ..." with one of: search PLACE, take COLOUR key, unlock, force.'
    max_turns = 6  # optional: the turn cap in evaluation
    blocking = False  # optional: no method waits, so no thread is needed

    def __init__(self, places: int = 4) -> None:  # --set envs.vault.places=6
        if not 2 <= places <= len(PLACES):
            raise ValueError(f"places must lie between 2 and {len(PLACES)}.")
        self.count = places

    def tasks(self, split: str) -> list[str]:
        """Split by content, so that no test task is a training task under another name."""
        every = [f"{key} key in {place}" for key in KEYS for place in PLACES]
        return [task for index, task in enumerate(every) if (index % 5 == 0) == (split == "test")]

    def reset(self, task: str, seed: int) -> str:
        self.key, self.hiding_place = task.split(" key in ")
        rng = random.Random(seed)  # never the global generator: many episodes run at once
        others = rng.sample([place for place in PLACES if place != self.hiding_place], self.count - 1)
        self.places = sorted([self.hiding_place, *others])
        self.found = self.held = False
        return f"You see: {', '.join(self.places)}. A note says: the {self.key} key is in the {self.hiding_place}."

    def step(self, action: str) -> Step:
        """A plain (observation, reward, done) would do; `valid=False` keeps a refused action out of training."""
        verb, _, target = action.lower().partition(" ")
        if verb == "search" and target in self.places:
            here = target == self.hiding_place and not self.held
            self.found |= here
            return Step(f"You find a {self.key} key." if here else "Nothing there.", 0.0, False)
        if verb == "take" and target == f"{self.key} key" and self.found and not self.held:
            self.held = True
            return Step("Taken.", 0.0, False)
        if verb == "unlock" and self.held:
            return Step("The vault opens.", 1.0, True)
        if verb == "force":
            return Step("The lock jams for good.", 0.0, True)
        return Step("You cannot do that now.", 0.0, False, valid=False)

    def demonstration(self) -> list[str]:
        """Optional: a solution of the task just reset, for the warm start."""
        return [f"search {self.hiding_place}", f"take {self.key} key", "unlock"]

    def wrong_actions(self) -> list[str]:
        """Optional: mistakes to plant when recovery is measured."""
        return [*(f"search {place}" for place in self.places if place != self.hiding_place), "unlock"]
