"""The BFCL example against the real bfcl-eval package. scripts/test.sh installs it."""

import asyncio
from importlib.util import find_spec

import pytest

from agentr.chat.messages import Call
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import load_env
from agentr.envs.tools.grammar import call_action, read_action
from tests.support import ROOT, agentr

BFCL = f"{ROOT}/envs/bfcl.py:BFCL"
pytestmark = pytest.mark.skipif(find_spec("bfcl_eval") is None, reason="needs: pip install --no-deps bfcl-eval")


@pytest.fixture(scope="module")
def env():
    return load_env(BFCL).cls()


def outcome(env, task, actions):
    env.reset(task, 0)
    return next(step.reward for step in map(env.step, actions) if step.done)


def test_all_800_gold_answers_pass():
    async def play():
        async with EnvPool(load_env(BFCL)) as pool:
            splits = [await pool.tasks(split) for split in ("train", "validation", "test")]
            solved = 0
            for task in (task for tasks in splits for task in tasks):
                episode = await Episode.start(pool, task, 0)
                turns = [await episode.act(action) for action in await episode.solution()]
                solved += episode.outcome == 1 and episode.done and all(turn.valid for turn in turns)
                episode.close()
            return splits, solved

    splits, solved = asyncio.run(play())
    assert (list(map(len, splits)), solved) == ([560, 80, 160], 800)
    scenarios = [{task.rpartition("_")[2] for task in tasks} for tasks in splits]
    assert sum(map(len, scenarios)) == len(set.union(*scenarios))


def test_an_answer_that_lacks_a_call_is_judged_as_by_bfcls_own_checker(env):
    from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker import multi_turn_checker

    verdicts = []
    for task in list(env.all_tasks)[::13]:
        env.reset(task, 0)
        actions, gold = env.demonstration(), env.task["gold"]
        calls = [index for index, action in enumerate(actions) if isinstance(read_action(action)[1], list)]
        places = [(turn, index) for turn, sources in enumerate(gold) for index in range(len(sources))]
        for missing, place in zip(calls, places, strict=True):
            made = [
                [[s] for index, s in enumerate(sources) if (turn, index) != place] for turn, sources in enumerate(gold)
            ]
            theirs = multi_turn_checker(made, gold, env.task, "", f"model{missing}")["valid"]
            assert outcome(env, task, actions[:missing] + actions[missing + 1 :]) == theirs, (task, place)
            verdicts.append(theirs)
    assert len(verdicts) > 200 and not all(verdicts)


def calling(env, name, **arguments):
    return env.step(call_action(Call(name, arguments)))


def test_a_withheld_tool_is_not_named_until_the_user_gives_it(env):
    env.reset("multi_turn_miss_func_0", 0)
    assert "sort" not in [schema["function"]["name"] for schema in env.reply_grammar.schemas]
    refusal = calling(env, "order").observation
    assert "grep" in refusal and "sort" not in refusal
    said = [env.step(action).observation for action in env.demonstration()]
    assert any('"name": "sort"' in text for text in said) and env.measures() == {"turns_passed": 1}


def test_one_episode_leaves_nothing_to_the_next(env):
    def play():
        env.reset("multi_turn_base_0", 0)
        calling(env, "authenticate_twitter", username="analyst_pro", password=env.world.apis["TwitterAPI"].password)
        posted = calling(env, "post_tweet", content="Hello").observation
        assert calling(env, "mention", tweet_id=3, mentioned_usernames=["@ada"]).valid
        return posted

    assert play() == play()


def test_a_huge_precision_is_refused_and_endless_calls_end_the_episode(env):
    env.reset(next(id for id, task in env.all_tasks.items() if "MathAPI" in task["involved_classes"]), 0)
    steps = [calling(env, "square_root", number=2, precision=10**9) for _ in range(21)]
    assert "at most 1000" in steps[0].observation and not steps[0].valid
    assert [step.done for step in steps] == [False] * 20 + [True]


def test_check_finds_no_fault():
    assert agentr("check", "--env", BFCL).exit_code == 0
