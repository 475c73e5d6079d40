"""Sokoban and FrozenLake: rules, rewards, caps, splits, demonstrations and planted mistakes."""

import random
from collections import Counter
from statistics import fmean

import pytest

from agentr.envs.builtin.games.boards import MOVES, shortest_solution
from agentr.envs.builtin.games.frozenlake import FrozenLake
from agentr.envs.builtin.games.lakes import Lake
from agentr.envs.builtin.games.rooms import Room
from agentr.envs.builtin.games.sokoban import Sokoban
from agentr.types import Step
from tests.support import REAL_MODEL

CERTAIN = [
    (Sokoban, {}),
    (Sokoban, {"level": "large"}),
    (Sokoban, {"level": "easy"}),
    (Sokoban, {"size": 7, "min_solution": 4, "max_solution": 5, "actions_per_turn": 2, "view": "coordinates"}),
    (FrozenLake, {"level": "easy"}),
    (FrozenLake, {"intended_chance": 1, "size": 6, "min_solution": 6}),
]


def drawn(rows, symbols):
    return frozenset((r, c) for r, row in enumerate(rows) for c, symbol in enumerate(row) if symbol in symbols)


def sokoban(*rows, **options):
    env = Sokoban(**{"view": "compact"} | options)
    env.reset("0", 0)
    [player] = drawn(rows, "PS")
    env._board = Room(len(rows), drawn(rows, "_OX√PS"), drawn(rows, "O√S"), drawn(rows, "X√"), player)
    return env


def lake(*rows, seed=0, **options):
    env = FrozenLake(**{"view": "compact"} | options)
    env.reset("0", seed)
    env._board = Lake(len(rows), drawn(rows, "O"), *drawn(rows, "G"), *drawn(rows, "P"))
    return env


def corridor(**options):
    return sokoban("######", "#PX_O#", "#____#", "######", "######", "######", **options)


def play(env, actions):
    return [env.step(action) for action in actions]


def test_the_solving_push_earns_10_9_and_later_actions_are_counted():
    env = corridor()
    first, last = play(env, ["right.", "Right || Left || Up"])
    assert first == Step("######\n#_PXO#\n#____#\n######\n######\n######", -0.1, False)
    assert last.observation.startswith("Solved.\n######\n#__P√#") and last[1:] == (10.9, True, True)
    assert env.outcome() == 1 and {"actions": 2, "actions_after_end": 2}.items() <= env.measures().items()


def test_a_box_earns_one_onto_a_target_and_loses_one_off_it():
    env = sokoban("#######", "#PXOO_#", "#_X___#", *["#######"] * 4)
    onto, across, off, stuck = play(env, ["Right"] * 4)
    assert [step.reward for step in (onto, across, off, stuck)] == [0.9, -0.1, -1.1, -0.1]
    assert "#__S√_#" in across.observation and env.outcome() == 0
    assert stuck.observation.startswith("Blocked.") and not stuck.valid


def test_one_box_cannot_push_another():
    env = sokoban("######", "#PXX_#", "#_OO_#", *["######"] * 3)
    assert not env.step("Right").valid and env.step("Right || Down").valid
    assert env.measures()["ineffective_actions"] == 2


def test_the_format_penalty_falls_once_a_turn_and_known_actions_still_run():
    env = corridor(format_penalty=0.5)
    assert env.step("jump || fly")[1:] == env.step("||")[1:] == (-0.5, False, False)
    mixed = env.step("jump || Right")
    assert mixed[1:] == (-0.6, False, False) and mixed.observation.startswith("Unknown action. Use Up, Down, Left or")
    assert {"actions": 1, "unknown_actions": 4}.items() <= env.measures().items()


def test_actions_over_either_cap_are_dropped_without_penalty_and_reported():
    env = corridor(actions_per_turn=2, max_actions=3)
    first, last = play(env, ["Down || Up || jump || Down", "Right || Right"])
    assert first.observation.startswith("Dropped 2 actions over the limit.\n") and first[1:] == (-0.2, False, True)
    assert last.observation.startswith("Dropped 1 action over the limit. Out of moves.") and last.done
    assert env.outcome() == 0 and env.measures()["dropped_actions"] == 3
    env.reset("0", 0)
    assert not any(env.measures().values())


