"""The real games, where they are present. The unseen ones are only loaded and replayed."""

import random
from collections import Counter
from statistics import fmean

import pytest

from agentr.envs.builtin.alfworld.env import ALFWorld
from agentr.envs.builtin.alfworld.files import room_of
from agentr.envs.builtin.alfworld.generated import sentences
from agentr.envs.builtin.alfworld.library import open_library
from tests.support import ROOT, rows_of

DATA = (ROOT.parent / "shared/data/alfworld").resolve()
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs ALFWorld's games in ../shared/data/alfworld")


@pytest.fixture
def env():
    return ALFWorld(str(DATA), generated=0)


def blunder(env, task, rng, steps):
    """Take legal actions at random, which move things, close doors and treat the wrong object. False if they win."""
    game = open_library(DATA).game(task)
    for _ in range(steps):
        state, _ = before = env.snapshot()
        here = [receptacle for receptacle, place in game.places.items() if place == state.place]
        actions = [f"go to {receptacle}" for receptacle in rng.sample(list(game.places), 2)]
        for receptacle in here:
            things = [thing for thing in game.objects if ("inreceptacle", thing, receptacle) in state.facts]
            actions += [f"take {thing} from {receptacle}" for thing in things]
            actions += [f"open {receptacle}", f"close {receptacle}", f"put {state.held} in/on {receptacle}"]
            actions += [f"{verb} {state.held} with {receptacle}" for verb in ("clean", "heat", "cool")]
        for action in rng.sample(actions, len(actions)):
            env.restore(before)
            if (step := env.step(action)).valid:
                break
        if step.done:
            return False
    return True


def test_every_recorded_step_matches(env):
    episodes = rows_of(DATA / "golden.jsonl")
    assert sum(len(episode["steps"]) for episode in episodes) > 250
    for episode in episodes:
        assert env.reset(episode["id"], 0) == episode["first"]
        for action, observation, won in episode["steps"]:
            assert env.step(action) == (observation, won, won, observation != "Nothing happens.")


def test_every_game_loads_and_no_other_is_in_an_unseen_room(env):
    train, seen, unseen = map(env.tasks, ("train", "validation", "test"))
    assert (len(train), len(seen), len(unseen)) == (200, 140, 134)
    assert set(map(room_of, unseen)).isdisjoint(map(room_of, train + seen))
    assert all("Your task is to: " in env.reset(task, 0) for task in unseen)


@pytest.mark.parametrize(("wrong_steps", "share", "mean"), [(0, 1, 8), (10, 0.98, 10)])
def test_the_expert_wins_within_the_limit(env, wrong_steps, share, mean):
    lengths, lost = [], 0
    for task in env.tasks("train") + env.tasks("validation"):
        env.reset(task, 0)
        if blunder(env, task, random.Random(task), wrong_steps):
            if (plan := env.expert()) is None:
                game, held = open_library(DATA).game(task), env.snapshot()[0].held
                assert not any(("cancontain", kind, game.kinds[held]) in game.fixed for kind in game.kinds.values())
                lost += 1
                continue
            for index, action in enumerate(plan):
                assert index > 2 or env.expert() == plan[index:]
                step = env.step(action)
                assert step.valid or action.startswith("go to")  # a shared place cannot be foreseen
            assert step.done
            lengths.append(len(plan))
    within = sum(wrong_steps + length <= env.max_turns for length in lengths) / (len(lengths) + lost)
    print(f"{len(lengths)} games and {lost} lost, {within:.3f} won within the limit, in {fmean(lengths):.1f} turns")
    assert len(lengths) > 330 and within >= share and fmean(lengths) < mean


def test_the_expert_with_thoughts_wins_within_the_limit():
    env, won = ALFWorld(str(DATA), generated=0, thoughts=True), 0
    for task in env.tasks("train") + env.tasks("validation"):
        env.reset(task, 0)
        won += any(env.step(reply.rpartition("Action: ")[2]).done for reply in env.expert()[: env.max_turns])
    assert won >= 339


def test_generated_games_are_new_solvable_and_like_the_real_ones(env):
    library, tasks = open_library(DATA), [f"generated/{number}" for number in range(300)]
    rooms = {env.reset(task, 0).partition("Your task")[0] for task in tasks}
    assert len(rooms) > 280
    for task in tasks:
        env.reset(task, 0)
        steps = [env.step(action) for action in env.demonstration()]
        assert len(steps) <= 50 and [step.done for step in steps].index(True) == len(steps) - 1
    real, made = ([library.game(task) for task in each] for each in (env.tasks("train"), tasks))
    assert all(game.sentence in sentences(game.goal) for game in real)
    real_mix, made_mix = (Counter(game.goal[2:] for game in games) for games in (real, made))
    assert len(made_mix) == 6 and all(abs(made_mix[type] / 300 - real_mix[type] / 200) < 0.07 for type in real_mix)
