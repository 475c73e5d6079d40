"""Against recordings of AgentGym's server, with its Lucene index, on the 1,000-product catalogue."""

import json
import re
from pathlib import Path

import pytest

pytest.importorskip("Stemmer")
pytest.importorskip("rapidfuzz")

from agentr.envs.builtin.webshop.catalogue import load_catalogue
from agentr.envs.builtin.webshop.env import WebShop

DATA = Path(__file__).resolve().parents[4] / "shared" / "data" / "webshop"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the WebShop catalogue and recordings are not here")


def rows(name):
    return [json.loads(line) for line in (DATA / name).read_bytes().splitlines()]


def has_one_price(goal):
    return " to " not in goal.product.price_tag


def test_goals_come_in_the_recorded_order():
    goals, recorded = load_catalogue(DATA).goals, rows("goals-agentgym-order.jsonl")
    assert len(goals) == len(recorded) == 6910
    for index, row in enumerate(recorded):
        goal = goals[index]
        assert (goal.product.asin, goal.options) == (row["asin"], row["goal_options"])
        assert goal.cap == row["price_upper"] if has_one_price(goal) else goal.cap > goal.product.price


def test_recorded_episodes_match():
    env, compared = WebShop(DATA), 0
    for episode in rows("golden.jsonl"):
        goal, cap = load_catalogue(DATA).goals[episode["session_id"]], episode["goal"]["price_upper"]

        def with_recorded_cap(text, goal=goal, cap=cap):
            return text if has_one_price(goal) else re.sub(r"(?<=lower than )[\d.]+", f"{cap:.2f}", text, count=1)

        assert with_recorded_cap(env.reset(str(episode["session_id"]), 0)) == episode["first_observation"]
        for recorded in episode["steps"]:
            step = env.step(recorded["action"])
            assert (step.reward, step.done) == (recorded["reward"], recorded["done"])
            if recorded["observation"].startswith("Thank you"):
                assert step.observation.partition("Purchased")[2] in recorded["observation"]
                assert "score" not in step.observation
            else:
                assert with_recorded_cap(step.observation) == recorded["observation"]
            compared += 1
    assert compared > 50


def test_search_agrees_with_lucene():
    index, queries = load_catalogue(DATA).index, rows("lucene-top50.jsonl")
    pairs = [([hit.asin for hit in index.search(row["query"])], [asin for asin, _ in row["hits"]]) for row in queries]
    assert len(pairs) == 200
    assert sum(ours[0] == theirs[0] for ours, theirs in pairs) == 200
    assert sum(ours[:10] == theirs[:10] for ours, theirs in pairs) >= 198


def test_the_right_purchase_falls_short_as_often_as_in_the_original():
    shop = load_catalogue(DATA)
    goals = map(shop.goals.__getitem__, range(len(shop.goals)))
    assert sum(shop.scorer.reward(goal, goal.product, goal.options.values()) < 1 for goal in goals) == 458


def test_the_authors_test_ids_are_the_test_split_and_can_be_demonstrated():
    env = WebShop(DATA)
    listed = json.loads((DATA.parent / "agent-r-ids" / "webshop_test.json").read_text())
    assert env.tasks("test") == [env.resolve_task(row["item_id"]) for row in listed]
    rewards = []
    for task in env.tasks("test"):
        env.reset(task, 0)
        steps = [env.step(action) for action in env.wrong_actions() + env.demonstration()]
        assert all(step.valid for step in steps) and steps[-1].done
        rewards.append(steps[-1].reward)
    assert rewards.count(1) == 188
