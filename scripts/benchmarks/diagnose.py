"""How often `agentr diagnose` names the planted step, and what that costs, on scripted agents of several shapes.

Each task takes 12 sound steps. Greedy play makes one silent mistake, of one of three kinds, among harmless errors.

    python -m scripts.benchmarks.diagnose --seeds 101 102 103
"""

import argparse
import json
import logging
import random
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import agentr
from agentr.chat.messages import Call
from agentr.chat.replies import parse_reply
from agentr.envs.tools import ToolCall, ToolEnv
from agentr.samplers.base import Completion, Request

STEPS = 12
KINDS = ("amount",) * 3 + ("account",) * 2 + ("tool",)  # the first two use the same tool
_ACCOUNTS = ("ada", "bob", "cyd", "dee", "eli", "fay", "gus", "hal")
Move = tuple[str, str, int]  # a tool, an account and an amount


@dataclass(frozen=True)
class Shape:
    text: bool = False  # it writes commands, and no tool calls
    right: float = 0.35  # how often sampling gets the planted step right
    errors: float = 0.1  # harmless ones, at each step
    slips: float = 0.0  # other silent mistakes, at each sampled step
    chatty: bool = False  # each call has a note in other words
    luck: float = 0.0  # that the last reply makes up for the mistake


SHAPES = {
    "tool calls": Shape(),
    "commands": Shape(text=True, right=0.5),
    "stubborn": Shape(right=0.15),
    "clumsy": Shape(errors=0.3),
    "slipping": Shape(right=0.5, slips=0.04),
    "chatty": Shape(right=0.5, chatty=True),
    "can recover": Shape(text=True, right=0.5, luck=0.15),
}


@dataclass(frozen=True)
class Plan:
    moves: list[Move]
    kind: str
    place: int  # of the mistake, among the sound steps
    mistake: Move

    @classmethod
    def of(cls, task: str) -> "Plan":
        rng = random.Random(task)
        tools = [rng.choice(("pay", "hold", "note")) for _ in range(STEPS - 1)]
        kind, place = KINDS[int(task.rpartition("-")[2]) % len(KINDS)], rng.randrange(STEPS - 1)
        tools[place] = "hold" if kind == "tool" else "pay"
        moves = [(tool, rng.choice(_ACCOUNTS), rng.randrange(11, 90)) for tool in tools]
        tool, account, amount = moves[place]
        mistakes = {
            "amount": (tool, account, amount + rng.randrange(1, 9)),
            "account": (tool, rng.choice([each for each in _ACCOUNTS if each != account]), amount),
            "tool": ("pay", account, amount),
        }
        return cls(moves, kind, place, mistakes[kind])


