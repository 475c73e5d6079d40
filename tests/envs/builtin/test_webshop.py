import asyncio
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("Stemmer")
pytest.importorskip("rapidfuzz")

from agentr.envs.builtin.webshop.catalogue import load_catalogue
from agentr.envs.builtin.webshop.env import WebShop
from agentr.envs.builtin.webshop.goals import Goal
from agentr.envs.builtin.webshop.index import analyse
from agentr.envs.builtin.webshop.reward import PurchaseScorer
from agentr.envs.builtin.webshop.words import COLOURS, approximate_nouns, load_nouns
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import load_env
from agentr.errors import UsageError
from tests.envs.builtin.webshop_catalogue import write_catalogue

PRODUCTS, NOTES = "items_shuffle_small.json", "items_ins_v2_small.json"
SPLITS = ("train", "validation", "test")
JACKET = "B000000000"


@pytest.fixture
def folder(tmp_path):
    return write_catalogue(tmp_path / "shop")


@pytest.fixture
def env(folder):
    """Reset to: taped seams rain jacket by Alder, navy blue and large."""
    env = WebShop(folder)
    env.reset(
        next(str(n) for n in range(90) if "Alder with color: navy blue, and size: large" in env.reset(str(n), 0)), 0
    )
    return env


def edit(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def click(env, *labels):
    return [env.step(f"click[{label}]") for label in labels][-1]


def transcript(env):
    return [
        (env.reset(str(task), 0), [env.step(action) for action in env.wrong_actions() + env.demonstration()])
        for task in range(90)
    ]


def test_a_walk_through_every_page(env):
    def body(step):
        assert step.valid
        return step.observation.split(" [SEP] ")[2:]

    assert body(env.step("search[ALDER'S jackets]"))[:6] == [
        "Back to Search", "Page 1 (Total results: 9)", "Next >", JACKET, "Alder Rain Jacket", "$5.5",
    ]  # fmt: skip
    assert body(click(env, "Next >")) == ["Back to Search", "Page 2 (Total results: 9)", "< Prev", "Next >"]
    item = body(click(env, "< Prev", JACKET))
    assert item[2:9] == ["size", "small", "large", "color", "red", "navy blue", "black | white"]
    assert item[9:] == [
        "Alder Rain Jacket",
        "Price: $5.5",
        "Rating: N.A.",
        "Description",
        "Features",
        "Reviews",
        "Buy Now",
    ]
    assert body(click(env, "Large", "red", "navy blue")) == item
    assert body(click(env, "features"))[2:] == ["Taped seams", "Machine wash"]
    assert not click(env, "Buy Now").valid
    receipt = click(env, "< Prev", "Buy Now")
    assert receipt[1:] == (1, True, True)
    assert receipt.observation.endswith('{"color": "navy blue", "size": "large"}')
    assert env.step("search[tea]") == (receipt.observation, 0, False, False)


@pytest.mark.parametrize(
    "action",
    [
        "",
        "search[]",
        "Search[tea]",
        "search[a [b] c]",
        "click[search]",
        "click[< Prev]",
        "click[Buy Now]",
        "click[B000000020]",
    ],
)
def test_silent_refusals_are_marked(env, action):
    page = env.step("search[jacket]").observation
    assert env.step(action) == (page, 0, False, False)


@pytest.mark.parametrize(
    ("query", "labels", "reward"),
    [
        ("jacket", [JACKET, "large"], 3 / 4),
        ("jacket", [JACKET, "large", "navy blue", "< Prev", JACKET], 2 / 4),  # leaving the item clears its options
        ("jacket", ["B000000004", "large", "navy blue"], 1),  # another maker's fits too
        ("tea", ["B000000019"], 0),
    ],
)
def test_rewards_for_purchases(env, query, labels, reward):
    env.step(f"search[{query}]")
    receipt = click(env, *labels, "Buy Now")
    assert receipt[1:3] == (reward, True)
    assert "score" not in receipt.observation


@pytest.mark.parametrize(
    ("changes", "reward"),
    [
        ({"price": 20.01}, 1 / 2),
        ({"attributes": (), "bullets": ()}, 1 / 2),
        ({"attributes": ()}, 1),
        ({"attributes": ("seams, taped",), "bullets": ()}, 1),
        ({"title": "aa"}, 0.1),
        ({"title": "aa bb"}, 1),
        ({"title": "aa bb", "query": "other"}, 1),
        ({"title": "aa bb", "query": "other", "categories": ("Clothing",)}, 0.5),
        ({"title": "aa bb cc", "query": "other", "categories": ()}, 1),
    ],
)
def test_each_part_of_the_reward(folder, changes, reward):
    wanted = replace(load_catalogue(folder).products[0], title="aa bb cc dd ee ff gg hh ii jj kk")
    assert (
        PurchaseScorer(approximate_nouns, COLOURS).reward(Goal(wanted, {}, 20), replace(wanted, **changes), [])
        == reward
    )


def test_the_folder_s_colour_words_replace_ours(tmp_path):
    def reward(name, words):
        folder = write_catalogue(tmp_path / name)
        if words:
            (folder / "Color-Words.json").write_text(json.dumps(words))
        shop = load_catalogue(folder)
        return shop.scorer.reward(Goal(shop.products[0], {"scent": "peppermint"}, 20), shop.products[0], ["peppermint"])

    assert (reward("ours", None), reward("theirs", ["Blue"])) == (2 / 3, 1)
    with pytest.raises(UsageError, match="list of words"):
        reward("bad", {"blue": 1})


def test_spacy_s_nouns_are_used_where_installed():
    pytest.importorskip("en_core_web_sm")
    assert load_nouns()("a soft blanket for tired dogs") == ("blanket", "dogs")


def test_the_analyser():
    assert analyse("The Men's running-shoes, 10.5 in U.S.A. sizes: 1,000") == [
        "men", "run", "shoe", "10.5", "u.s.a", "size", "1,000",
    ]  # fmt: skip


def test_every_goal_is_bought_after_its_wrong_actions(folder):
    for _, steps in transcript(WebShop(folder)):
        assert [step[1:] for step in steps] == [(0, False, True)] * (len(steps) - 1) + [(1, True, True)]
        assert steps[-1].observation.split(" [SEP] ")[3] not in steps[0].observation


@pytest.mark.parametrize("by", ["goal", "product"])
def test_splits_share_no_instruction(folder, by):
    edit(folder / NOTES, lambda notes: [note.update(instruction="Find me tea") for note in list(notes.values())[18:]])
    edit(folder / PRODUCTS, lambda rows: [row.update(pricing="$5000") for row in rows[18:]])
    env, goals = WebShop(folder, by), load_catalogue(folder).goals
    keys = [lambda goal: goal.text, *([lambda goal: goal.product.asin] if by == "product" else [])]
    for key in keys:
        parts = [{key(goals[int(task)]) for task in env.tasks(split)} for split in SPLITS]
        assert all(parts) and len(set.union(*parts)) == sum(map(len, parts))


def test_task_ids(env):
    assert {env.resolve_task(task) for task in ("12", "webshop_12", " WebShop_012\r")} == {"12"}
    for task in ("90", "-1", "jacket"):
        with pytest.raises(ValueError, match="0 to 89"):
            env.resolve_task(task)


def test_processes_with_other_hash_seeds_see_the_same_text(folder):
    script = (
        "import sys; from tests.envs.builtin.test_webshop import WebShop, transcript\n"
        "env = WebShop(sys.argv[1], 'product'); print(transcript(env), env.tasks('test'))"
    )
    root = Path(__file__).resolve().parents[3]
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script, folder], cwd=root, env=os.environ | {"PYTHONHASHSEED": s}
        )
        for s in "12"
    )
    assert first == second and first.count(b"Thank you") == 90


