import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from agentr.chat.grammar import DEFAULT_GRAMMAR, scripted_reply
from agentr.envs.builtin.textcraft.env import TextCraft
from agentr.envs.builtin.textcraft.recipes import load_rules, read_recipe_files, recipe_folder
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import load_env
from agentr.errors import UsageError

ROOT = Path(__file__).resolve().parents[3]
DATA = ROOT.parent / "shared" / "data"
recorded = pytest.mark.skipif(not DATA.is_dir(), reason="the recordings from AgentGym are not here")
both_levels = pytest.mark.parametrize("level", ["standard", "easy"])
SPLITS = ("train", "validation", "test")


def every_goal(env):
    return [goal for split in SPLITS for goal in env.tasks(split)]


def commands(prompt):
    return prompt.splitlines()[1:-2]


def pieces(command):
    return command.split(" using ")[1].split(", ")


def output(command):
    return command.split(" using ")[0].split(" ", 2)[2]


@recorded
def test_recorded_episodes_match_byte_for_byte():
    env, compared = TextCraft(), 0
    for episode in map(json.loads, (DATA / "textcraft-golden.jsonl").read_text().splitlines()):
        prompt = env.reset(f"textcraft_{episode['data_idx']}", 0)
        assert prompt.splitlines()[-1] == episode["first_observation"].splitlines()[-1]
        needed = set(commands(prompt)) - set(env.wrong_actions()[:-1])
        assert needed and needed <= set(commands(episode["first_observation"]))
        for step in episode["steps"]:
            assert env.step(step["action"])[:3] == (step["observation"], step["reward"], step["done"])
            compared += 1
    assert compared > 200


@recorded
def test_goals_have_the_recorded_order_and_depths():
    rules = load_rules()
    rows = json.loads((DATA / "textcraft-goals-sorted-order.json").read_text())
    ours = [("minecraft:" + goal.replace(" ", "_"), rules.depth[goal]) for goal in rules.goals]
    assert ours == [(row["goal"], row["depth"]) for row in rows]


@recorded
def test_the_authors_test_ids_are_the_test_split():
    env = TextCraft()
    rows = json.loads((DATA / "agent-r-ids" / "textcraft_test.json").read_text())
    assert {env.resolve_task(row["item_id"]) for row in rows} == set(env.tasks("test"))


def test_the_rules_have_the_known_sizes():
    rules = load_rules()
    assert (sum(map(len, rules.recipes.values())), len(rules.raw), len(rules.members)) == (613, 132, 23)
    assert Counter(rules.depth[goal] for goal in rules.goals) == {1: 125, 2: 291, 3: 117, 4: 11}
    assert Counter(rules.depth[goal] for goal in TextCraft().tasks("test")) == {1: 31, 2: 41, 3: 25, 4: 3}
    assert "textcraft" not in sys.modules


@both_levels
def test_splits_are_disjoint_and_hold_every_goal(level):
    env, most = TextCraft(level), 2 if level == "easy" else 9
    expected = [goal for goal, known in load_rules().recipes.items() if any(len(r.ingredients) <= most for r in known)]
    assert sorted(every_goal(env)) == sorted(expected)
    assert (len(env.tasks("validation")), len(env.tasks("test"))) == (50, 100)


@both_levels
@pytest.mark.parametrize(("depth", "kept"), [(2, {2}), ([1, 3], {1, 3})])
def test_depth_filters_every_split_without_moving_goals(level, depth, kept):
    for split in SPLITS:
        expected = [goal for goal in TextCraft(level).tasks(split) if load_rules().depth[goal] in kept]
        assert TextCraft(level, depth).tasks(split) == expected != []


@both_levels
def test_every_goal_is_solved_after_its_wrong_actions_are_refused(level):
    env = TextCraft(level)
    for goal in every_goal(env):
        prompt = env.reset(goal, 0)
        assert env.wrong_actions() and set(env.wrong_actions()) <= set(commands(prompt))
        assert not any(env.step(action).valid for action in [*env.wrong_actions(), f"get 1 {goal}"])
        steps = [env.step(action) for action in env.demonstration()]
        assert [step[1:] for step in steps] == [(0, False, True)] * (len(steps) - 1) + [(1, True, True)]
        assert len(steps) <= env.max_turns
        crafted = {output(action) for action in env.demonstration() if action.startswith("craft")}
        assert crafted <= set(map(output, commands(prompt)))


def test_on_the_easy_level_every_shown_recipe_works_as_shown():
    env = TextCraft("easy")
    for goal in every_goal(env):
        shown = commands(env.reset(goal, 0))
        assert len(set(map(output, shown))) == len(shown) == 3
        for command in shown:
            env.reset(goal, 0)
            assert all(env.step(f"get {piece}").valid for piece in pieces(command))
            assert env.step(command)[2:] == (output(command) == goal, True)
            assert not any(load_rules().serves_as(goal, piece.split(" ", 1)[1]) for piece in pieces(command))


def test_the_goal_s_recipe_has_no_fixed_place():
    env = TextCraft("easy")
    places = Counter(commands(env.reset(goal, 0)).index(env.demonstration()[-1]) for goal in every_goal(env))
    assert min(places[place] for place in range(3)) > places.total() / 4


