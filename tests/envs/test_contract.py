"""One contract, over every environment."""

import asyncio
import pkgutil
import shutil
from contextlib import contextmanager
from importlib.util import find_spec

import pytest

from agentr.commands.check.transcripts import Script, record, record_elsewhere
from agentr.config import load_settings
from agentr.envs.contract import Hooks
from agentr.envs.episode import Episode
from agentr.envs.registry import BUILT_IN
from agentr.evaluation.mistakes import plant_mistakes
from agentr.runtime.environments import open_environments
from tests.envs.adapters import agentgym_servers, test_openenv
from tests.support import ROOT, VAULT, in_background

CASES = {}


def case(name):
    return lambda make: CASES.setdefault(name, contextmanager(make))


@case("textcraft")
def _(folder):
    yield "textcraft", {}, ["inventory"]


@case("textcraft easy")
def _(folder):
    yield "textcraft", {"level": "easy"}, ["inventory"]


@case("vault")
def _(folder):
    yield VAULT, {}, ["unlock"]


@case("ledger")
def _(folder):
    yield f"{ROOT}/envs/ledger.py:Ledger", {}, ['<tool_call>{"name": "look"}</tool_call>']


@case("webshop")
def _(folder):
    pytest.importorskip("Stemmer")
    from tests.envs.builtin.webshop_catalogue import write_catalogue

    yield "webshop", {"data": str(write_catalogue(folder))}, ["search[mug]"]


@case("alfworld")
def _(folder):
    from tests.envs.builtin.alfworld_games import write_download

    yield "alfworld", {"data": write_download(folder)}, ["look"]


@case("sciworld")
def _(folder):
    if not (find_spec("scienceworld") and shutil.which("java")):
        pytest.skip("needs Java and the sciworld extra")
    yield "sciworld", {"types": "lifespan-longest-lived", "jvms": 2}, ["look around"]


@case("qa")
def _(folder):
    from tests.envs.builtin.qa_questions import write_questions

    yield "qa", {"data": str(write_questions(folder))}, ['<tool_call>{"name": "look"}</tool_call>']


@case("bandit")
def _(folder):
    yield "bandit", {}, []


@case("sokoban")
def _(folder):
    yield "sokoban", {}, ["jump"]


@case("frozenlake")
def _(folder):
    yield "frozenlake", {"intended_chance": 1.0}, ["jump"]


@case("agentgym")
def _(folder):
    with agentgym_servers.serving(agentgym_servers.Counting()) as url:
        yield "agentgym", {"url": url}, ["get"] * 3


@case("gym")
def _(folder):
    yield "gym", {"make": f"{ROOT}/tests/envs/adapters/gym_games.py:Dice"}, ["roll", "roll"]


@case("openenv")
def _(folder):
    with in_background(test_openenv.serving(test_openenv.Echo())) as url:
        yield "openenv", {"url": url}, ["hello"]


def test_every_built_in_environment_has_a_case():
    """One that is not repeatable has tests of its own, since it need not keep this contract."""
    classes = {name: pkgutil.resolve_name(reference) for name, reference in BUILT_IN.items() if name not in CASES}
    assert [name for name, cls in classes.items() if getattr(cls, "repeatable", True)] == []


@pytest.mark.parametrize("name", CASES)
def test_contract(name, tmp_path):
    async def run(settings, harmless):
        async with open_environments(settings.environments) as pools:
            (pool,) = pools.values()
            train, test = await pool.tasks("train"), await pool.tasks("test")
            assert train and test and set(train).isdisjoint(test)
            assert await pool.resolve(test[0]) == test[0]
            scripts = []
            for task in (train[0], test[0]):
                episode = await Episode.start(pool, task, 5)
                solution = await episode.solution() if pool.offers(Hooks.demonstration) else []
                for action in solution or harmless:
                    assert not episode.done
                    await episode.act(action)
                solves = solution and not pool.traits.format_demonstrations
                assert episode.outcome > 0.5 if solves else 0 <= episode.outcome <= 1
                episode.close()
                if pool.offers(Hooks.wrong_actions) and pool.traits.max_turns != 1:
                    planted = episode.at([])
                    assert await plant_mistakes(planted) and len(planted.turns) == 2
                    planted.close()
                scripts.append(Script(task, 5, harmless + solution))
            alone = [(await record(pool, script))[0] for script in scripts]
            assert await record(pool, *scripts) == alone
            assert await record_elsewhere(settings, pool.name, scripts, hash_seed=7) == alone

    with CASES[name](tmp_path) as (reference, options, harmless):
        key = reference.rpartition(":")[2].lower()
        asyncio.run(run(load_settings(overrides={"env": reference, "envs": {key: options}}), harmless))
