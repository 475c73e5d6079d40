"""The games through the commands, with a scripted actor."""

import json
import random
import re
from collections import Counter

import pytest

from agentr.chat.verdicts import QUESTION
from tests.support import agentr, rows_of, sets

SEARCH = sets(search__simulations=4, search__rollouts=3, search__depth=4, splice__max_pairs=3, splice__max_good=1)
TRAINING = sets(train__epochs=1, train__rank=2, eval__tasks=3, train__gradient_checkpointing="false")
GAMES = [
    ("sokoban", sets(envs__sokoban__level="easy", envs__sokoban__view='["grid", "words"]')),
    ("frozenlake", sets(envs__frozenlake__view='["grid", "words"]', envs__frozenlake__max_solution=2)),
]


def wanderer(request):
    """Heads for the box or the goal about half of the time."""
    last = request.messages[-1].content
    if last.endswith(QUESTION):
        return "Judgement: Bad" if last.startswith(("Blocked", "Unknown")) else "Judgement: Good"
    towards = re.findall(r"(?:Box|Goal): \d (\w+)", last)
    choices = [*towards * 6, "Up", "Down", "Left || Up", "Right", "jump"]
    return f"Action: {random.Random(request.seed).choice(choices)}"


@pytest.mark.parametrize(("env", "options"), GAMES)
def test_trees_splice_into_verified_revisions(env, options, scripted, tmp_path):
    scripted.policy = wanderer
    given = ("--env", env, "--model", "m", "--tasks", 8, "--out", tmp_path, "--json")
    built = agentr("build-trees", *given, *SEARCH, *options).json
    assert built["trees"] == 8 and built["solved_tasks"] >= 4 and built["failed_tasks"] == 0
    spliced = agentr("splice", tmp_path, "--json").json
    revisions = [row for row in rows_of(tmp_path / "iter-01/samples.jsonl") if row["kind"] == "revision"]
    assert len(revisions) == spliced["revision"] > 0 and spliced["good"] > 0
    assert {(row["replay"], row["good_reward"]) for row in revisions} == {("verified", 1)}
    assert all(row["bad_reward"] == 0 or row["blame"]["ground"] == "wasted" for row in revisions)


@pytest.mark.parametrize(("env", "options"), GAMES)
def test_self_train_with_a_warm_start(env, options, scripted, tiny_model, tmp_path):
    scripted.policy = wanderer
    given = ("--env", env, "--model", tiny_model, "--tasks", 4, "--out", tmp_path, "--json")
    warm = sets(warm_start__demonstrations=6, warm_start__epochs=1)
    result = agentr("self-train", "--iters", 1, *given, *SEARCH, *TRAINING, *warm, *options)
    assert result.exit_code == 0, result.stderr
    assert [entry["iteration"] for entry in result.json["iterations"] if entry["recovery"] is not None] == [0, 1]
    assert (tmp_path / "iter-00/adapter").is_dir() and (tmp_path / "iter-01/adapter").is_dir()


def test_the_bandits_warm_start_shows_each_arm_in_each_position_equally(scripted, tiny_model, tmp_path, monkeypatch):
    class Seen(BaseException):
        pass

    async def look(actor, data, *_, **__):
        raise Seen(Counter((row.messages[1].content, row.messages[2].content) for row in data.items))

    monkeypatch.setattr("agentr.stages.warm_start.train_adapter", look)
    with pytest.raises(Seen) as seen:
        given = ("--env", "bandit", "--model", tiny_model, "--out", tmp_path)
        agentr("self-train", *given, *sets(warm_start__demonstrations=12))
    assert list(seen.value.args[0].values()) == [3, 3, 3, 3]


def test_play_reads_several_actions_from_a_reply():
    replies = "\n".join(map(json.dumps, ["Thought: hm.\nAction: jump || fly", "Action: " + " || ".join(["Up"] * 6)]))
    result = agentr("play", "--env", "sokoban", "--task", "Test 1", "--json", input=replies)
    _, unknown, many = map(json.loads, result.stdout.splitlines())
    assert unknown["reward"] == -0.1 and "Dropped 1 action" in many["observation"]


def test_a_bad_option_is_one_line():
    result = agentr("play", "--env", "frozenlake", "--task", 0, *sets(envs__frozenlake__size=99))
    assert result.exit_code == 2 and "size must be" in result.stderr and len(result.stderr.splitlines()) == 1