def test_an_episode_by_hand():
    env = TextCraft()
    env.reset("stick", 0)
    for action, observation, valid in [
        ("inventory", "Inventory: You are not carrying anything.", True),
        ("get 2 planks", "Could not find planks", False),
        ("get 01 oak_logs", "Got 1 oak_logs", True),
        ("craft oak planks using oak logs", "Wrong item format: oak logs", False),
        ("craft oak planks using 1 oak logs", "Crafted 4 minecraft:oak_planks", True),
        ("craft 4 stick using 2 planks", "Could not find enough items to craft minecraft:stick", False),
        ("craft 4 planks using 1 coal", "Could not find enough items to craft None", False),
        ("inventory", "Inventory: [oak planks] (4) ", True),
        ("dance", "Could not execute dance", False),
    ]:
        assert env.step(action) == (observation, 0, False, valid)
    assert not env.step("craft 8 stick using 4 oak planks").valid
    assert not env.step(f"get {'9' * 5000} coal").valid
    assert env.step("craft 4 stick using 2 oak planks") == ("Crafted 4 minecraft:stick", 1, True, True)
    assert env.step("craft 4 stick using 2 oak planks").reward == 0


@pytest.mark.parametrize("task", ["Acacia_Planks", " ACACIA  planks\r", "minecraft:acacia_planks", "textcraft_0", "0"])
def test_spellings_of_a_task(task):
    assert TextCraft().resolve_task(task) == "acacia planks"


@pytest.mark.parametrize(
    ("level", "task", "message"),
    [
        ("standard", "oak plank", "'oak planks'"),
        ("standard", "textcraft_544", "0 to 543"),
        ("easy", "cake", "standard"),
    ],
)
def test_unknown_tasks_are_explained(level, task, message):
    with pytest.raises(ValueError, match=message):
        TextCraft(level).resolve_task(task)


@pytest.mark.parametrize("options", [{"level": "hard"}, {"depth": 5}, {"depth": []}, {"depth": "x"}, {"depth": True}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        TextCraft(**options)


def test_changed_recipe_files_are_refused(tmp_path):
    folder = shutil.copytree(recipe_folder(), tmp_path / "recipes")
    assert len(read_recipe_files(folder)) == 860
    stick = folder / "stick.json"
    stick.write_text(stick.read_text().replace("4", "5"))
    with pytest.raises(UsageError, match=r"textcraft==0\.0\.3"):
        read_recipe_files(folder)


def test_processes_with_other_hash_seeds_see_the_same_text():
    script = """
from agentr.envs.builtin.textcraft.env import TextCraft
for env in TextCraft(), TextCraft("easy"):
    for goal in env.tasks("train") + env.tasks("validation") + env.tasks("test"):
        print(env.reset(goal, 0), env.wrong_actions(), [env.step(a) for a in [*env.demonstration(), "inventory"]])
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first.count(b"Goal: craft") > 900
    assert first.splitlines() == second.splitlines()


def test_interleaved_instances_leave_each_other_and_the_global_generator_alone():
    def play(goal):
        env = TextCraft()
        yield env.reset(goal, 0)
        for action in env.demonstration():
            yield env.step(action), env.step("inventory")

    state = random.getstate()
    alone = list(zip(list(play("lantern")), list(play("torch")), strict=False))
    assert list(zip(play("lantern"), play("torch"), strict=False)) == alone
    assert random.getstate() == state


def test_it_plays_and_replays_through_the_pool():
    async def play():
        async with EnvPool(load_env("textcraft", {"level": "easy"})) as pool:
            episode = await Episode.start(pool, await pool.resolve("Crafting_Table"), 0)
            for action in await episode.solution():
                episode = episode.at(episode.turns)
                await episode.act(action)
            return [turn.action for turn in episode.turns], episode.outcome

    assert asyncio.run(play()) == (["get 4 planks", "craft 1 crafting table using 4 planks"], 1)


@pytest.mark.parametrize("options", [{"level": "easy"}, {}, {"thoughts": True}])
def test_the_expert_finishes_every_goal_after_stray_steps(options):
    env, draw = TextCraft(**options), random.Random(0)
    for task in [*env.tasks("train"), *env.tasks("validation"), *env.tasks("test")]:
        env.reset(task, 0)
        begun = [scripted_reply(DEFAULT_GRAMMAR, item).action for item in env.demonstration()][:-1]
        for action in draw.choices([*begun, *env.wrong_actions()[:-1], "get 3 bamboo"], k=4):
            env.step(action)
        played = [env.step(scripted_reply(DEFAULT_GRAMMAR, item).action) for item in env.expert()]
        assert all(step.valid for step in played) and played[-1].done, task


def test_each_thought_walks_down_from_the_goal_and_says_what_is_held():
    env = TextCraft(thoughts=True)
    env.reset("oak button", 0)
    assert env.demonstration() == [
        "Thought: oak button using 1 oak planks (have 0, short). oak planks using 1 oak logs (short).\n"
        "Action: get 64 oak logs",
        "Thought: oak button using 1 oak planks (have 0, short). oak planks using 1 oak logs (ok).\n"
        "Action: craft 4 oak planks using 1 oak logs",
        "Thought: oak button using 1 oak planks (have 4, ok).\nAction: craft 1 oak button using 1 oak planks",
    ]


def test_variants_pose_only_training_goals_and_leave_the_other_prompts_alone():
    plain, varied = TextCraft(), TextCraft(variants=3)
    tasks = varied.tasks("train")
    assert len(set(tasks)) == 3 * len(plain.tasks("train")) and varied.tasks("test") == plain.tasks("test")
    assert {task.partition(" #")[0] for task in tasks} == set(plain.tasks("train"))
    assert varied.reset("oak door", 0) == plain.reset("oak door", 0) != varied.reset("Oak_Door #2", 0)
    assert varied.reset("oak door #2", 0).endswith("Goal: craft oak door.")
