"""The worlds of the blame benchmark. Most are plans: a few stages, at each of which the actor has several moves."""

import random
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from agentr.chat.messages import Message
from scripts.benchmarks.blame_play import Next, World

_NAMES = ("oak", "elm", "fir", "ash", "yew", "bay", "box", "fig", "gum", "lime", "pear", "pine", "plum", "teak")


class Effect(Enum):
    RIGHT = auto()
    WRONG = auto()  # the plan goes on, with this stage spoilt until it is done again
    FAILS = auto()  # nothing changes


RIGHT, WRONG, FAILS = Effect


class Move(NamedTuple):
    action: str
    chance: float
    result: str = "ok"
    effect: Effect = RIGHT


class Progress(NamedTuple):
    stage: int
    right: frozenset[int] = frozenset()  # the stages that were done right


class Plan(World):
    start = Progress(0)

    def __init__(self, task: int) -> None:
        super().__init__(task)
        self.a, self.b, self.c = random.Random(task).sample(_NAMES, 3)  # so that no argument is wrong in every task
        self.stages = self.plan()
        self._moves = {move.action: (stage, move) for stage, moves in enumerate(self.stages) for move in moves}
        self.tools = sorted({action.partition(" ")[0] for action in self._moves} - {"answer"})

    def plan(self) -> list[list[Move]]:
        raise NotImplementedError

    def silent(self, tool: str, wrong: float) -> list[Move]:
        """Make a stage whose wrong argument gives the same result as the right one."""
        return [Move(f"{tool} {self.a}", 1 - wrong), Move(f"{tool} {self.b}", wrong, "ok", WRONG)]

    def varied(self, tool: str, wrong: float) -> list[Move]:
        """Make a silent stage with three ways to be right, so that few episodes share a state."""
        right = [Move(f"{tool} {self.a} {way}", (1 - wrong) / 3) for way in ("now", "first", "at once")]
        return [*right, Move(f"{tool} {self.b}", wrong, "ok", WRONG)]

    def loud(self, tool: str, wrong: float, result: str = "Error: no such item.") -> list[Move]:
        return [Move(f"{tool} {self.a}", 1 - wrong), Move(f"{tool} {self.c}", wrong, result, FAILS)]

    def answers(self, state: Progress) -> dict[str, float]:
        return {f"answer {self.a}": 1.0}

    def reward(self, state: Progress, answer: str) -> float:
        return float(len(state.right) == len(self.stages) and answer == f"answer {self.a}")

    def policy(self, state: Progress) -> dict[str, float]:
        if state.stage == len(self.stages):
            return self.answers(state)
        return {move.action: move.chance for move in self.stages[state.stage]}

    def step(self, state: Progress, action: str) -> Next:
        if action.startswith("answer"):
            return Next(state, reward=self.reward(state, action))
        stage, move = self._moves.get(action, (0, Move(action, 0, "Error: bad move.", FAILS)))
        if move.effect is FAILS:
            return Next(state, move.result, wasted=True)
        right = state.right | {stage} if move.effect is RIGHT else state.right - {stage}
        return Next(Progress(stage + 1, right), move.result)


class SilentArguments(Plan):
    def plan(self) -> list[list[Move]]:
        return [self.silent("open", 0), self.silent("select", 0.4), self.silent("fill", 0), self.silent("save", 0)]


class TwoErrors(Plan):
    def plan(self) -> list[list[Move]]:
        return [self.silent("open", 0.4), self.loud("select", 0.3), self.silent("fill", 0.4), self.silent("save", 0)]


class Habit(Plan):
    """The error is made nine times in ten."""

    def plan(self) -> list[list[Move]]:
        return [self.silent("open", 0), self.silent("select", 0.9), self.silent("save", 0)]


