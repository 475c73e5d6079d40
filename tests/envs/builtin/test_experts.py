"""Each expert is asked in many wrong states, and its answer is played out."""

import random
from statistics import fmean

import pytest

from agentr.envs.builtin.games.bandit import Bandit
from agentr.envs.builtin.games.boards import MOVES
from agentr.envs.builtin.games.frozenlake import FrozenLake
from agentr.envs.builtin.sciworld.env import ScienceWorld
from agentr.errors import UsageError
from tests.envs.builtin.test_games_grids import CERTAIN
from tests.envs.builtin.webshop_catalogue import write_catalogue
from tests.support import ROOT

REAL_SHOP = ROOT.parent / "shared/data/webshop"


def play(env, actions):
    return [env.step(action) for action in actions]


def can_be_solved(board, moves):
    """By trying every move, with none of the expert's pruning."""
    reached = {board}
    for _ in range(moves):
        reached |= {each.moved(move) for each in reached if not (each.lost or each.solved) for move in MOVES}
    return any(each.solved for each in reached)


@pytest.mark.parametrize(("game", "options"), CERTAIN)
def test_a_grid_expert_wins_from_every_state_that_can_be_won(game, options):
    env, lost = game(**options), 0
    for seed in range(60):
        rng = random.Random(seed)
        env.reset(str(seed), seed)
        play(env, rng.choices([*MOVES, "dance"], k=rng.randint(1, 10)))
        board, measures = env._board, env.measures()
        plan = env.expert()
        assert (env._board, env.measures()) == (board, measures)
        assert (plan is not None) == can_be_solved(board, 10 - int(measures["actions"]))
        if plan is None:
            lost += 1
        else:
            assert all(step.valid for step in play(env, plan)) and env.outcome() == 1 and env.expert() == []
    assert 0 < lost < 60


def test_on_slippery_ice_the_expert_neither_foresees_nor_uses_up_the_slips():
    asked, unasked, wins, blind = FrozenLake(), FrozenLake(), [], []
    for task in map(str, range(150)):
        first_plans = set()
        for seed in range(3):
            asked.reset(task, seed)
            first_plans.add(tuple(asked.expert()))
        assert len(first_plans) == 1
        rng = random.Random(task)
        wrong = rng.choices(list(MOVES), k=2)
        for env in (asked, unasked):
            env.reset(task, 7)
            play(env, wrong)
        while plan := asked.expert():
            assert asked.step(plan[0]) == unasked.step(plan[0])
        wins.append(asked.outcome())
        unasked.reset(task, 7)
        play(unasked, wrong + rng.choices(list(MOVES), k=8))
        blind.append(unasked.outcome())
    assert fmean(wins) > fmean(blind) + 0.1


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"safe_payoff": 0.9}])
def test_the_bandits_expert_pulls_the_better_arm(options):
    env = Bandit(**options)
    for task in ("train-0", "train-2", "test-1"):
        arms = env.reset(task, 0).removeprefix("Arms: ").split(", ")
        env.step("neither")
        (better,) = env.expert()
        assert env.step(better).done and env.outcome() == 1 and env.expert() == []
        env.reset(task, 0)
        env.step(next(arm for arm in arms if arm != better))
        assert env.expert() is None


@pytest.mark.parametrize("real", [False, True])
def test_the_shops_expert_earns_what_the_demonstration_does_from_any_page(real, tmp_path):
    pytest.importorskip("Stemmer")
    pytest.importorskip("rapidfuzz")
    from agentr.envs.builtin.webshop.env import WebShop

    if real and not REAL_SHOP.exists():
        pytest.skip("the WebShop catalogue is absent")
    env, pages, shortcuts = WebShop(REAL_SHOP if real else write_catalogue(tmp_path)), set(), 0
    for seed in range(300):
        rng = random.Random(seed)
        task = rng.choice(env.tasks("train"))
        text = env.reset(task, 0)
        shown = env.demonstration()
        wanted = play(env, shown)[-1].reward
        env.reset(task, 0)
        for action in rng.choice([shown[: rng.randrange(len(shown))], env.wrong_actions()]):
            text = env.step(action).observation
        for _ in range(rng.randint(0, 4)):
            text = env.step(f"click[{rng.choice([x for x in text.split(' [SEP] ') if x != 'Buy Now'])}]").observation
        page, plan = env._page, env.expert()
        assert env._page == page and len(plan) <= len(shown)
        pages.add(type(page).__name__)
        shortcuts += len(plan) < len(shown)
        for left in range(len(plan), 0, -1):  # asked again at each step, it gets no further from the end
            again = env.expert()
            assert len(again) <= left
            if (step := env.step(again[0])).done:
                break
        assert step.done and step.reward >= wanted and env.expert() == []
    assert pages == {"StartPage", "Results", "Item", "Details"} and shortcuts > 30
    env.reset(task, 0)
    assert play(env, [*env.wrong_actions(), "click[Buy Now]"])[-1].done and env.expert() is None


@pytest.fixture(scope="module")
def world():
    try:
        env = ScienceWorld()
    except UsageError as missing:
        pytest.skip(str(missing))
    yield env
    env.close()


@pytest.mark.parametrize("task", ["find-non-living-thing:3", "lifespan-longest-lived:1", "power-component:0"])
def test_scienceworlds_expert_finds_its_way_back_to_the_gold_path(task, world):
    world.reset(task, 0)
    gold = world.demonstration()
    for seed in range(3):
        rng = random.Random(seed)
        world.reset(task, 0)
        history = [*gold[: rng.randrange(len(gold) - 1)], "read air"]
        play(world, history)
        for _ in range(seed):  # into other rooms
            doors = [line for line in world.step("look around").observation.splitlines() if "A door to the" in line]
            room = rng.choice(doors).split("A door to the ")[1].split(" (")[0]
            history += ["look around", f"open door to {room}", f"go to {room}"]
            assert play(world, history[-2:])[-1].valid
        outcome, plan = world.outcome(), world.expert()
        assert world.outcome() == outcome
        steps = play(world, plan[:1])
        assert world.expert() == plan[1:]
        steps += play(world, plan[1:])
        assert steps[-1].done and world.outcome() == 1 and all(step.valid for step in steps) and world.expert() == []
        world.reset(task, 0)
        assert play(world, history + plan)[len(history) :] == steps  # as if it had never been asked


def test_scienceworlds_expert_leaves_a_menu_and_knows_a_failed_task(world):
    world.reset("find-living-thing:225", 0)
    assert world.step("look at wood cup").observation.startswith("Ambiguous")
    assert play(world, world.expert())[-1].done and world.outcome() == 1
    world.reset("find-living-thing:225", 0)
    assert world.step("focus on air").done and world.expert() is None