class Ledger:
    """Every move is taken without a word. Only the end tells whether they were right."""

    instructions = "Carry out the plan, and then finish."
    blocking = False
    max_turns = 40

    def __init__(self, count: int = 24, family: int = 0) -> None:
        self._ids = [f"{family}-{number}" for number in range(2 * count)]

    def tasks(self, split: str) -> list[str]:
        return {"train": self._ids[len(self._ids) // 2 :], "test": self._ids[: len(self._ids) // 2]}.get(split, [])

    def task_fields(self, task: str) -> dict[str, str]:
        return {"kind": Plan.of(task).kind}

    def reset(self, task: str, seed: int) -> str:
        self._plan, self._made = Plan.of(task), list[Move]()
        return task

    def move(self, tool: str, account: str, amount: int) -> str:
        if account not in _ACCOUNTS:
            raise ValueError(f"no such account: {account}")
        self._made.append((tool, account, amount))
        return "Done."

    def reward(self, answer: str) -> float:
        return float(answer == "audit" or self._made == self._plan.moves)


class Commands(Ledger):
    def step(self, action: str) -> tuple[str, float, bool]:
        if action in ("finish", "audit"):
            return "Closed.", self.reward(action), True
        tool, amount, _, account = action.split()
        try:
            return self.move(tool, account, int(amount)), 0.0, False
        except ValueError as error:
            return f"Error: {error}", 0.0, False


class Calls(Ledger, ToolEnv):
    def __init__(self, count: int = 24, family: int = 0) -> None:
        super().__init__(count, family)
        self.tools = [agentr.Tool(self._tool(name), name=name) for name in ("pay", "hold", "note")]

    def _tool(self, name: str) -> Any:
        def tool(account: str, amount: int, memo: str = "") -> str:
            """Book an amount."""
            return self.move(name, account, amount)

        return tool

    def on_call(self, call: ToolCall) -> float:
        return 0.0

    def on_answer(self, answer: str) -> float:
        return self.reward(answer)


class Player:
    """A scripted model. At temperature 0 it always makes the planted mistake, unless that kind is `mended`."""

    def __init__(self, shape: Shape, mended: Sequence[str] = ()) -> None:
        self.shape, self.mended = shape, mended
        self.requests = 0
        self.planted: dict[str, int] = {}  # the step of each task's mistake in greedy play

    async def sample(self, request: Request) -> Completion:
        self.requests += 1
        task = request.messages[1].content
        plan, shape, greedy = Plan.of(task), self.shape, not request.temperature
        replies = [message for message in request.messages if message.role == "assistant"]
        done = sum(message.content == "Done." for message in request.messages)
        rng = random.Random(f"{task} {len(replies)}" if greedy else request.seed)
        if rng.random() < shape.errors and len(replies) - done < STEPS:
            return self._write(("pay", "nobody", rng.randrange(1, 4)), rng)
        if done == len(plan.moves):
            erred = shape.luck and self._erred(plan, request)
            word = "audit" if erred and not greedy and rng.random() < shape.luck else "finish"
            return Completion(f"Action: {word}" if shape.text else word, completion_tokens=5)
        move = plan.moves[done]
        if done == plan.place and plan.kind not in self.mended and (greedy or rng.random() >= shape.right):
            move = plan.mistake
            if greedy:
                self.planted[task] = len(replies) + 1
        elif not greedy and rng.random() < shape.slips:
            move = (move[0], move[1], move[2] + 100)
        return self._write(move, rng)

    def _erred(self, plan: Plan, request: Request) -> bool:
        tool, account, amount = plan.mistake
        return f"{tool} {amount} to {account}" in (parse_reply(message.content).action for message in request.messages)

    def _write(self, move: Move, rng: random.Random) -> Completion:
        tool, account, amount = move
        if self.shape.text:
            return Completion(f"Action: {tool} {amount} to {account}", completion_tokens=5)
        arguments: dict[str, Any] = {"account": account, "amount": amount}
        if self.shape.chatty:
            arguments["memo"] = f"As the plan says, in wording {rng.randrange(4)}."
        call = Call(tool, arguments)
        return Completion(
            f"<tool_call>{json.dumps({'name': call.name, 'arguments': arguments})}</tool_call>", completion_tokens=5
        )

    async def use(self, adapter: Path | None) -> None:
        pass

    async def release(self) -> None:
        pass

    async def close(self) -> None:
        pass


def settings_for(shape: Shape, count: int, seed: int) -> dict[str, Any]:
    name = "Commands" if shape.text else "Calls"
    options = {name.lower(): {"count": count, "family": seed}}
    return {"env": f"scripts.benchmarks.diagnose:{name}", "envs": options, "model": "scripted", "seed": seed}


def measure(shape: Shape, count: int, seed: int, out: Path) -> Counter[str]:
    player = Player(shape)
    with patch("agentr.samplers.backends.make_sampler", lambda *_: player):
        result = agentr.diagnose(out=out, **settings_for(shape, count, seed))
    findings = result["findings"]
    exact = [each for each in findings if each["step"] == player.planted[each["task"]]]
    kinds = [Counter(Plan.of(task).kind for task in group["tasks"]) for group in result["groups"]]
    return Counter(
        runs=1,
        findings=len(findings),
        exact=len(exact),
        confirmed=sum(each["confirmed"] for each in findings),
        confirmed_wrong=sum(each["confirmed"] for each in findings if each not in exact),
        in_own_group=sum(own[kind] for own, kind in zip(kinds, dict.fromkeys(KINDS), strict=False)),
        in_order=int([list(own) for own in kinds[:3]] == [[kind] for kind in dict.fromkeys(KINDS)]),
        steps=sum(details["chances"][-1]["step"] for details in result["details"]),
        requests=result["requests"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101])
    parser.add_argument("--tasks", type=int, default=36)
    arguments = parser.parse_args()
    logging.getLogger("agentr").setLevel(logging.WARNING)
    print("| agent | findings | exact | confirmed | wrongly | in its group | in order | steps | requests |")
    for name, shape in SHAPES.items():
        totals: Counter[str] = Counter()
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                totals.update(measure(shape, arguments.tasks, seed, Path(folder)))
        count = totals["findings"]
        print(
            f"| {name} | {count} | {totals['exact'] / count:.0%} | {totals['confirmed'] / count:.0%} "
            f"| {totals['confirmed_wrong']} | {totals['in_own_group'] / count:.0%} "
            f"| {totals['in_order']} of {totals['runs']} | {totals['steps'] / count:.1f} "
            f"| {totals['requests'] / count:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
