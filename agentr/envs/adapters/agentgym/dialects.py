"""The three servers name their fields, report outcomes and refuse actions in three ways.

- TextCraft takes ids such as `12` or `textcraft_12`, and has 20 turns in evaluation. Its outcome is 0 or 1. Actions
  keep only their letters, digits, commas and spaces.
- ScienceWorld takes `boil:0`, `sciworld_536` in the authors' numbering, or a bare number in the server's. It has 100
  turns, or the server's limit of 100 moves. Its outcome is the score over 100, or 0 if that is negative.
- WebShop takes `12` or `webshop_12`, and has 10 turns. Its outcome is the purchase's reward, which is cut from the last
  page.
"""

import re
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from agentr.envs.adapters.agentgym.server import Server
from agentr.envs.adapters.options import REPLY_FORM, default_ranges
from agentr.envs.builtin.sciworld import rules
from agentr.envs.builtin.sciworld.tasks import NUMBERINGS, index_of, parse_task, split_tasks, task_at
from agentr.errors import EnvironmentFault
from agentr.types import Step


class ServerDialect(ABC):
    """One object follows one handle's episode."""

    name: str
    greeting: str  # the answer to GET /
    instructions: str
    max_turns: int
    credit: str
    handle_field = "id"
    reflection_action = "wait"
    handles = 4

    def __init__(self, server: Server) -> None:
        self.server = server
        self.outcome = 0.0

    def resolve(self, task: str) -> str:
        numbered = re.fullmatch(rf"(?:{self.name}_)?([0-9]{{1,9}})", task.strip().lower())
        if not numbered:
            raise ValueError(f"{task[:80]!r} is not a task id. Write the server's index, as 12 or {self.name}_12.")
        return str(int(numbered[1]))

    def create(self) -> int:
        return int(field(self.server.post("/create"), "id", int))

    def still_has(self, handle: int) -> bool:
        """Whether the server is known to have a handle whose reset failed."""
        return False

    @abstractmethod
    def default_tasks(self, split: str) -> list[str]: ...

    @abstractmethod
    def reset(self, handle: int, task: str) -> str: ...

    @abstractmethod
    def step(self, handle: int, action: str) -> Step: ...

    def _scored(self, reply: Any) -> float:
        """For servers whose reward is the outcome, given on the last step."""
        reward = field(reply, "reward", int, float)
        if not 0 <= reward <= 1:
            raise EnvironmentFault(f"The {self.name} server gave the reward {reward}; it must lie between 0 and 1.")
        self.outcome = float(reward)
        return self.outcome


class TextCraftDialect(ServerDialect):
    name = "textcraft"
    greeting = "This is environment TextCraft."
    instructions = (
        "Craft the goal item with the crafting commands given, one action a turn.\n"
        "Actions: get N ITEM (only for items that have no recipe), craft N ITEM using N ITEM, N ITEM (with exactly "
        "a command's ingredients and counts), inventory.\n"
        f"For a general ingredient such as planks, name one kind, such as oak planks.\n{REPLY_FORM}"
    )
    max_turns = 20
    credit = "TextCraft (Prasad et al., 2024), served by AgentGym (MIT). Its recipes are Mojang's."
    goals = 544

    def default_tasks(self, split: str) -> list[str]:
        return default_ranges(
            train="31-119,181-389,445-519,536-543",
            validation="120-139,390-419,520-532",
            test="0-30,140-180,420-444,533-535",  # Agent-R's
        )(split)

    def resolve(self, task: str) -> str:
        index = super().resolve(task)
        if int(index) >= self.goals:  # the server would wrap around, and play a task of another split
            raise ValueError(f"there is no task {index}. Choose from 0 to {self.goals - 1}.")
        return index

    def create(self) -> int:
        with self.server.handles.resetting:
            return int(field(self.server.post("/create", {}), "id", int))

    def reset(self, handle: int, task: str) -> str:
        with self.server.handles.resetting:  # each reset seeds the server's global generator, then draws from it
            reply = self.server.post("/reset", {"id": handle, "data_idx": int(task)})
        return str(field(reply, "observation", str))

    def step(self, handle: int, action: str) -> Step:
        plain = " ".join(re.sub(r"[^A-Za-z0-9, ]", "", action).split())  # as AgentGym's own client sends it
        reply = self.server.post("/step", {"id": handle, "action": plain})
        observation = field(reply, "observation", str)
        refused = observation.startswith(("Could not ", "Wrong item format"))
        return Step(observation, self._scored(reply), field(reply, "done", bool), not refused)