def test_views():
    assert corridor(view=["words", "Coordinates"]).step("Down").observation == (
        "Box: 1 up, 1 right. Target: 1 up, 3 right. Walls: down, left.\n"
        "You: (2,1). Box: (1,2). Target: (1,4). Walls: (3,1) (3,2) (3,3) (3,4) (4,1) (4,2) (4,3) (4,4)."
    )
    env = lake("P_O", "___", "G__", view=["grid", "words", "coordinates"], intended_chance=1)
    assert env.step("Right").observation == (
        "_ P O\n_ _ _\nG _ _\nGoal: 2 down, 1 left. Holes: right. Edges: up.\nYou: (0,1). Goal: (2,0). Holes: (0,2)."
    )


def test_the_new_vocabulary_shows_the_same_rooms():
    usual, new = Sokoban(), Sokoban(symbols="new")
    assert new.reset("test-4", 0) == usual.reset("test-4", 0).translate(str.maketrans("#_OX√PS", "W.GBCA@"))
    assert "W wall, . floor, G target, B box, A you" in new.instructions


def test_a_hole_or_the_goal_ends_the_walk_and_the_edge_holds():
    env = lake("PO_", "G__", "___", intended_chance=1)
    assert env.step("Up") == Step("Blocked.\nPO_\nG__\n___", 0, False, False)
    assert env.step("Right || Left") == Step("You fell into a hole.\n_X_\nG__\n___", 0, True)
    assert env.outcome() == 0 and env.measures()["fell"] == 1
    env = lake("PO_", "G__", "___", intended_chance=1)
    assert env.step("Down") == Step("You reached the goal.\n_O_\n√__\n___", 1, True) and env.outcome() == 1


@pytest.mark.parametrize(("options", "intended"), [({}, 1 / 3), ({"intended_chance": 0.8}, 0.8)])
def test_slip_frequencies(options, intended):
    landed, slips = Counter(), 0
    for seed in range(3000):
        env = lake("___", "_P_", "__G", seed=seed, **options)
        landed[env.step("Up").observation.replace("\n", "").index("P")] += 1 / 3000
        slips += env.measures()["slips"] / 3000
    assert landed == pytest.approx({1: intended, 3: (1 - intended) / 2, 5: (1 - intended) / 2}, abs=0.025)
    assert slips == pytest.approx(1 - landed[1])


def test_the_ice_share():
    env = FrozenLake(size=6, ice=0.9)
    assert fmean(env.reset(str(task), 0).count("O") / 34 for task in range(300)) == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize(("game", "options"), CERTAIN)
def test_every_task_is_solved_by_its_demonstration_in_the_fewest_moves(game, options):
    env = game(**options)
    for task in env.tasks("train")[:200]:
        env.reset(task, 0)
        start = env._board
        steps = play(env, env.demonstration())
        moves = int(env.measures()["actions"])
        assert env.outcome() == 1 and len(steps) <= env.max_turns and all(step.valid for step in steps)
        assert options.get("min_solution", 1) <= moves <= options.get("max_solution", 10)
        assert shortest_solution(start, moves - 1) is None and not env.measures()["dropped_actions"]


@pytest.mark.parametrize(("game", "options"), [*CERTAIN, (FrozenLake, {})])
def test_splits_share_no_opening_and_the_seed_changes_none(game, options):
    env, state = game(**options), random.getstate()
    train, validation, test = (
        {env.reset(task, 0) for task in env.tasks(split)[:300]} for split in ("train", "validation", "test")
    )
    assert validation and test and not (train & validation or train & test or validation & test)
    assert len({env.reset("test-0", seed) for seed in range(9)}) == 1 and random.getstate() == state
    boards = [(env.reset(task, 0), env._board) for task in env.tasks("test")]
    assert len(set(boards)) == len(boards)


