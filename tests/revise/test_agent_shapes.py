"""Real programs, searched and spliced by the commands under the default settings."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest

from agentr.chat.messages import Call
from agentr.samplers.base import Completion
from agentr.stages.earlier_rows import earlier_good_rows
from agentr.stages.values import Samples
from agentr.store.run import Run
from agentr.store.trees import load_tree
from tests.support import agentr, rows_of, sets

AGENTS = Path(__file__).with_name("agents.py")


def choices(prompt):
    return re.findall(r"\[([^][]*)\]", prompt)[-1].split("|")


def follows_the_cue(request):
    said = random.Random(request.seed).choice(choices(request.messages[-1].content))
    return Completion("", calls=(Call(said.removesuffix("()"), {}),)) if said.endswith("()") else said


def action(message):
    calls = message.get("tool_calls")
    return f"{calls[0]['function']['name']}()" if calls else message["content"].rpartition("\n")[2]


class Spliced:
    def __init__(self, run):
        self.run, folder = run, Run(run).iteration(1)
        self.rows = rows_of(folder.samples)
        self.kinds = Counter(row["kind"] for row in self.rows)
        self.replies = [  # each trained reply, after the message that it answers
            (row["messages"][index - 1]["content"], message)
            for row in self.rows
            for index, message in enumerate(row["messages"])
            if message["loss"]
        ]
        self.trained = Counter(action(message) for _, message in self.replies)
        self.blamed = Counter()
        for row in (row for row in self.rows if "blame" in row):
            end = load_tree(folder.tree_path(row["env"], row["task"])).nodes[row["bad_node"]]
            turn = end.turns()[row["blame"]["step"] - 1]
            self.blamed[f"{turn.calls[0].name}()" if turn.calls else turn.reply] += 1
        self.misplaced = [(prompt, reply) for prompt, reply in self.replies if action(reply) not in choices(prompt)]


@pytest.fixture
def spliced(scripted, tmp_path):
    def search_and_splice(function, tasks, *flags, search=(), between=None, **fields):
        scripted.policy = follows_the_cue
        lines = (json.dumps({"id": f"t{number}", "split": "train", **fields}) + "\n" for number in range(tasks))
        (tmp_path / "tasks.jsonl").write_text("".join(lines))
        agent = sets(envs__agent__function=f"{AGENTS}:{function}", envs__agent__tasks=tmp_path / "tasks.jsonl")
        built = agentr("build-trees", "--env", "agent", "--model", "m", "--out", tmp_path / "run", *agent, *search)
        assert built.exit_code == 0, built.stderr
        if between:
            between()
        result = agentr("splice", tmp_path / "run", *flags)
        assert result.exit_code == 0, result.stderr
        return Spliced(tmp_path / "run")

    return search_and_splice


def test_a_look_up_beside_a_lucky_guess_is_trained_and_the_guess_is_not(spliced):
    question = f"Price? [{'look()|' * 5}{'nine|' * 4}right]"
    found = spliced("with_tools", 10, question=question, results={"look": "Ten plus tax. [right|right|right|ten|ten]"})
    assert set(found.blamed) == {"nine", "ten"} and found.trained["look()"] >= 10
    assert {action(message) for prompt, message in found.replies if prompt == question} == {"look()"}


def test_a_useful_result_that_reads_like_an_error_is_trained(spliced):
    cue = "[read()|read()|ping()|no idea]"
    results = {"read": "ERROR: disk full [right|right|no idea]", "ping": f"pong {cue}"}
    found = spliced("with_tools", 6, question=f"Why did it stop? {cue}", results=results)
    assert found.trained["read()"] >= 6 and found.blamed["no idea"] >= 6 and "read()" not in found.blamed


@pytest.mark.parametrize("failure", ["no such table: users", "We looked everywhere."])
def test_a_failed_call_without_the_word_error_is_not_trained(failure, spliced):
    cue = "[users()|people()]"
    found = spliced("with_tools", 4, question=cue, results={"users": f"{failure} {cue}", "people": "4 [right]"})
    assert set(found.trained) == {"people()", "right"}
    assert set(found.blamed) <= {"users()"} and (found.blamed["users()"] >= 4 or not failure.startswith("no such"))


def test_a_wrong_final_answer_gives_a_correction_and_is_not_trained_again_from_earlier_rows(spliced):
    found = spliced("with_tools", 3, question="[look()]", results={"look": "4 [right|wrong]"})
    assert found.blamed == {"wrong": 3} and found.kinds["correction"] == 3
    row = next(row for row in found.rows if row["kind"] == "correction")
    assert [action(message) for message in row["messages"] if message["loss"]] == ["right"]
    assert row["blame"] | {"rollouts": 8} == {"step": 2, "before": 1, "after": 0, "rollouts": 8, "ground": "harmful"}
    run = Run(found.run)
    assert {pair["rejected"][0]["content"] for pair in rows_of(run.iteration(1).preferences)} == {"wrong"}

    good = next(row for row in found.rows if row["kind"] == "good") | {"iteration": 0}
    *before, last = good["messages"]
    earlier = [good | {"messages": [*before, last | {"content": answer}]} for answer in ("wrong", "also right")]
    run.iteration(0).folder.mkdir()
    run.iteration(0).samples.write_text("".join(json.dumps(row) + "\n" for row in earlier))
    (again,) = earlier_good_rows(Samples(run.iteration(1), alpha=0.5), 9, seed=0)
    assert again.conversation.messages[-1].content == "also right"


def test_a_planners_error_reaches_training(spliced):
    found = spliced("planner_and_writer", 3)
    assert found.blamed == {"ramble": 3} and set(found.trained) == {"be brief", "Dear Sir"} and not found.misplaced


def test_a_recovery_that_wins_by_answering_another_roles_prompt_gives_way_to_a_correction(spliced):
    found = spliced("apologises", 2)
    assert (found.kinds["revision"], found.kinds["correction"], found.misplaced) == (0, 2, [])


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_worker_that_did_not_earn_the_reward_is_not_trained(overtaken, spliced, tmp_path):
    search, late = sets(search__simulations=1, search__rollouts=12), tmp_path / "late"
    found = spliced("two_workers", 2, search=search, between=late.touch if overtaken else None, late=str(late))
    assert set(found.trained) == {"jars()", "right"}


@pytest.mark.parametrize("replay", ["verify", "repair"])
@pytest.mark.parametrize("function", ["one_prompt", "summarises"])
def test_a_rebuilt_prompt_trains_no_failed_step_and_each_reply_on_its_own_kind_of_prompt(function, replay, spliced):
    found = spliced(function, 2, "--replay", replay, search=sets(search__simulations=2))
    assert set(found.blamed) == {"juggle"} and found.kinds["revision"] and "juggle" not in found.trained
    assert found.misplaced == []
    assert not any(message.get("reflection") for prompt, message in found.replies if prompt.startswith("Summarise"))


@pytest.mark.parametrize("replay", ["verify", "repair"])
def test_of_three_roles_the_rewriter_reflects(replay, spliced):
    found = spliced("three_roles", 4, "--replay", replay)
    assert set(found.trained) <= {"count jars", "FINE", "WRONG"} and found.misplaced == []
    assert {prompt[:4] for prompt, message in found.replies if message.get("reflection")} == {"Old:"}