class ScienceWorldDialect(ServerDialect):
    name = "sciworld"
    greeting = "This is environment ScienceWorld."
    instructions = rules.INSTRUCTIONS
    reflection_action = rules.REFLECTION_ACTION
    max_turns = rules.MAX_TURNS
    credit = f"{rules.CREDIT} Served by AgentGym (MIT)."

    def default_tasks(self, split: str) -> list[str]:
        return split_tasks(NUMBERINGS["agent-r"], split)

    def resolve(self, task: str) -> str:
        """A bare number is the server's index. `sciworld_N` is the Agent-R authors' id, which differs from it."""
        bare = re.fullmatch(r"[0-9]{1,9}", task.strip())
        named = task_at(int(task), "agentgym") if bare else parse_task(task)
        index_of(named, "agentgym")
        return str(named)

    def reset(self, handle: int, task: str) -> str:
        wanted = parse_task(task)
        index = index_of(wanted, "agentgym")
        reply = self.server.post("/reset", {"id": handle, "data_idx": index})
        loaded = (field(reply, "task_name", str), field(reply, "var_num", int))
        if loaded != wanted:
            raise EnvironmentFault(
                f"Index {index} should be {wanted}, but the server loaded {loaded[0]}:{loaded[1]}, so it numbers its "
                "tasks in another way. Use an unmodified AgentGym server, or --env sciworld."
            )
        return rules.opening(field(reply, "task_description", str), field(reply, "observation", str))

    def step(self, handle: int, action: str) -> Step:
        reply = self.server.post("/step", {"id": handle, "action": action})
        observation = rules.checked_text(field(reply, "observation", str))
        score = field(reply, "score", int, float)
        before, self.outcome = self.outcome, rules.outcome_of(score)
        done = field(reply, "done", bool) or score < 0
        return Step(observation, round(self.outcome - before, 2), done, not rules.is_refusal(observation))


class WebShopDialect(ServerDialect):
    name = "webshop"
    greeting = "ok"
    instructions = (
        "Buy the product that fits the instruction best, one action a turn.\n"
        "Actions: search[words], and click[label] for a button, product code or option on the page. "
        f"Choose the options before you click[Buy Now], which ends the episode.\n{REPLY_FORM}"
    )
    max_turns = 10
    credit = "WebShop (Yao et al., 2022), served by AgentGym (MIT). Its product text comes from Amazon listings."
    handle_field = "env_idx"
    handles = 1  # each handle draws its own prices, so an episode cannot be replayed on another
    _page = ""

    def default_tasks(self, split: str) -> list[str]:
        return default_ranges(train="1500-6909", validation="500-1499", test="0-499")(split)

    def create(self) -> int:
        return int(field([self.server.post("/create")], 0, int))

    def still_has(self, handle: int) -> bool:
        return handle in field([self.server.get("/list_envs")], 0, list)

    def reset(self, handle: int, task: str) -> str:
        self._page = field(self.server.post("/reset", {"env_idx": handle, "session_id": int(task)}), 0, str)
        return str(self._page)

    def step(self, handle: int, action: str) -> Step:
        reply = self.server.post("/step", {"env_idx": handle, "action": action})
        page, done = field(reply, "state", str), field(reply, "done", bool)
        valid = page != self._page or self._works_unseen(handle, action)
        self._page = page
        if done:  # the rest of the last page shows the score, which must stay out of training text
            page = page.partition(" [SEP] ")[0]
        return Step(page, self._scored(reply), done, valid)

    def _works_unseen(self, handle: int, action: str) -> bool:
        """A refusal leaves the page as it was, but so do choosing an option and repeating a search."""
        parsed = re.match(r"(search|click)\[([^\[]+)\]", action)
        if not parsed or parsed[1] == "search":
            return bool(parsed)
        label = parsed[2].lower()
        offered = field(self.server.get(f"/available_actions?env_idx={handle}"), "clickables", list)
        return label != "search" and label in offered


DIALECTS: dict[str, type[ServerDialect]] = {
    dialect.name: dialect for dialect in (TextCraftDialect, ScienceWorldDialect, WebShopDialect)
}


def field(reply: Any, key: str | int, *kinds: type) -> Any:
    value = None
    if not isinstance(reply, str):
        with suppress(LookupError, TypeError):
            value = reply[key]
    if type(value) not in kinds:
        raise EnvironmentFault(
            f"The AgentGym server's reply has no {kinds[-1].__name__} at {key!r}: {str(reply)[:200]}. "
            "Check envs.agentgym.dialect."
        )
    return value
