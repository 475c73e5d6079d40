"""The rules, the files and the commands, on small games of our own."""

import json
from collections import Counter

import pytest

from agentr.envs.builtin.alfworld.env import ALFWorld
from agentr.errors import ReplayMismatch, UsageError
from tests.envs.builtin.alfworld_games import GOALS, grammar, problem, write_download, write_game, write_packed
from tests.support import ROOT, agentr, rows_of, sets

NOTHING = "Nothing happens."
ROW = {"id": "place-1/trial", "task": "Your task is to: do it.", "pddl_problem": problem(GOALS["place"])}


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return ALFWorld(write_download(tmp_path_factory.mktemp("games")), generated=20)


def play(env, task, actions):
    env.reset(task, 0)
    return [env.step(action) for action in actions.split("; ")]


def test_the_first_observation_counts_each_kind_down(env):
    assert env.reset("place-1/trial", 0) == (
        "-= Welcome to TextWorld, ALFRED! =-\n\nYou are in the middle of a room. Looking quickly around you, you see "
        "a desk 1, a drawer 2, a drawer 1, a fridge 1, a microwave 1, a shelf 2, a shelf 1, and a sinkbasin 1.\n\n"
        "Your task is to: do it."
    )


APPLE = "go to fridge 1; open fridge 1; take apple 1 from fridge 1"
KNIFE = "go to desk 1; take knife 1 from desk 1"


@pytest.mark.parametrize(
    ("actions", "observation"),
    [
        ("look", "You are in the middle of a room. Looking quickly around you, you see nothing."),
        ("go to desk 1", "You arrive at loc 8. On the desk 1, you see a desklamp 1, a knife 1, and a pen 1."),
        ("go to desk 1; go to shelf 2", NOTHING),
        ("go to desk 1; examine shelf 2", "On the shelf 2, you see a pen 1."),
        ("go to desk 1; look", "You are facing the desk 1, and shelf 2. Next to it, you see nothing."),
        (
            f"{KNIFE}; put knife 1 in/on shelf 2; look",
            "You are facing the desk 1, and shelf 2. Next to it, you see a knife 1.",
        ),
        ("go to desk 1; take pen 1 from desk 1; examine shelf 2", "On the shelf 2, you see a pen 1."),
        ("go to desk 1; take desklamp 1 from desk 1", NOTHING),
        ("go to desk 1; examine knife 1", NOTHING),
        ("go to desk 1; use desklamp 1; use desklamp 1", "You turn on the desklamp 1."),
        ("use desklamp 1", NOTHING),
        (f"{KNIFE}; take pen 1 from desk 1", NOTHING),
        (f"{KNIFE}; inventory", "You are carrying: a knife 1."),
        (f"{KNIFE}; move knife 1 to desk 1", NOTHING),
        (f"{KNIFE}; go to drawer 1; put knife 1 in/on drawer 1", NOTHING),
        (f"{KNIFE}; go to microwave 1; heat knife 1 with microwave 1", NOTHING),
        (f"{KNIFE}; slice apple 1 with knife 1", NOTHING),
        (f"{KNIFE}; go to fridge 1; slice apple 1 with knife 1", "You sliced the apple 1 with the knife 1."),
        ("go to fridge 1; take apple 1 from fridge 1", NOTHING),
        ("go to fridge 1; close fridge 1", NOTHING),
        ("go to fridge 1; open fridge 1; open fridge 1", NOTHING),
        ("go to fridge 1; open fridge 1; close fridge 1; examine fridge 1", "The fridge 1 is closed."),
        (f"{APPLE}; put apple 1 in/on fridge 1", NOTHING),
        (f"{APPLE}; heat apple 1 with fridge 1", NOTHING),
        (f"{APPLE}; examine apple 1", "There's nothing special about apple 1."),
        (f"{APPLE}; cool apple 1 with fridge 1; examine apple 1", "This is a cold apple 1."),
        (
            f"{KNIFE}; go to fridge 1; slice apple 1 with knife 1; go to desk 1; put knife 1 in/on desk 1; {APPLE}; "
            "cool apple 1 with fridge 1; go to microwave 1; heat apple 1 with microwave 1; examine apple 1",
            "This is a hot sliced apple 1.",
        ),
        (
            "go to drawer 2; open drawer 2; take mug 2 from drawer 2; examine mug 2",
            "This is a normal mug 2. In it, you see a pen 1.",
        ),
        *((action, NOTHING) for action in ("", "help", "Go to desk 1", "go to desk", "go to desk 2", "look around")),
    ],
)
def test_an_action_is_answered_by_the_rules(env, actions, observation):
    *before, last = play(env, "two-1/trial", actions)
    assert all(step.valid for step in before)
    assert last == (observation, 0.0, False, observation != NOTHING)


