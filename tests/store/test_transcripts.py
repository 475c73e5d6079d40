"""A stored trajectory reads back as it was, and can be played again."""

import asyncio
import json
from dataclasses import asdict, replace

import pytest

from agentr.chat.messages import Call, Conversation, Message
from agentr.chat.turns import Turn
from agentr.envs.episode import Episode
from agentr.errors import UsageError
from agentr.store.failures import load_failures, save_failures
from agentr.store.transcripts import as_row, read_transcripts, write_transcripts
from agentr.trajectory import Start, Trajectory
from agentr.types import Ending, Step, Task
from tests.support import ROOT, agentr, choosing, pool_of, rows_of, sets

FIXTURES = ROOT / "tests/fixtures"
DOCUMENTED = ("env", "task", "start", "given", "outcome", "ending", "refused", "messages")


class Dice:
    """What it says depends on the seed."""

    instructions = "Roll or stop."
    blocking = False
    max_turns = 3

    def tasks(self, split):
        return [f"{split}-{number}" for number in range(6)]

    def reset(self, task, seed):
        self.state = seed
        return "A die."

    def step(self, action):
        self.state = self.state * 7 % 1009
        return Step(f"{action}: {self.state}", float(action == "stop"), action == "stop", action != "drop")

    def wrong_actions(self):
        return ["drop"]


def test_every_episode_that_an_evaluation_stored_can_be_replayed(tmp_path, scripted):
    scripted.policy = choosing("roll", "roll", "roll", "drop", "stop")
    agentr("eval", "--env", f"{__file__}:Dice", "--model", "m", "--out", tmp_path, *sets(eval__temperature=1))
    stored = list(read_transcripts(tmp_path / "transcripts.jsonl"))
    prefixes = list(filter(None, load_failures(tmp_path / "failures.json").values()))
    assert prefixes and {each.start for each in stored} == set(Start)

    async def replayed(trajectory):
        async with pool_of(Dice) as pool:
            episode = await Episode.start_of(pool, trajectory)
            return tuple((await episode.replay(trajectory.turns)).turns), episode.outcome

    for trajectory in stored + prefixes:
        assert asyncio.run(replayed(trajectory)) == (trajectory.turns, trajectory.outcome)
    assert asyncio.run(replayed(replace(stored[0], seed=1)))[0] != stored[0].turns


def test_every_kind_of_turn_reads_back_and_its_text_is_stored_once(tmp_path):
    tools = ({"type": "function", "function": {"name": "read", "parameters": {}}},)
    example = (Message("user", "For example?"), Message("assistant", "Like this."), Message("user", "Go."))
    call = Call("read", {"path": "a"})
    turns = (
        Turn("Action: look", "look", "ONCE 1", reward=0.5, outcome=0.5),
        Turn("ONCE 2", None, "ONCE 3", valid=False, reasoning="ONCE 4"),
        Turn("ONCE 5", "wait", "ok.", reflection=True),
        Turn("", "read", "ONCE 6", calls=(call,), recorded="drawn", prompt=Conversation(example[:1])),
        Turn("", "read", "ONCE 7\nONCE 8", calls=(call, call), results=("ONCE 7", "ONCE 8")),
        Turn("<tool_call>", "read", "ONCE 9", from_tool=True, done=True, outcome=1.0),
    )
    trajectories = [
        Trajectory(
            Task("e", "t"), 7, Conversation(example, own), turns, 1.0, Ending.DONE, Start.PLANTED, 2, {"f1": 1.0}
        )
        for own in (tools, ())
    ]
    write_transcripts(tmp_path / "transcripts.jsonl", trajectories)
    assert list(read_transcripts(tmp_path / "transcripts.jsonl")) == trajectories
    assert (tmp_path / "transcripts.jsonl").read_text().count("ONCE") == 2 * 9


def test_a_row_that_lost_a_message_is_refused(tmp_path):
    opening = Conversation((Message("user", "Go."),))
    row = as_row(Trajectory(Task("e", "t"), 0, opening, (Turn("a", "a", "b"),), 0.0))
    (tmp_path / "transcripts.jsonl").write_text(json.dumps(row | {"messages": row["messages"][:1]}))
    with pytest.raises(UsageError, match="line 1: it has 0 replies for 1 turns"):
        list(read_transcripts(tmp_path / "transcripts.jsonl"))


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.rglob("transcripts.jsonl")), ids=lambda path: "-".join(path.parts[-3:-1])
)
def test_released_transcripts_open_whole(path):
    read = [{key: row[key] for key in DOCUMENTED} for row in map(as_row, read_transcripts(path))]
    assert read and read == [{key: row[key] for key in DOCUMENTED} for row in rows_of(path)]


def test_a_released_transcript_whose_opening_holds_replies_opens_whole(tmp_path):
    roles = ("system", "assistant", "user", "user", "assistant", "user")
    messages = [Message(role, str(index)).as_dict() for index, role in enumerate(roles)]
    row = dict(zip(DOCUMENTED, ("e", "t", "plain", 0, 0.0, "turns", [1], messages), strict=True))
    (tmp_path / "transcripts.jsonl").write_text(json.dumps({"format": 2, **row}))
    (trajectory,) = read_transcripts(tmp_path / "transcripts.jsonl")
    assert trajectory.seed is None and row.items() <= {**as_row(trajectory)}.items()


def test_released_failures_open_whole_and_can_be_stored_again(tmp_path):
    calls = [{"name": "read", "arguments": {"path": path}, "id": ""} for path in "ab"]
    turn = {"reply": "", "action": "read", "observation": "A\nB", "recorded": "r", "reasoning": "hm", "calls": calls}
    (tmp_path / "calls.json").write_text(json.dumps({"format": 2, "prefixes": {"e": {"t": [turn], "solved": []}}}))
    for path in (*FIXTURES.rglob("failures.json"), tmp_path / "calls.json"):
        prefixes = load_failures(path)
        for env, tasks in json.loads(path.read_text())["prefixes"].items():
            for task, turns in tasks.items():
                read = prefixes[env, task].turns if turns else prefixes[env, task] or ()
                for old, new in zip(turns, read, strict=True):
                    assert list(map(asdict, new.calls)) == old.pop("calls", [])
                    assert {name: getattr(new, name) for name in old} == old
        save_failures(tmp_path / "again.json", prefixes)
        assert load_failures(tmp_path / "again.json") == prefixes