class NoisyReward(Plan):
    """The grader is wrong 15% of the time, and either of two ways to fill is right."""

    def plan(self) -> list[list[Move]]:
        return [self.silent("select", 0.4), [Move("fill fast", 0.5), Move("fill slowly", 0.5)]]

    def answers(self, state: Progress) -> dict[str, float]:
        return {f"answer {self.a}": 0.8, f"answer {self.b}": 0.2}

    def reward(self, state: Progress, answer: str) -> float:
        return 0.15 + 0.7 * super().reward(state, answer)

    def draw_reward(self, mean: float, rng: random.Random) -> float:
        return float(rng.random() < mean)


class PartialReward(Plan):
    def plan(self) -> list[list[Move]]:
        return [self.silent(tool, 0.3) for tool in ("name", "date", "price", "place")]

    def reward(self, state: Progress, answer: str) -> float:
        return len(state.right) / len(self.stages)


class FinalAnswer(Plan):
    def plan(self) -> list[list[Move]]:
        return [[Move("list tables", 0.6), Move("describe tables", 0.4)], self.silent("query", 0)]

    def answers(self, state: Progress) -> dict[str, float]:
        return {f"answer {self.a}": 0.55, f"answer {self.b}": 0.3, f"answer {self.c}": 0.15}


class LuckyGuess(Plan):
    """A blind guess is right one time in five, and three times in five after a look-up."""

    result = "The list says 10 plus 2 tax."

    def plan(self) -> list[list[Move]]:
        guesses = [Move(f"answer {self.a}", 0.1), Move(f"answer {self.b}", 0.4)]
        return [[Move("look up", 0.5, self.result), *guesses]]

    def answers(self, state: Progress) -> dict[str, float]:
        return {f"answer {self.a}": 0.6, f"answer {self.c}": 0.4}

    def reward(self, state: Progress, answer: str) -> float:
        return float(answer == f"answer {self.a}")


class UsefulError(Plan):
    """The log rightly says ERROR, while a call of the same tool can also fail."""

    def plan(self) -> list[list[Move]]:
        failing = Move(f"read {self.c}", 0.2, "Error: no such log.", FAILS)
        return [[Move(f"read {self.a}", 0.55, "ERROR: disk full"), failing, Move("answer no idea", 0.25)]]

    def answers(self, state: Progress) -> dict[str, float]:
        return {f"answer {self.a}": 0.7, "answer no idea": 0.3}


class FailureInWords(Plan):
    def plan(self) -> list[list[Move]]:
        unmarked = f"We looked everywhere for {self.c}."
        return [self.loud("query", 0.4, f"no such table: {self.c}"), self.loud("fetch", 0.3, unmarked)]


class RiskyStep(Plan):
    """The harmful step lowers the chance from 0.9 to 0.35, so that many successes hold it."""

    def plan(self) -> list[list[Move]]:
        skim = Move("skim page", 0.4, "A few lines.", WRONG)
        return [self.silent("open", 0), [Move("read page", 0.6, "The whole text."), skim], self.silent("note", 0)]

    def answers(self, state: Progress) -> dict[str, float]:
        chance = 0.9 if 1 in state.right else 0.35
        return {f"answer {self.a}": chance, f"answer {self.b}": 1 - chance}

    def reward(self, state: Progress, answer: str) -> float:
        return float(answer == f"answer {self.a}")


class RiskyArgument(RiskyStep):
    """The same, where nothing in the words tells the harmful step from the right one."""

    def plan(self) -> list[list[Move]]:
        return [self.varied("open", 0), self.silent("read", 0.4), self.varied("note", 0)]


class LongPlan(Plan):
    turns = 16

    def plan(self) -> list[list[Move]]:
        tools = ("go", "open", "take", "wash", "dry", "heat", "carry", "place", "close", "leave")
        return [self.varied(tool, 0.45 if tool == "heat" else 0) for tool in tools]


