"""The solver's labels for TextCraft's steps."""

import random

import pytest

from agentr.chat.turns import Turn
from agentr.envs.builtin.textcraft.env import TextCraft
from agentr.envs.labels import step_labeller
from agentr.envs.registry import EnvSpec, load_env
from agentr.errors import ReplayMismatch
from tests.worlds import Lamp


def labelled(level, goal, actions):
    env, turns = TextCraft(level), []
    env.reset(goal, 0)
    for action in actions:
        step = env.step(action)
        turns.append(Turn(action, action, step.observation, valid=step.valid))
    return step_labeller(EnvSpec("textcraft", TextCraft, {"level": level}))(goal, turns)


OAK, BIRCH = (f"craft 4 {wood} planks using 1 {wood} logs" for wood in ("oak", "birch"))
EPISODES = {
    ("easy", "blackstone stairs"): [
        ("get 1 birch logs", "useless"),  # a distractor's ingredient
        (BIRCH, "useless"),
        ("get 0 blackstone", "useless"),
        ("get 4 blackstone", "useful"),  # part of the amount
        ("craft 4 blackstone stairs using 6 blackstone", "refused"),
        ("inventory", "useless"),
        ("get 2 blackstone", "useful"),
        ("get 6 blackstone", "useless"),  # there is enough
        ("craft 4 blackstone stairs using 6 blackstone", "useful"),
    ],
    ("easy", "crafting table"): [
        ("get 1 oak logs", "useless"),  # planks can be fetched here
        ("get 4 planks", "useful"),
        (OAK, "useless"),
    ],
    ("standard", "crafting table"): [
        ("get 1 birch logs", "useful"),  # not the solver's own choice of wood
        ("get 1 oak logs", "useless"),
        (BIRCH, "useful"),
        (OAK, "useless"),
        ("craft 4 stick using 2 birch planks", "useless"),
        ("craft 1 crafting table using 4 oak planks", "useful"),
    ],
    ("standard", "stick"): [("get 1 oak logs", "useful"), (OAK, "useful"), ("get 2 bamboo", "useless")],
}


@pytest.mark.parametrize("level, goal", EPISODES)
def test_steps_are_told_apart(level, goal):
    actions, labels = zip(*EPISODES[level, goal], strict=True)
    assert labelled(level, goal, actions) == list(labels)


@pytest.mark.parametrize("level", ["easy", "standard"])
def test_every_plan_is_useful_and_fetching_after_it_is_stocked_is_not(level):
    env, rng = TextCraft(level), random.Random(0)
    for goal in (goal for split in ("train", "validation", "test") for goal in env.tasks(split)):
        env.reset(goal, 0)
        *plan, last = env.demonstration()
        again = rng.choice([action for action in plan if action.startswith("get")])
        *labels, surplus, final = labelled(level, goal, [*plan, again, last])
        assert (surplus, final) == ("useless", "useful"), goal
        # The solver makes sticks of bamboo even where spare planks would do.
        assert all(label == "useful" or action.endswith(" bamboo") for action, label in zip(plan, labels, strict=True))


def test_turns_that_never_reach_the_game_and_turns_that_cannot_be_its_own():
    labeller = step_labeller(load_env("textcraft"))
    turns = [Turn("Hm.", None, "No action found.", valid=False), Turn("", "wait", "ok.", reflection=True)]
    assert labeller("stick", turns) == ["refused", "reflection"]
    with pytest.raises(ReplayMismatch):
        labeller("stick", [Turn("", "get 2 bamboo", "Got 3 bamboo")])
    assert step_labeller(EnvSpec("lamp", Lamp, {})) is None
