"""Small environments, sound and unsound."""

import random
from typing import ClassVar

from agentr import Step


class Lamp:
    """One match: `strike` lights the lamp, `burn` wastes it, `jump` ends the episode, `look` changes nothing."""

    instructions = "Light the lamp. Actions: take, strike, burn, look, buy, jump."
    blocking = False

    def tasks(self, split):
        return [f"{split}-{number}" for number in range(4)]

    def reset(self, task, seed):
        self.matches, self.taken, self.looks = 1, False, 0
        return f"A dark room, {task}."

    def step(self, action):
        if action == "look":
            self.looks += 1
            return "It is dark.", 0.0, False
        if action == "take" and not self.taken:
            self.taken = True
            return f"You take the lamp after {self.looks} looks.", 0.0, False
        if action == "burn" and self.matches:
            self.matches -= 1
            return "The match is gone.", 0.0, False
        if action == "buy":
            self.matches += 1
            return "A new match.", 0.0, False
        if action == "strike" and self.matches and self.taken:
            return "Light.", 1.0, True
        if action == "jump":
            return "You fall.", 0.0, True
        return Step("You cannot.", 0.0, False, valid=False)


class Coin(Lamp):
    """Sound chance: it comes from the seed."""

    def reset(self, task, seed):
        self.rng = random.Random(f"{task} {seed}")
        return super().reset(task, seed)

    def step(self, action):
        observation, *rest = super().step(action)
        return Step(f"{observation} {self.rng.random():.6f}", *rest)


class GlobalRandom(Coin):
    def reset(self, task, seed):
        first = super().reset(task, seed)
        self.rng = random
        return first


class SeedsGlobalRandom(GlobalRandom):
    def reset(self, task, seed):
        random.seed(seed)
        return super().reset(task, seed)


class IteratesSet(Lamp):
    def reset(self, task, seed):
        return f"{super().reset(task, seed)} You see {', '.join({'rug', 'vase', 'sofa', 'clock', 'stove', 'desk'})}."


class SharedState(Lamp):
    log: ClassVar = []

    def reset(self, task, seed):
        self.log.clear()
        return super().reset(task, seed)

    def step(self, action):
        self.log.append(action)
        return f"Step {len(self.log)}.", 0.0, False


class PaysTooMuch(Lamp):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return Step(observation, reward * 100, *rest)


class Leaky(Lamp):
    """Task 4 of train and task 90 of test are one task."""

    def tasks(self, split):
        return ["1", "2", "3", "4"] if split == "train" else ["89", "90"]

    def reset(self, task, seed):
        return super().reset("4" if task == "90" else task, seed)


class Flaky(Lamp):
    broken: ClassVar = set()

    def reset(self, task, seed):
        self.task = task
        return super().reset(task, seed)

    def step(self, action):
        print("a debugging line")
        if self.task in self.broken:
            raise RuntimeError("the server fell over")
        return super().step(action)


class GuidedLamp(Lamp):
    def expert(self):
        return ["take"] * (not self.taken) + ["buy"] * (not self.matches) + ["Thought: All is ready.\nAction: strike"]
