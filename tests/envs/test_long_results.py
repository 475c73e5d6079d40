"""A tool's result is whole if it fits the context. If not, it is cut, counted, and stored as the actor saw it."""

import asyncio
import random

import pytest

from agentr.chat.cuts import cut, cut_like, halved
from agentr.chat.messages import Call, Conversation, Message
from agentr.chat.turns import Turn
from agentr.envs.rubric import Answer, Rubric
from agentr.envs.tools import ToolEnv
from agentr.errors import ContextOverflow
from agentr.samplers.base import Completion
from tests.support import agentr, rows_of, sets

PAGE = "FIRST=7 " + "row " * 2500 + "TOTAL=42"


def page() -> str:
    """Read the page."""
    return PAGE


class Pages(ToolEnv):
    tools = (page,)

    def __init__(self, repeatable=True):
        self.repeatable = repeatable

    def tasks(self, split):
        return [f"{split}-1", f"{split}-2"]

    def reset(self, task, seed):
        return "What does the page say?"

    def on_answer(self, answer):
        return float(answer in ("7", "42"))


ENV = ("--env", f"{__file__}:Pages", "--model", "m")


def reader(room, word):
    def policy(request):
        if sum(len(message.content) for message in request.messages) > room:
            raise ContextOverflow("Too long.")
        if not request.messages[-1].tool_call_id:
            return Completion("", calls=(Call("page", {}),), protocol="native")
        found = request.messages[-1].content.partition(f"{word}=")[2].split()
        return found[0] if found and (not request.temperature or random.Random(request.seed).random() < 0.5) else "no"

    return policy


@pytest.mark.parametrize(("room", "word", "cuts"), [(20_000, "TOTAL", 0), (3000, "FIRST", 2)])
def test_eval_cuts_only_what_does_not_fit_and_says_so(scripted, room, word, cuts):
    scripted.policy = reader(room, word)
    result = agentr("eval", *ENV, "--json", *sets(eval__recovery="false", eval__from_failure="false"))
    assert result.json["score"] == 1 and "'context'" not in result.stderr
    assert ("2 tool results were too long" in result.stderr) == bool(cuts)


@pytest.mark.parametrize("repeatable", [True, False])
def test_rows_hold_a_result_as_the_actor_saw_it(tmp_path, scripted, repeatable):
    scripted.policy = reader(3000, "FIRST")
    built = agentr("build-trees", *ENV, "--out", tmp_path, "--json", *sets(envs__pages__repeatable=repeatable))
    assert built.json["tool_results_cut"] == 2 and "were cut" in built.stderr and "overflowed" not in built.stderr
    assert agentr("splice", tmp_path).exit_code == 0
    rows = rows_of(tmp_path / "iter-01/samples.jsonl")
    results = {message["content"] for row in rows for message in row["messages"] if message["role"] == "tool"}
    assert results == {cut(PAGE, len(PAGE) // 4)} and {"good", "correction"} <= {row["kind"] for row in rows}


def test_a_run_whose_results_were_cut_at_an_older_limit_still_splices(tmp_path, scripted, monkeypatch):
    scripted.policy = reader(20_000, "FIRST")
    with monkeypatch.context() as earlier:
        earlier.setattr(ToolEnv, "max_result_characters", 2048)
        agentr("build-trees", *ENV, "--out", tmp_path)
    assert agentr("splice", tmp_path, "--json").json["good"] == 2


def test_each_of_several_results_is_cut_again_as_it_was():
    results = ("short", "a" * 5000, "b" * 1200, cut("c" * 9000, 3000))
    whole = Turn("", "calls", "\n".join(results), results=results)
    shorter = halved(halved(whole))
    assert shorter.results[::2] == results[::2] and shorter.results[3] == cut("c" * 9000, 1250)
    assert cut_like(whole, shorter.observation) == shorter and cut_like(shorter, shorter.observation) == shorter
    wrapped = f"Found: {cut('a' * 50, 9)} Next?"
    assert cut_like(Turn("", "call", f"Found: {'a' * 50} Next?"), wrapped).observation == wrapped
    assert halved(Turn("", "call", "a" * 1000)) is None


def test_a_rubrics_judge_sees_a_result_cut_to_its_own_context(caplog):
    async def ask(request):
        text = request.messages[-1].content
        return Answer(f"Score: {int('FIRST=7' in text)}") if len(text) < 4000 else None

    async def grade():
        return await Rubric("It is 7.", ask).grade(Conversation((Message("tool", PAGE), Message("assistant", "7"))))

    assert asyncio.run(grade()) == 1 and "sees them cut" in caplog.text
