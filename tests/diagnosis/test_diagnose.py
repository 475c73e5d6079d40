"""`agentr diagnose` on scripted agents."""

import json
import random
from collections import Counter

import pytest

import agentr as package
from agentr.errors import UsageError
from agentr.store.diagnosis import read_diagnosis, read_episodes
from agentr.store.run import Run
from agentr.store.trees import load_tree
from scripts.benchmarks.diagnose import SHAPES, Commands, Plan, Player, measure
from tests.support import Scripted, agentr, rows_of, sets

LEDGER = "scripts.benchmarks.diagnose:Commands"
OPTIONS = ("--env", LEDGER, "--model", "scripted", *sets(envs__commands__count=6))
PLAIN = sets(eval__recovery="false", eval__from_failure="false")


@pytest.fixture
def use(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def use(sampler):
        monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda settings, today: sampler)
        return sampler

    return use


@pytest.fixture
def player(use):
    return use(Player(SHAPES["commands"]))


def diagnose(*arguments):
    result = agentr("diagnose", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return result.json


def steps_of(result):
    return {finding["task"]: finding["step"] for finding in result["findings"]}


@pytest.mark.parametrize("shape", ["tool calls", "commands", "slipping"])
def test_planted_steps_are_found_and_grouped_cheaply(shape, tmp_path):
    figures = measure(SHAPES[shape], 18, 77, tmp_path)
    assert figures["findings"] == 18 and figures["exact"] >= 0.9 * 18
    assert figures["confirmed_wrong"] == 0 and figures["in_order"] == 1
    assert figures["requests"] <= 200 * 18


def test_a_finding_holds_its_evidence(player, tmp_path):
    result = diagnose(*OPTIONS, "--out", "d")
    stored = read_diagnosis(tmp_path / "d")
    episodes = read_episodes(tmp_path / "d", stored)
    assert list(result["findings"][0]) == ["task", "step", "action", "better", "before", "after", "confirmed", "group"]
    assert [group["name"] for group in result["groups"]] == [
        "pay ?: wrong number", "pay ... to ?: wrong word", "pay instead of hold",
    ]  # fmt: skip
    assert result["requests"] == player.requests - sum(len(episodes[each.episode].turns) for each in stored.findings)
    for finding in stored.findings:
        plan, better = Plan.of(finding.task), episodes[finding.better_episode]
        assert finding.action == "{0} {2} to {1}".format(*plan.mistake)
        assert finding.better == better.actions[finding.step - 1] == "{0} {2} to {1}".format(*plan.moves[plan.place])
        assert better.outcome == 1 and finding.before > finding.after == 0
        assert finding.chances[0].step == 0 and finding.chances[-1].chance == 0


def test_the_text_states_the_cost_and_ends_with_what_to_run(player):
    result = agentr("diagnose", *OPTIONS, "--out", "d", "--by", "KIND")
    assert result.stderr.index("Tools really run again") < result.stderr.index("play:")
    assert result.stdout.startswith("6 of 6 episodes failed. Replay confirmed the step to blame in 6")
    assert "Better: hold" in result.stdout and "account         2       2" in result.stdout
    assert result.stdout.rstrip().endswith("--against d")


def test_a_terminal_is_asked_once_and_may_decline(player, monkeypatch, tmp_path):
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda self: True, raising=False)
    declined = agentr("diagnose", *OPTIONS, "--out", "d", input="n\n")
    assert declined.exit_code == 2 and player.requests == 0 and not (tmp_path / "d").exists()
    assert agentr("diagnose", *OPTIONS, "--out", "d", input="y\n").output.count("Start?") == 1
    assert "Start?" not in agentr("diagnose", *OPTIONS, "--out", "e", "--yes").output


def test_it_stops_at_the_budget_and_resumes_to_the_same_findings(player):
    whole = diagnose(*OPTIONS, "--out", "whole")
    player.requests = 0
    stopped = agentr("diagnose", *OPTIONS, "--out", "d", "--json", *sets(budget__tokens=2000))
    assert stopped.exit_code == 1 and not stopped.json["finished"] and player.requests <= 401
    assert len(stopped.json["findings"]) == 6
    resumed = diagnose(*OPTIONS, "--out", "d")
    assert resumed["findings"] == whole["findings"]
    player.requests = 0
    assert diagnose("d") == resumed and player.requests == 0


def test_an_evaluation_is_not_played_again(player):
    scores = agentr("eval", *OPTIONS, *PLAIN, "--out", "e", "--by", "kind", "--json").json
    assert [(row["value"], row["episodes"]) for row in scores["by"]["scores"]] == [
        ("account", 2),
        ("amount", 3),
        ("tool", 1),
    ]
    player.requests = 0
    result = diagnose("e")
    assert steps_of(result) == player.planted and result["requests"] == player.requests and result["run"] == "e"


def test_a_run_is_diagnosed_in_place_and_can_be_read(player, tmp_path):
    assert agentr("self-train", *OPTIONS, *PLAIN, "--iters", 0, "--out", "r").exit_code == 0
    player.requests = 0
    result = diagnose("r")
    assert result["failed"] == 6 and result["requests"] == player.requests and result["run"] == "r"
    assert not Run("r").iteration(1).tree_paths()
    assert result["details"][0]["detail"] in agentr("show", "r").stdout
    assert agentr("report", "r").exit_code == 0


