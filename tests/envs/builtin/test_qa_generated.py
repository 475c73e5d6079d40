"""The generated questions are as hard as they are meant to be."""

import asyncio
import re
from statistics import fmean

import pytest

from agentr.envs.builtin.qa.env import MultiHopQA
from agentr.envs.episode import Episode
from agentr.errors import UsageError
from tests.support import pool_of


def played(script, **options):
    """The measures of each test question, after the actions that `script(episode)` gives."""

    async def all_tasks():
        found = []
        async with pool_of(MultiHopQA, protocol="tags", passages=1, **options) as pool:
            for task in await pool.tasks("test"):
                episode = await Episode.start(pool, task, 0)
                for action in await script(episode):
                    await episode.act(action)
                episode.close()
                found.append(episode.measures | {"turns": len(episode.turns)})
        return {name: fmean(each[name] for each in found) for name in found[0]}

    return asyncio.run(all_tasks())


def demonstration(episode):
    return episode.solution()


def test_two_searches_find_every_answer_and_one_finds_none():
    two = played(demonstration, data="generated:two-hop", searches=2)
    assert (two["answer_retrieved"], two["exact_match"], two["turns"]) == (1, 1, 3)
    assert played(demonstration, data="generated:two-hop", searches=1)["answer_retrieved"] == 0
    assert played(demonstration, data="Generated:Two_Hop", baseline="naive-rag")["answer_retrieved"] == 0


def test_a_blind_lookup_is_rewarded_for_its_search_far_more_often_than_for_its_answer():
    blind = played(demonstration, data="generated:lookup", searches=1)
    assert blind["tool_execution"] == 1 and 0.15 < blind["answer_retrieved"] < 0.35 and blind["exact_match"] < 0.04
    assert played(demonstration, data="generated:lookup", baseline="naive-rag")["answer_retrieved"] < 0.35
    assert MultiHopQA("generated:lookup").format_demonstrations


def test_the_right_name_retrieves_the_answer_of_a_lookup():
    env = MultiHopQA("generated:lookup", passages=1)
    for task in env.tasks("test"):
        kind, name = re.search(r"is the (\w+) of (\w+)\?", asyncio.run(env.reset(task, 0))).groups()
        assert f"{kind} {env._question.answers[0]}" in asyncio.run(env.search(name))


def test_the_kinds_can_be_pooled_and_an_unknown_one_is_refused():
    env = MultiHopQA(["generated:lookup", "generated:two-hop"])
    titles = [passage.title for passage in env._dataset.passages]
    assert (len(env.tasks("train")), len(env.tasks("test"))) == (2000, 400) and len(set(titles)) == len(titles)
    with pytest.raises(UsageError, match="generated:two-hop or generated:lookup"):
        MultiHopQA("generated:three-hop")
