"""Environments with clocks, new ids and side effects: `repeatable = False`, snapshots, and what `check` says."""

import asyncio
import itertools
import random
import re
from collections import Counter

import pytest

from agentr import Step, Tool, ToolEnv
from agentr.chat.messages import Conversation, Message
from agentr.envs.episode import Episode
from agentr.envs.plays import LivePlay
from tests.support import Scripted, agentr, choosing, pool_of, rows_of, search, sets
from tests.worlds import Lamp

HERE = "tests.envs.test_unrepeatable"
SEARCH = sets(search__simulations=4, search__rollouts=3, search__depth=4, splice__judge="value", splice__verdict_rows=4)
SEARCH += sets(search__adaptive="false")
_numbers = itertools.count(1000)


class Desk:
    """Open a ticket, then close it by its id. Each play has a number of its own, which all its observations show."""

    instructions = "Actions: open, close ID, dance."
    blocking = False
    repeatable = False

    def tasks(self, split):
        return [f"{split}-{letter}" for letter in "abc"]

    def reset(self, task, seed):
        self.play, self.ticket = f"play{next(_numbers)}", None
        return f"{self.play} begins {task}."

    def step(self, action):
        if action == "open" and not self.ticket:
            self.ticket = f"T-{next(_numbers)}"
            return Step(f"{self.play} opened {self.ticket}.", 0.0, False)
        if action == f"close {self.ticket}":
            return Step(f"{self.play} closed it.", 1.0, True)
        return Step(f"{self.play} refuses.", 0.0, False, valid=False)


class SavedDesk(Desk):
    def snapshot(self):
        return self.play, self.ticket

    def restore(self, state):
        self.play, self.ticket = state


def clerk(request):
    ticket = re.search(r"opened (T-\d+)", " ".join(message.content for message in request.messages))
    return choosing(f"close {ticket[1]}" if ticket else "open", "dance")(request)


def assert_one_play(messages):
    text = " ".join(message["content"] for message in messages)
    assert len(set(re.findall(r"play\d+", text))) == 1 and len(set(re.findall(r"T-\d+", text))) <= 1, text


@pytest.mark.parametrize("world", ["Desk", "SavedDesk"])
def test_every_row_is_one_real_play(world, scripted, tmp_path):
    scripted.policy = clerk
    given = ("--env", f"{HERE}:{world}", "--model", "m", "--out", tmp_path, "--json", *SEARCH)
    assert agentr("build-trees", *given).exit_code == 0
    spliced = agentr("splice", tmp_path, "--json")
    assert spliced.exit_code == 0 and spliced.json["revision"] > spliced.json["dropped"].get("replay_failed", 0)
    rows = rows_of(tmp_path / "iter-01/samples.jsonl")
    assert {row["kind"] for row in rows} == {"revision", "good", "verdict"}
    for row in rows:
        assert_one_play(row["messages"])
        assert row["kind"] == "verdict" or row["messages"][-1]["content"].startswith("Action: close T-")
    pairs = rows_of(tmp_path / "iter-01/preferences.jsonl")
    assert pairs
    for pair in pairs:
        assert_one_play(pair["prompt"] + pair["chosen"] + pair["rejected"])
    assert agentr("build-trees", *given).exit_code == 0  # another first observation is no reason to refuse


def test_a_right_action_stays_right_when_a_replay_brings_new_ids():
    tree = search(Desk, Scripted(clerk), simulations=8, rollouts=3, depth=4)
    closing = [node.turn for node in tree.nodes[1:] if node.turn.action.startswith("close")]
    assert len(closing) > 2 and all(turn.outcome == 1 for turn in closing) and tree.counts["replays_differed"]


@pytest.mark.parametrize(
    ("stored", "live", "names"),
    [
        ('{"id": 17, "count": 2}', '{"id": 18, "count": 2}', {"17": "18"}),
        ("At 10:15:07, made a3f9.", "At 10:15:09 today, made 77b0.", {"a3f9": "77b0"}),
        ("Ticket 7 has 7 items.", "Ticket 8 has 7 items.", {}),
        ("The door is open.", "The door is shut.", {}),
    ],
)
def test_only_what_is_plainly_an_id_is_renamed(stored, live, names):
    openings = [Conversation((Message("user", text),)) for text in (stored, live)]
    assert LivePlay.following(*openings).names == names