MUG = "go to drawer 1; open drawer 1; take mug 1 from drawer 1"
SHELVE = "go to shelf 1; put mug 1 in/on shelf 1"
OTHER = f"{MUG}; {SHELVE}; go to drawer 2; open drawer 2; take mug 2 from drawer 2"
HEAT, COOL = "go to microwave 1; heat mug 1 with microwave 1", "go to fridge 1; cool mug 1 with fridge 1"


@pytest.mark.parametrize(
    ("goal", "actions", "won"),
    [
        ("place", f"{MUG}; {SHELVE}", True),
        ("clean", f"{MUG}; {SHELVE}", False),
        ("clean", f"{MUG}; go to sinkbasin 1; clean mug 1 with sinkbasin 1; {SHELVE}", True),
        ("heat", f"{MUG}; {HEAT}; {COOL}; {SHELVE}", False),
        ("heat", f"{MUG}; {COOL}; {HEAT}; {SHELVE}", True),
        ("cool", f"{MUG}; {HEAT}; {COOL}; {SHELVE}", True),
        ("two", f"{OTHER}; go to shelf 2; put mug 2 in/on shelf 2", False),
        ("two", f"{OTHER}; go to shelf 1; put mug 2 in/on shelf 1", True),
        ("light", f"{MUG}; go to desk 1; use desklamp 1", True),
        ("light", f"go to desk 1; use desklamp 1; {MUG}; go to shelf 2", True),
    ],
)
def test_each_type_of_goal_ends_the_episode_only_when_it_is_reached(env, goal, actions, won):
    steps = play(env, f"{goal}-1/trial", actions)
    assert all(step.valid for step in steps)
    assert [(step.reward, step.done) for step in steps] == [(0, False)] * (len(steps) - 1) + [(won, won)]


@pytest.mark.parametrize(
    ("actions", "goals"),
    [
        (f"{KNIFE}; go to shelf 1; put knife 1 in/on shelf 1", ["a-knife-shelf"]),
        (f"{KNIFE}; put knife 1 in/on desk 1", []),  # it lay there at the start
        (f"{KNIFE}; put knife 1 in/on shelf 1", []),  # refused
        (f"{KNIFE}; use desklamp 1", ["lit-knife-desklamp"]),
        (f"{APPLE}; cool apple 1 with fridge 1; go to desk 1; put apple 1 in/on desk 1", ["cool-apple-desk"]),
    ],
)
def test_the_other_goals_that_an_episode_reached_are_tasks_that_it_solves(env, actions, goals):
    assert not play(env, "heat-1/trial", actions)[-1].done
    assert env.reached_tasks() == [f"heat-1/trial#{goal}" for goal in goals]
    for goal in goals:
        assert goal.split("-")[1] in env.reset(f"heat-1/trial#{goal}", 0).splitlines()[-1]
        assert play(env, f"heat-1/trial#{goal}", actions)[-1].reward == 1


@pytest.mark.parametrize("goal", ["", "a", "a-piano-shelf", "warm-apple-shelf", "a-knife-desk", "a-knife-shelf#a"])
def test_a_goal_that_is_not_to_be_reached_names_no_task(env, goal):
    with pytest.raises(ValueError, match="no game"):
        env.resolve_task(f"heat-1/trial#{goal}")


def test_a_game_is_played_in_its_own_wording(tmp_path):
    env = ALFWorld(write_download(tmp_path, newer=True))
    steps = play(env, "place-1/trial", f"help; {MUG}; {SHELVE}; move mug 1 to shelf 1")
    assert [step.observation for step in steps[:2]] == ["\nCommands", "You arrive at drawer 1. The drawer 1 is closed."]
    assert [step.observation for step in steps[-2:]] == [NOTHING, "You move the mug 1 to the shelf 1."]
    for task in ("two-1/trial", "generated/0"):
        env.reset(task, 0)
        assert "move O to R" in env.instructions and [env.step(action) for action in env.expert()][-1].done


def test_a_snapshot_holds_what_the_expert_has_seen(env):
    play(env, "two-1/trial", f"{MUG}; go to desk 1")
    state, plan = env.snapshot(), env.expert()
    for _ in range(2):
        env.reset("two-1/trial", 0)
        env.restore(state)
        assert env.expert() == plan and [env.step(action) for action in plan][-1].done and env.expert() == []


