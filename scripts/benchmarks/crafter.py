"""TextCraft with many tasks, and a scripted player of it."""

from functools import cache

from agentr.envs.builtin.textcraft.env import TextCraft


class Endless(TextCraft):
    """Standard TextCraft with as many task ids as a measurement needs."""

    def __init__(self, depth: list[int], copies: int = 20) -> None:
        super().__init__(depth=depth)
        self._copies = copies

    def tasks(self, split: str) -> list[str]:
        goals = super().tasks(split)
        return [f"{goal}#{copy}" for copy in range(self._copies) for goal in goals]

    def reset(self, task: str, seed: int) -> str:
        return super().reset(task.partition("#")[0], seed)


@cache
def _solution(goal: str) -> list[str]:
    env = TextCraft()
    env.reset(goal, 0)
    return env.demonstration()


def choose(first_observation: str, turn: int, seed: int) -> str:
    """Follow the solution, but one time in eight put a refused action in a step's place."""
    solution = _solution(first_observation.rpartition("Goal: craft ")[2].rstrip("."))
    return "get 1 moon" if seed % 8 == 0 else solution[min(turn, len(solution) - 1)]