def test_instances_in_threads_share_one_catalogue_and_nothing_else(folder, tmp_path):
    state = random.getstate()
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(load_catalogue, [folder] * 4))) == 1
        played = list(threads.map(lambda _: transcript(WebShop(folder)), range(4)))
    assert played == [transcript(WebShop(write_catalogue(tmp_path / "alone")))] * 4
    assert random.getstate() == state


def test_it_plays_and_replays_through_the_pool(folder):
    async def play():
        async with EnvPool(load_env("webshop", {"data": str(folder)})) as pool:
            episode = await Episode.start(pool, await pool.resolve("webshop_3"), 0)
            for action in await episode.solution():
                episode = episode.at(episode.turns)
                await episode.act(action)
            return episode.done, episode.outcome

    assert asyncio.run(play()) == (True, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(folder, tmp_path, encoding):
    for name in (PRODUCTS, NOTES):
        (tmp_path / name.upper()).write_text((folder / name).read_text(), encoding=encoding, newline="\r\n")
    assert transcript(WebShop(tmp_path)) == transcript(WebShop(folder))


def test_skipped_products_are_counted(folder, caplog):
    edit(folder / PRODUCTS, lambda rows: rows.extend([rows[0], rows[1], {"asin": "nan"}]))
    assert len(load_catalogue(folder).products) == 24
    assert "2 of 27 products with a repeated asin" in caplog.text
    assert "1 of 27 products with an invalid asin" in caplog.text


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (PRODUCTS, lambda rows: rows[2].pop("name"), "product 3: name is missing"),
        (PRODUCTS, lambda rows: rows[0].update(pricing="cheap"), "pricing must look like"),
        (PRODUCTS, lambda rows: rows.append(7), "product 25: a product must be an object"),
        (PRODUCTS, lambda rows: rows[0].update(customization_options={"Size": "big"}), "list or null"),
        (
            PRODUCTS,
            lambda rows: rows[0].update(customization_options={n: [{"value": "x"}] * 99 for n in "abcde"}),
            "limit",
        ),
        (NOTES, lambda notes: notes[JACKET].update(attributes=[1]), "list of strings"),
        (NOTES, lambda notes: notes.clear(), "has an instruction"),
    ],
)
def test_bad_files_are_explained(folder, name, change, message):
    edit(folder / name, change)
    with pytest.raises(UsageError, match=message):
        WebShop(folder)


def test_without_the_files_it_says_where_to_get_them(tmp_path):
    for data in (None, tmp_path, tmp_path / "absent"):
        with pytest.raises(UsageError, match=r"github\.com/WooooDyy/AgentGym"):
            WebShop(data)


def test_among_several_catalogues_one_must_be_named(folder):
    (folder / "items_shuffle.json").write_text("[]")
    (folder / "items_ins_v2.json").write_text("{}")
    with pytest.raises(UsageError, match="Name one"):
        WebShop(folder)
    assert len(load_catalogue(folder / PRODUCTS).goals) == 90


def test_a_missing_extra_is_explained(folder):
    script = (
        "import sys; sys.modules['Stemmer'] = sys.modules['rapidfuzz'] = None\n"
        "from agentr.envs.builtin.webshop.env import WebShop; WebShop(sys.argv[1])"
    )
    root = Path(__file__).resolve().parents[3]
    error = subprocess.run([sys.executable, "-c", script, folder], cwd=root, capture_output=True, text=True).stderr
    assert "UsageError" in error and 'pip install ".[webshop]"' in error


def test_an_unknown_kind_of_split_is_refused(folder):
    with pytest.raises(ValueError, match="one of goal, product"):
        WebShop(folder, "test")