def test_the_expert_acts_alike_until_it_sees_a_difference(tmp_path):
    write_download(tmp_path)
    for trial, place in (("a", "Microwave_bar_1"), ("b", "Sink_bar_1_bar_SinkBasin")):
        write_game(tmp_path, "valid_seen", f"place-2/{trial}", moved={"Mug_bar_1": [place], "Mug_bar_2": [place]})
    env, plays = ALFWorld(str(tmp_path)), []
    for task in ("place-2/a", "place-2/b"):
        env.reset(task, 0)
        plays.append([(action, env.step(action).observation) for action in env.expert()])
    fork, (one, other) = next((index, pair) for index, pair in enumerate(zip(*plays, strict=False)) if len({*pair}) > 1)
    assert fork > 4 and one[0] == other[0]
    assert [action for action, _ in plays[0][:4]] == [
        "go to drawer 2",
        "open drawer 2",
        "go to drawer 1",
        "open drawer 1",
    ]


@pytest.mark.parametrize("goal", GOALS)
def test_the_expert_with_thoughts_does_the_same_from_any_point_of_its_way(goal, tmp_path):
    env = ALFWorld(write_download(tmp_path), thoughts=True)
    env.reset(f"{goal}-1/trial", 0)
    replies = env.demonstration()
    assert replies[0].startswith("Thought: Search for mug: ")
    actions = [reply.rpartition("Action: ")[2] for reply in replies]
    for index, action in enumerate(actions):
        rest = env.expert()
        assert [reply.rpartition("Action: ")[2] for reply in rest] == actions[index:]
        if "is next" in replies[index]:  # an actor that it takes over from may have written no list
            assert rest[0].startswith("Thought: Search for ")
        step = env.step(action)
    assert step.done
    assert ("Now heat it with microwave." in "".join(replies)) == (goal == "heat")


def test_the_experts_first_thought_does_not_know_where_the_object_lies(tmp_path):
    write_download(tmp_path)
    for trial, place in (("a", "Microwave_bar_1"), ("b", "Drawer_bar_1")):
        write_game(tmp_path, "valid_seen", f"place-2/{trial}", moved={"Mug_bar_1": [place], "Mug_bar_2": [place]})
    env, plans = ALFWorld(str(tmp_path), thoughts=True), []
    for task in ("place-2/a", "place-2/b"):
        env.reset(task, 0)
        plans.append(env.expert())
    assert plans[0][0] == plans[1][0] and plans[0] != plans[1]


def test_steps_are_labelled_by_what_had_been_seen(env):
    actions = f"look; {KNIFE}; go to desk 1; put knife 1 in/on desk 1; {MUG}; go to fridge 1; {SHELVE}"
    played = play(env, "place-1/trial", actions)
    steps = [(action, step.observation) for action, step in zip(actions.split("; "), played, strict=True)]
    labels = "useless useful useless refused useful useful useful useful useless useful useful"
    assert env.label_steps("place-1/trial", steps) == labels.split()
    with pytest.raises(ReplayMismatch):
        env.label_steps("place-1/trial", [("look", NOTHING)])


def test_planted_mistakes_are_refused(env):
    for task in env.tasks("train"):
        env.reset(task, 0)
        assert len(env.wrong_actions()) >= 4 and not any(env.step(action).valid for action in env.wrong_actions())


def test_nothing_of_the_held_out_games_reaches_training(env, tmp_path, caplog):
    """Other seen and unseen games, and a training game in an unseen room, change no training task and no plan."""
    for goal in GOALS:
        write_game(tmp_path, "train", f"{goal}-1/trial", goal)
    elsewhere = {"Mug_bar_1": ["Microwave_bar_1"], "Mug_bar_2": ["Microwave_bar_1"]}
    for split, id in (("valid_seen", "place-8/a"), ("valid_unseen", "place-9/a"), ("train", "place-9/b")):
        write_game(tmp_path, split, id, moved=elsewhere)
    other = ALFWorld(str(tmp_path), generated=20)
    assert other.tasks("train") == env.tasks("train") and "1 train games are in rooms of the unseen" in caplog.text
    for task in env.tasks("train"):
        assert (other.reset(task, 0), other.expert()) == (env.reset(task, 1), env.expert())
        assert other.snapshot() == env.snapshot()