def test_a_state_that_cannot_be_reached_again_is_counted_and_not_scored():
    firsts = iter([True])

    class Once(Lamp):
        repeatable = False

        def step(self, action):
            if action == "take" and not next(firsts, False):
                return "The floor gives way.", 0.0, True
            return super().step(action)

    def policy(request):
        return "Action: take" if len(request.messages) == 2 else choosing("strike", "look", "buy")(request)

    tree = search(Once, Scripted(policy), simulations=1, rollouts=8, depth=2)
    assert tree.counts["rollouts_diverged"] and not any("floor" in node.turn.observation for node in tree.nodes)
    assert tree.root.visits == 8 - tree.counts["rollouts_diverged"]


def test_episodes_that_step_without_waiting_are_not_replayed_in_a_full_pool():
    async def run():
        async with pool_of(type("Real", (Desk,), {"blocking": True}), max_instances=2) as pool:
            start = await Episode.start(pool, "t", 0)
            start.close()

            async def play(episode):
                for _ in range(5):
                    await episode.act("dance")
                episode.close()

            await asyncio.gather(*(play(start.at([])) for _ in range(8)))
            return pool.counts["env_steps"]

    assert asyncio.run(run()) == 40


class Saved(Lamp):
    def snapshot(self):
        return vars(self)  # not a copy, which Agent-R must therefore make

    def restore(self, state):
        self.__dict__ = state


class Forgetful(Saved):
    def snapshot(self):
        return {"matches": self.matches, "looks": self.looks, "taken": False}

    def demonstration(self):
        return ["take", "strike"]


@pytest.mark.parametrize("instances", [1, 64])
def test_snapshots_give_the_same_tree_and_no_step_is_repeated(instances):
    steps = Counter()

    def grown(cls):
        def step(self, action):
            steps[cls] += 1
            return cls.step(self, action)

        policy = Scripted(choosing("take", "strike", "burn", "look", "buy"))
        return search(type("Counted", (cls,), {"step": step}), policy, max_instances=instances, simulations=4, depth=4)

    replayed, restored = grown(Lamp), grown(Saved)
    assert [node.turn for node in restored.nodes] == [node.turn for node in replayed.nodes]
    assert steps[Saved] == len(restored.nodes) - 1 < steps[Lamp]


class Orders(ToolEnv):
    """Its reward reads what a tool wrote."""

    instructions = "Insert the row."
    blocking = False

    def __init__(self):
        self.tools = [Tool(self.insert, repeatable=False), self.count]

    def insert(self) -> int:
        """Add a row."""
        self.rows.append(random.SystemRandom().randrange(10**9))
        return self.rows[-1]

    def count(self) -> str:
        """Do nothing."""
        return "ok"

    def tasks(self, split):
        return [split]

    def reset(self, task, seed):
        self.rows = []
        return task

    def on_answer(self, answer):
        return float(bool(self.rows))

    def demonstration(self):
        return [self.tools[0].action(), Tool(self.count).action(), "done"]


@pytest.mark.parametrize(("world", "named"), [("Orders", "the tool insert, which"), ("Forgetful", "After restore()")])
def test_check_finds_a_state_that_is_not_restored(world, named):
    (found,) = agentr("check", "--env", f"{HERE}:{world}", "--json").json["problems"]
    assert named in found["problem"] and "outcome 0 in place of 1" in found["problem"]


def test_check_accepts_new_ids_and_says_how_often_tools_run(scripted, tiny_model):
    scripted.policy = clerk
    result = agentr("check", "--env", f"{HERE}:Desk", "--model", tiny_model, "--json", *SEARCH).json
    assert result["ok"] and any("up to 48 episodes" in note for note in result["notes"])
    assert result["forecast"]["env_steps"] > result["forecast"]["env_resets"] > 9