@pytest.mark.parametrize("game", [Sokoban, FrozenLake])
def test_no_single_move_does_well_on_the_easy_test_split(game):
    env, wins = game(level="easy"), Counter()
    for task in env.tasks("test"):
        for move in MOVES:
            env.reset(task, 0)
            play(env, [move] * env.max_turns)
            wins[move] += env.outcome()
    assert max(wins.values()) < 0.33 * len(env.tasks("test"))


def test_slippery_demonstrations_play_out_and_depend_only_on_what_was_seen():
    env, chosen, outcomes = FrozenLake(), {}, []
    for task in env.tasks("train")[:30]:
        for seed in range(12):
            seen = (env.reset(task, seed),)
            for action in env.demonstration():
                assert chosen.setdefault(seen, action) == action
                step = env.step(action)
                assert step.valid
                seen += (step.observation,)
            assert step.done and len(seen) <= 1 + env.max_turns
            outcomes.append(env.outcome())
    assert 0.35 < fmean(outcomes) < 0.8  # random play scores about 0.2, and foresight nearly 1


def test_a_slippery_demonstration_walks_away_from_a_hole_to_slip_onto_the_goal():
    env = lake("_O_", "_PG", "___", actions_per_turn=1)
    assert env.demonstration()[0] == "Down"


def test_format_demonstrations_are_random_legal_moves():
    env, moves, outcomes = FrozenLake(level="easy", demonstrate="format"), Counter(), []
    assert env.format_demonstrations and not FrozenLake().format_demonstrations
    for task in env.tasks("train")[:200]:
        env.reset(task, 0)
        moves.update(actions := env.demonstration())
        play(env, actions)
        outcomes.append(env.outcome())
    assert set(moves) == set(MOVES) and min(moves.values()) > moves.total() / 6 and fmean(outcomes) < 0.35


@pytest.mark.parametrize(("game", "options"), CERTAIN)
def test_planted_mistakes_do_not_help_and_leave_the_task_solvable(game, options):
    env, planted = game(**options), 0
    for task in env.tasks("train")[:30]:
        env.reset(task, 0)
        before = len(shortest_solution(env._board, 10))
        if wrong := env.wrong_actions():
            planted += 1
            assert len(wrong) == 2 and not any(step.done for step in play(env, wrong))
            after = shortest_solution(env._board, min(8, env.max_turns * env._actions_per_turn))
            assert len(after) >= before
    assert planted >= 8


def test_a_grid_is_a_token_a_cell():
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL, local_files_only=True)
    except OSError:
        pytest.skip("the tokenizer is not in the local cache")
    for env in (Sokoban(), Sokoban(symbols="new"), Sokoban(level="large", symbols="#_OX*PS"), FrozenLake()):
        for task in range(40):
            grid = env.reset(str(task), 0)
            assert [token.lstrip("Ġ") for token in tokenizer.tokenize(grid) if token != "Ċ"] == grid.split()


@pytest.mark.parametrize(
    ("game", "options", "named"),
    [
        (Sokoban, {"level": "hard"}, "standard, large, easy"),
        (Sokoban, {"size": 4}, "size must be a whole number from 5 to 10"),
        (Sokoban, {"boxes": True}, "boxes"),
        (Sokoban, {"symbols": "#######"}, "7 different"),
        (Sokoban, {"view": []}, "view"),
        (Sokoban, {"view": ["grid", "picture"]}, "picture"),
        (Sokoban, {"max_solution": 11}, "allow only 10 moves"),
        (Sokoban, {"level": "easy", "min_solution": 3}, "min_solution"),
        (Sokoban, {"boxes": 3, "max_solution": 2}, "too few different boards"),
        (FrozenLake, {"size": 3, "min_solution": 9}, "too few different boards"),
        (FrozenLake, {"ice": 80}, "ice"),
        (FrozenLake, {"intended_chance": "1/3"}, "intended_chance"),
        (FrozenLake, {"actions_per_turn": 0}, "actions_per_turn"),
        (FrozenLake, {"demonstrate": "all"}, "solution, format"),
    ],
)
def test_bad_options(game, options, named):
    with pytest.raises(ValueError, match=named):
        game(**options)