def test_the_download_is_read_as_alfworld_reads_it(tmp_path, monkeypatch):
    write_download(tmp_path)
    write_game(tmp_path, "valid_unseen", "place-3/unsolvable", solvable=False)
    write_game(tmp_path, "valid_unseen", "pick_and_place_with_movable_recep-3/trial")
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    for env in (ALFWorld(), ALFWorld(str(tmp_path / "json_2.1.1"))):
        assert env.tasks("test") == sorted(f"{goal}-3/trial" for goal in GOALS)
        assert env.tasks("validation") == sorted(f"{goal}-2/trial" for goal in GOALS)
    assert env.resolve_task(" Place-3/Trial/") == "place-3/trial"
    with pytest.raises(ValueError, match="no game 'place'"):
        env.resolve_task("place")


def test_a_packed_file_may_have_a_mark_crlf_and_blank_lines(env, tmp_path):
    packed = ALFWorld(write_packed(tmp_path, f"\ufeff{json.dumps(ROW)}\r\n\r\n"))
    assert packed.reset(ROW["id"], 0) == env.reset(ROW["id"], 0) and packed.snapshot() == env.snapshot()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no games"),
        ("{", "line 1"),
        ("[" * 100_000, "line 1"),
        ('\n{"id": 1}', "line 2: a game is a JSON object"),
        (f"{json.dumps(ROW)}\n" * 2, "a second game"),
        (" " * 4_000_001, "a line may hold"),
        (json.dumps(ROW | {"pddl_problem": "(define)"}), "lacks"),
        (json.dumps(ROW | {"pddl_problem": problem(f"(isSliced ?o) {GOALS['place']}")}), "six types"),
    ],
    ids=range(8),
)
def test_a_bad_packed_file_is_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        ALFWorld(write_packed(tmp_path, text)).reset(ROW["id"], 0)


def test_an_unknown_wording_and_missing_data_are_refused(tmp_path, monkeypatch):
    write_game(tmp_path, "train", ROW["id"], grammar=grammar().replace("put {o}", "drop {o}"))
    with pytest.raises(UsageError, match=r"game\.tw-pddl: its grammar words"):
        ALFWorld(str(tmp_path))
    monkeypatch.delenv("ALFWORLD_DATA", raising=False)
    with pytest.raises(ValueError, match="ALFWORLD_DATA"):
        ALFWorld()


@pytest.mark.parametrize("recipe", ["alfworld-cpu", "compare-alfworld-cpu"])
def test_a_recipe_searches_splices_and_evaluates(recipe, scripted, tmp_path, monkeypatch):
    """The actor follows one plan, which wins only `place`, and now and then goes to a shelf that is not there."""
    plan = f"{MUG}; {SHELVE}".split("; ")

    def actor(request):
        done = sum(message.content.startswith("You ") for message in request.messages if message.role == "user")
        if (request.temperature and request.seed % 4 == 0) or done >= len(plan):
            return "Action: go to shelf 9"
        return f"Action: {plan[done]}"

    scripted.policy = actor
    monkeypatch.setenv("ALFWORLD_DATA", write_download(tmp_path / "games"))
    given = ("--config", ROOT / f"configs/{recipe}.toml", "--model", "m", "--json")
    given += (*sets(envs__alfworld__generated=0, warm_start__demonstrations=0),)
    assert agentr("build-trees", *given, "--out", tmp_path / "run").json["solved_tasks"] == 1
    spliced = agentr("splice", tmp_path / "run", "--json")
    rows = rows_of(tmp_path / "run/iter-01/samples.jsonl")
    assert spliced.json["grafts"] == sum("ending_from" in row for row in rows)
    guided = {row["task"] for row in rows if "guide" in row} - {"place-1/trial"}
    relabelled = {row["task"].partition("#")[2] for row in rows if "relabelled_from" in row}
    grafts = {row["task"].partition("#")[2] for row in rows if "ending_from" in row}
    if recipe == "alfworld-cpu":
        assert not relabelled  # its splice.max_good is 0
    else:
        assert len(grafts) > 1 and relabelled == {"a-mug-shelf", *grafts}
        assert max(Counter(row["relabelled_from"] for row in rows if "relabelled_from" in row).values()) == 2
    for command in (("report",), ("show",), ("export", "--to", tmp_path / "data"), ("audit",)):
        assert agentr(command[0], tmp_path / "run", *command[1:]).exit_code == 0
    assert len(guided) == (5 if recipe == "alfworld-cpu" else 0)
    assert agentr("eval", *given).json["score"] == pytest.approx(1 / 6, abs=0.001)