class GradedNoise(Plan):
    def plan(self) -> list[list[Move]]:
        return [self.varied("open", 0), self.silent("select", 0.35), self.loud("fill", 0.25)]

    def reward(self, state: Progress, answer: str) -> float:
        return 0.3 + 0.5 * super().reward(state, answer)

    def draw_reward(self, mean: float, rng: random.Random) -> float:
        return min(1.0, max(0.0, mean + rng.uniform(-0.2, 0.2)))


class FreeText(SilentArguments):
    chatters = True

    def answers(self, state: Progress) -> dict[str, float]:
        return {f"answer {self.a}": 0.8, f"answer {self.b}": 0.2}


class SixCalls(Plan):
    """A third of the tasks is always solved, and a third never."""

    def plan(self) -> list[list[Move]]:
        wrong = 0.3 if self.task % 3 else 0.0
        stages = {"open": 0, "select": wrong, "fill": 0, "check": wrong, "save": 0}
        return [self.varied(tool, chance) for tool, chance in stages.items()]

    def reward(self, state: Progress, answer: str) -> float:
        return super().reward(state, answer) if self.task % 3 < 2 else 0.0


class RebuiltPrompt(Plan):
    turns = 7

    def __init__(self, task: int) -> None:
        super().__init__(task)
        self.tools = ()

    def plan(self) -> list[list[Move]]:
        toast = Move("toast kettle", 0.35, "Error: no such action.", FAILS)
        return [[Move(action, 0.65), toast] for action in ("fill kettle", "boil water", "pour tea")]

    def prompt(self, state: Any, past: Sequence[tuple[str, str]]) -> list[Message] | None:
        so_far, result = ", ".join(action for action, _ in past), past[-1][1] if past else "none"
        return [Message("user", f"Goal: make tea {self.task}.\nSo far: {so_far}\nLast result: {result}")]


class Summaries(World):
    """After every second move the agent asks for a summary, and goes on from that."""

    start = (0, 0)  # moves that were right, and moves since the last summary
    moves = ("dig", "sow", "water", "label")

    def policy(self, state: Any) -> dict[str, float]:
        done, since = state
        return {f"{done} steps are done": 1.0} if since == 2 else {self.moves[done]: 0.7, "stomp": 0.3}

    def step(self, state: Any, action: str) -> Next:
        done, since = state
        if since == 2:
            return Next((done, 0), wasted=not action.endswith("steps are done"))
        if action != self.moves[done]:
            return Next((done, since + 1), "Error: bad move.", wasted=True)
        return Next((done + 1, since + 1), "ok", 1.0 if done + 1 == len(self.moves) else None)

    def prompt(self, state: Any, past: Sequence[tuple[str, str]]) -> list[Message] | None:
        since = state[1]
        if since == 1:
            return None
        earlier = past[: len(past) - since]
        summary = f" After {len(earlier)} turns: {earlier[-1][0]}. Next is number {state[0]}." if earlier else ""
        if since == 2 and earlier:
            done_before = state[0] - sum(result == "ok" for _, result in past[-2:])
            summary = f" After {len(earlier)} turns: {earlier[-1][0]}. Next is number {done_before}."
        messages = [Message("user", f"Plant row {self.task}.{summary}")]
        for action, result in past[len(earlier) :]:
            messages += [Message("assistant", action), Message("user", result)]
        return [*messages, Message("user", "Summarise the work.")] if since else messages


class Roles(World):
    """A writer, a checker and a rewriter, each with a prompt of its own."""

    start = ("write", "", 2)  # the role, the query, and the checks that are left

    def policy(self, state: Any) -> dict[str, float]:
        role, query, _ = state
        if role == "check":
            return {"FINE": 1.0} if query == "count jars" else {"WRONG": 0.65, "FINE": 0.35}
        return {"count jars": 0.6, "count pots" if role == "write" else "count pans": 0.4}

    def step(self, state: Any, action: str) -> Next:
        role, query, left = state
        if role != "check":
            reward = None if left else float(action == "count jars")
            return Next(("check", action, left), reward=reward, wasted=action != "count jars")
        if action == "FINE":
            return Next(state, reward=float(query == "count jars"))
        return Next(("rewrite", query, left - 1), wasted=action != "WRONG")

    def prompt(self, state: Any, past: Sequence[tuple[str, str]]) -> list[Message] | None:
        role, query, _ = state
        result = "4" if query == "count jars" else "Error: no such table"
        text = f"Query: {query}\nResult: {result}" if query else f"Count the jars on shelf {self.task}."
        return [Message("system", f"You {role} queries."), Message("user", text)]