def test_a_search_is_built_on_and_left_as_it_was(player, tmp_path):
    assert agentr("build-trees", *OPTIONS, "--out", "r", *sets(search__depth=40)).exit_code == 0
    before = Run("r").iteration(1).trees_digest()
    result = diagnose("r")
    assert steps_of(result) == player.planted and result["split"] == "train"
    assert result["requests"] < diagnose(*OPTIONS, "--split", "train", "--out", "d")["requests"] / 2
    assert Run("r").iteration(1).trees_digest() == before


def test_against_tells_mended_groups_from_new_ones(use):
    use(Player(SHAPES["commands"], mended=["tool"]))
    diagnose(*OPTIONS, "--out", "then")
    use(Player(SHAPES["commands"], mended=["amount"]))
    assert agentr("diagnose", *OPTIONS, "--model", "other", "--out", "then").exit_code == 2
    changes = diagnose(*OPTIONS, "--model", "other", "--against", "then")["against"]["groups"]
    assert [(each["then"], each["now"], each["trend"]) for each in changes] == [
        (3, 0, "mended"),
        (2, 2, "same"),
        (0, 1, "new"),
    ]


def test_training_starts_from_the_replays_of_training_tasks(player, tmp_path):
    result = diagnose(*OPTIONS, "--split", "train", "--tasks", 4, "--out", "d")
    player.requests = 0
    assert agentr("build-trees", *OPTIONS, "--tasks", 4, "--out", "d", "--json").json["trees"] == 4
    assert player.requests == 0
    assert agentr("splice", "d").exit_code == 0
    blamed = {
        (row["task"], row["blame"]["step"]) for row in rows_of(tmp_path / "d/iter-01/samples.jsonl") if row.get("blame")
    }
    assert set(steps_of(result).items()) <= blamed


def test_trees_of_test_tasks_are_never_offered_to_training(player, tmp_path):
    diagnose(*OPTIONS, "--out", "test")
    assert agentr("splice", "test").exit_code == 2 and not Run("test").iterations()
    (tmp_path / "ids.txt").write_text("0-1\n0-7\n")
    assert diagnose(*OPTIONS, "--split", "train", "--tasks", "ids.txt", "--out", "mixed")["failed"] == 2
    assert [load_tree(path).task for path in Run("mixed").iteration(1).tree_paths()] == ["0-7"]


class Troubles:
    instructions = "Say go, and then stop."
    blocking = False
    max_turns = 10

    def tasks(self, split):
        return (
            [f"crash-{n}" for n in range(12)] + ["hopeless", "loop", "trap", "brittle", "fine"]
            if split == "test"
            else []
        )

    def reset(self, task, seed):
        self.task, self.actions = task, []
        return task

    def step(self, action):
        if self.task.startswith("crash") or action == "break":
            raise KeyError(self.task)
        self.actions.append(action)
        if action == "stop" and "jump" not in self.actions:
            return "Over.", float(self.task != "hopeless" and "go" in self.actions), True
        return "Nothing new.", 0.0, False


def troubled(request):
    task, step, rng = request.messages[1].content, len(request.messages) // 2, random.Random(request.seed)
    said = [message.content for message in request.messages]
    action = "stop" if "Action: go" in said else "go"
    habit = not request.temperature or rng.random() < 0.5
    if habit and task == "loop" and action == "go":
        action = "look"
    if habit and step == 1:
        action = {"trap": "jump", "brittle": "stop"}.get(task, action)
    if task == "brittle" and request.temperature and rng.random() < 0.08:
        action = "break"
    return f"Action: {action}"


def test_it_says_when_no_step_is_to_blame(use):
    use(Scripted(troubled))
    result = package.diagnose(env=f"{__name__}:Troubles", model="scripted", out="d")
    found = {each["task"]: (each["step"], result["groups"][each["group"]]["name"]) for each in result["findings"]}
    assert (result["episodes"], result["failed"]) == (17, 16)
    assert result["groups"][0]["name"] == "crashes with KeyError" and result["groups"][0]["reward_lost"] == 12
    assert found["hopeless"] == (None, "never solved")
    assert found["loop"] == (None, "turn limit, in a loop of look")
    assert found["trap"] == (1, "an extra jump")  # it ran out of turns too, but for a reason
    assert found["brittle"] == (1, "skips go")
    assert Counter(each["confirmed"] for each in result["findings"])[True] == 2


class Lottery(Commands):
    def reset(self, task, seed):
        self.rng = random.Random(seed)
        return super().reset(task, seed)

    def reward(self, answer):
        return float(random.Random(json.dumps([self.rng.random(), self._made])).random() < 0.5)


def test_a_reward_that_ignores_the_replies_confirms_no_step(player):
    result = diagnose("--env", f"{__name__}:Lottery", "--model", "scripted", *sets(envs__lottery__count=12))
    assert result["failed"] >= 4 and not any(each["confirmed"] for each in result["findings"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "colour"}, "no task has this field. They have env, task, kind"),
        ({"against": "nowhere"}, "holds no diagnosis"),
        ({"sampling": {"temperature": 0}}, "sampling.temperature above 0"),
        ({"source": "nowhere"}, "holds no episodes"),
    ],
)
def test_bad_usage_is_refused_before_any_request(player, arguments, message):
    with pytest.raises(UsageError, match=message):
        package.diagnose(env=LEDGER, model="scripted", **arguments)
    assert player.requests == 0
