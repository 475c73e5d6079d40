"""The two levels: their goals, splits and prompts. A prompt depends on the task alone, never on the seed.

A goal's depth is the number of layers of crafting between raw items and the goal. The easy level filters by that same
depth.

The standard level has all 544 goals (125, 291, 117 and 11 by depth), split into 394 for training, 50 for validation and
100 for testing. Its prompt shows every recipe that leads to the goal and up to 10 distractors, and asks for a thought
before each action. The 132 items without a recipe can be fetched.

The easy level has the 501 goals with a recipe of at most two ingredients, split into 351, 50 and 100. Its prompt shows
that recipe and two distractors, and asks for a bare action. Every ingredient that it shows can be fetched too.

On the easy level, the goal cannot be fetched, and no distractor makes the goal, uses it or makes one of its
ingredients. Each level has its own split, so a test goal of one may be a training goal of the other.

The original numbers its goals in the order in which the file system lists the recipe files, so one number names
different goals on different machines. Here the files are read in order of name. The standard test split is the Agent-R
authors' 100 test numbers in that order. It has the paper's mix of depths (31, 41, 25 and 3), but not the paper's exact
goals, which the numbers do not determine.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache, cached_property
from typing import NamedTuple

from agentr.envs.builtin.textcraft.expert import expert_steps
from agentr.envs.builtin.textcraft.needs import Needs
from agentr.envs.builtin.textcraft.recipes import Recipe, RecipeBook, load_rules
from agentr.envs.builtin.textcraft.solver import direct_plan, plan
from agentr.seeds import digest, rng_for, shuffled

VARIANT = " #"
_TEST_GOALS = 100
_VALIDATION_GOALS = 50


class Puzzle(NamedTuple):
    goal: str
    prompt: str
    fetchable: frozenset[str]
    mistakes: tuple[str, ...]
    needs: Needs


class Level(ABC):
    name: str
    instructions: str
    max_turns: int

    def __init__(self, rules: RecipeBook) -> None:
        self.rules = rules
        self._puzzles: dict[str, Puzzle] = {}

    @abstractmethod
    def has(self, goal: str) -> bool: ...

    @abstractmethod
    def solution(self, goal: str) -> list[str]: ...

    @abstractmethod
    def expert(self, goal: str, inventory: Mapping[str, int], *, thoughts: bool) -> list[str]: ...

    @abstractmethod
    def _test_goals(self, goals: list[str]) -> set[str]: ...

    @abstractmethod
    def _build(self, goal: str, task: str) -> Puzzle: ...

    @cached_property
    def splits(self) -> dict[str, list[str]]:
        """Each split in a fixed, mixed order, so that its first few tasks are a fair sample."""
        goals = sorted(filter(self.has, self.rules.goals), key=lambda goal: digest("textcraft", self.name, goal))
        test = self._test_goals(goals)
        rest = [goal for goal in goals if goal not in test]
        return {
            "train": rest[_VALIDATION_GOALS:],
            "validation": rest[:_VALIDATION_GOALS],
            "test": [goal for goal in goals if goal in test],
        }

    def puzzle(self, task: str) -> Puzzle:
        """A task is a goal, or a variant of one: `oak planks #2` has other distractors and another order of lines."""
        if task not in self._puzzles:
            self._puzzles[task] = self._build(task.partition(VARIANT)[0], task)
        return self._puzzles[task]

    def _pose(self, task: str, useful: list[Recipe], distractors: list[Recipe], fetchable: frozenset[str]) -> Puzzle:
        goal = task.partition(VARIANT)[0]
        commands = shuffled((recipe.command for recipe in useful + distractors), "textcraft lines", self.name, task)
        prompt = "\n".join(["Crafting commands:", *commands, "", f"Goal: craft {goal}."])
        too_early = next(recipe for recipe in useful if recipe.output == goal)
        mistakes = tuple(recipe.command for recipe in [*distractors, too_early])
        return Puzzle(goal, prompt, fetchable, mistakes, Needs(self.rules, goal, fetchable))


class Standard(Level):
    name = "standard"
    max_turns = 100
    instructions = (
        "Craft the goal item with the commands shown. Your actions:\n"
        "get <count> <item>: fetch an item that has no recipe.\n"
        "craft <count> <item> using <count> <item>, ...: make one batch from items you hold, with the recipe's "
        "exact counts. For a general ingredient such as planks, name one kind, such as oak planks.\n"
        "inventory: list what you hold.\n"
        "Reply with:\nThought: <your reasoning>\nAction: <one action>"
    )
    _DISTRACTORS = 10
    # The numbers of the Agent-R authors' test tasks, so that their list of ids stays held out.
    _TEST_NUMBERS = (*range(31), *range(140, 181), *range(420, 445), *range(533, 536))

    def has(self, goal: str) -> bool:
        return goal in self.rules.recipes

    def solution(self, goal: str) -> list[str]:
        return plan(self.rules, goal)

    def expert(self, goal: str, inventory: Mapping[str, int], *, thoughts: bool) -> list[str]:
        return list(expert_steps(self.rules, goal, inventory, thoughts=thoughts))

    def _test_goals(self, goals: list[str]) -> set[str]:
        return {self.rules.goals[number] for number in self._TEST_NUMBERS}

    def _build(self, goal: str, task: str) -> Puzzle:
        rng = rng_for("textcraft distractors", self.name, task)
        useful = self.rules.leading_to(goal)
        pool: set[Recipe] = set()
        for recipe in useful:
            for name, _ in recipe.ingredients:
                uses = self.rules.uses[name]
                pool.update(rng.sample(uses, min(len(uses), self._DISTRACTORS)))
        others = sorted(pool.difference(useful))
        return self._pose(task, useful, rng.sample(others, min(len(others), self._DISTRACTORS)), self.rules.raw)


class Easy(Level):
    name = "easy"
    max_turns = 5
    instructions = 'Get each ingredient, then craft the goal. Reply "Action: get ..." or "Action: craft ...".'
    _INGREDIENTS = 2
    _DISTRACTORS = 2

    @cached_property
    def _recipes(self) -> dict[str, Recipe]:
        """The first short recipe of each goal that has one."""
        short: dict[str, Recipe] = {}
        for goal, recipes in self.rules.recipes.items():
            for recipe in recipes:
                if len(recipe.ingredients) <= self._INGREDIENTS:
                    short.setdefault(goal, recipe)
        return short

    def has(self, goal: str) -> bool:
        return goal in self._recipes

    def solution(self, goal: str) -> list[str]:
        return direct_plan(self._recipes[goal], {})

    def expert(self, goal: str, inventory: Mapping[str, int], *, thoughts: bool) -> list[str]:
        return direct_plan(self._recipes[goal], inventory)

    def _test_goals(self, goals: list[str]) -> set[str]:
        return set(goals[:_TEST_GOALS])

    def _build(self, goal: str, task: str) -> Puzzle:
        recipe = self._recipes[goal]
        rng = rng_for("textcraft distractors", self.name, task)
        others = [other for other in self._recipes.values() if other is not recipe]
        distractors: list[Recipe] = []
        while len(distractors) < self._DISTRACTORS:
            other = others.pop(rng.randrange(len(others)))
            if not self._feeds(recipe, other) and not self._feeds(other, recipe):
                distractors.append(other)
        shown = {name for each in (recipe, *distractors) for name, _ in each.ingredients}
        return self._pose(task, [recipe], distractors, self.rules.raw | shown)

    def _feeds(self, first: Recipe, second: Recipe) -> bool:
        return any(self.rules.serves_as(first.output, name) for name, _ in second.ingredients)


LEVELS: dict[str, type[Standard | Easy]] = {"standard": Standard, "easy": Easy}


@cache
def load_level(name: str) -> Level:
    return LEVELS[name](load_rules())