class Workers(World):
    """Two workers each query and answer, and the better answer counts. A loser's wrong replies are wasted."""

    start = (0, "", False)  # the worker, its query, and whether an earlier one was right
    tools = ("query",)

    def policy(self, state: Any) -> dict[str, float]:
        query = state[1]
        if not query:
            return {"query jars": 0.5, "query pots": 0.5}
        return {"answer 4": 0.85, "answer no idea": 0.15} if query == "query jars" else {"answer no idea": 1.0}

    def step(self, state: Any, action: str) -> Next:
        worker, query, solved = state
        if action.startswith("query"):
            right = action == "query jars"
            return Next((worker, action, solved), "4 rows" if right else "0 rows", wasted=not right)
        right = (query, action) == ("query jars", "answer 4")
        return Next((1, "", solved or right), reward=float(solved or right) if worker else None, wasted=not right)

    def prompt(self, state: Any, past: Sequence[tuple[str, str]]) -> list[Message] | None:
        worker, query, _ = state
        first = [Message("system", f"You are worker {worker}."), Message("user", f"Count jars {self.task}.")]
        return None if query else first


class TestAndFix(Plan):
    """Failing tests tell what to fix. Without them the actor mostly edits the wrong file."""

    def plan(self) -> list[list[Move]]:
        look = [Move("run tests", 0.6, f"Error: 1 test failed in {self.a}."), Move("list files", 0.4, "3 files", WRONG)]
        return [look, self.silent("edit", 0.1), self.loud("commit", 0.2, "The hook rejected this commit.")]

    def policy(self, state: Progress) -> dict[str, float]:
        if state.stage == 1 and not state.right:
            return {f"edit {self.a}": 0.3, f"edit {self.b}": 0.7}
        return super().policy(state)

    def reward(self, state: Progress, answer: str) -> float:
        return float(state.right >= {1, 2})


class RareNoise(NoisyReward):
    """The grader is wrong 5% of the time, the error is a habit, and the answers are free text."""

    def plan(self) -> list[list[Move]]:
        return [self.varied("find", 0), self.silent("book", 0.7)]

    def answers(self, state: Progress) -> dict[str, float]:
        return {f"answer {self.a}{ending}": 0.25 for ending in ("", ".", "!", ", I think")}

    def reward(self, state: Progress, answer: str) -> float:
        return 0.95 if len(state.right) == 2 else 0.05


class Checkout(Plan):
    """Two silent errors cost different parts of the reward, and a failure comes back as JSON."""

    def plan(self) -> list[list[Move]]:
        pay = self.loud("pay", 0.3, '{"message": "card not found"}')
        return [self.varied("search", 0), self.silent("item", 0.3), self.varied("size", 0.35), pay]

    def reward(self, state: Progress, answer: str) -> float:
        return 0.6 * (1 in state.right) + 0.4 * (2 in state.right)


TUNED: tuple[type[World], ...] = (
    *(SilentArguments, TwoErrors, Habit, NoisyReward, PartialReward, FinalAnswer, LuckyGuess, UsefulError),
    *(FailureInWords, RiskyStep, RiskyArgument, LongPlan, GradedNoise, FreeText, SixCalls),
    *(RebuiltPrompt, Summaries, Roles, Workers),
)
UNTUNED: tuple[type[World], ...] = (TestAndFix, RareNoise, Checkout)
