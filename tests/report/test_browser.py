"""The report in headless Chromium and Firefox."""

import json
import shutil
from pathlib import Path

import pytest

from agentr.chat.messages import Conversation, Message
from agentr.chat.turns import Turn
from agentr.errors import EnvironmentFault
from agentr.search.tree import Tree
from agentr.seeds import digest
from agentr.store.trees import load_tree, save_tree
from tests.export.runs import make_shop
from tests.report import browsers, runs
from tests.report.runs import MARKUP
from tests.support import agentr, rows_of

LONG = "Долгая строка 很长的一行🙂" * 21_000  # 420,000 characters


@pytest.fixture(scope="module", params=browsers.PROGRAMS)
def browser(request, tmp_path_factory):
    if not browsers.PROGRAMS[request.param]:
        pytest.skip("needs a browser: apt-get install chromium firefox-esr")
    with getattr(browsers, request.param)(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def page(browser):
    """The page must not ask for anything, nor log an error or a breach of policy."""
    browser.resize(1280)
    yield browser
    assert browser.problems() == [] and browser.texts("#problem") == [""]


def address(folder):
    return Path(agentr("report", folder, "--json").json["path"]).as_uri()


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    run = runs.sample_run(tmp_path_factory.mktemp("sample") / "run")
    return run, address(run.folder)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """An agent that failed 100 times one way and 40 another. Each success holds a word of its own."""
    folder = tmp_path_factory.mktemp("logs")
    episodes = [runs.logged(task, 0, "Error: card declined") for task in range(100)]
    episodes += [runs.logged(task, 0, "Error: out of stock") for task in range(100, 140)]
    episodes += [runs.logged(task, 1, f"Receipt zebra{task}x") for task in range(140, 150)]
    return address(runs.imported(folder, *episodes, runs.logged("long", 1, LONG)))


def tree_address(report, tree):
    return f"{report}#item/tree-1-{digest(tree.env, tree.task)}"


def nodes(page, selector):
    return {int(id.removeprefix("node-")) for id in page.each(selector, "id")}


def counts(page, facet):
    links = f"#facets [data-facet={facet}]"
    return dict(zip(page.each(links, "dataset.value"), page.texts(f"{links} b"), strict=True))


def test_a_group_opens_to_both_replies_and_a_plot(page, diagnosed):
    page.open(address(diagnosed))
    assert len(page.texts("#summary dd")) == 3 and "refund: wrong cents (unit)" in page.texts(".group code")
    page.js("[...document.querySelectorAll('.group summary')].find(each => each.innerText.includes('unit')).focus()")
    page.press("Enter")
    page.until("document.querySelector('.finding .chance polyline')")
    failed, better = (json.loads(page.texts(f".side.{side} .call")[0][7:-1])["cents"] for side in ("bad", "good"))
    assert better == 100 * failed and page.texts(".side.good mark")[0] == str(better)
    assert page.texts(".finding .chip")[:2] == ["step 2 of 3", "confirmed by replay"]
    left, right = (page.each(f".side.{side}", "getBoundingClientRect().toJSON()")[0] for side in ("bad", "good"))
    assert left["top"] == right["top"] and left["right"] < right["left"]

    page.click(".finding .heading a")
    assert page.texts("#item .message.blamed > span") == ["step 2blamed"]
    assert page.texts("#item .message.assistant:not(.own) > span") == ["example", "example"]
    page.click("#item .side.good > a")
    assert "solved" in page.texts("#item .chip")
    page.back()
    page.back()
    assert page.js("document.querySelector('.finding .chance').checkVisibility()")


def test_filters_count_every_episode_and_back_undoes_each(page, logs):
    page.open(logs)
    assert page.texts(".group summary > code + span") == ["100 episodes", "40 episodes"]
    page.click("nav a[href='#find?type=episode']")
    assert counts(page, "result") == {"failed": "140", "solved": "11"} and len(page.texts("#found li")) == 50
    assert list(counts(page, "group").values()) == list(counts(page, "error").values()) == ["100", "40"]
    page.click("[data-facet=group]")
    page.click("#pages a")
    assert page.texts("#found .task") == list(map(str, range(50, 100)))
    page.click("#found li:last-child a")
    linked = page.js("location.href")
    assert page.texts("#item h2") == ["99"] and "Error: card declined" in page.texts("#item .message pre")
    page.press(",")
    assert page.texts("#item h2") == ["98"]
    page.back()
    page.back()
    assert page.texts("#found .task")[0] == "50" and page.js("scrollY") > 0
    page.back()
    page.back()
    assert page.texts("#count") == ["151 of 162 match"]
    page.open(linked)
    assert page.texts("#item h2") == ["99"]
    page.open(f"{logs}#item/nothing?%=%")
    assert page.texts("#item h2") == ["Not in this report"]


def test_the_keyboard_alone_finds_a_word_deep_in_a_message(page, logs):
    page.open(logs)
    page.press("/")
    page.press(*"ZEBRA147x (")
    assert page.texts("#found .task") == ["147", "147"]
    page.open(f"{logs}#find?type=row")
    page.press("/", *'"t zebra147"')
    assert counts(page, "type") == {"episode": "1", "row": "1"}
    page.press("Tab", "Enter")  # the first filter
    assert page.js("document.activeElement.dataset.value") == "episode"
    while not page.js("document.activeElement.matches('#found a')"):
        page.press("Tab")
    page.press("Enter")
    assert page.texts("#item h2") == ["147"] and page.texts("#item mark") == ["t zebra147"]


def test_a_very_long_line_is_laid_out_in_pieces_and_opens_whole(page, logs):
    page.open(f"{logs}#find?type=episode&task=long")
    page.click("#found a")
    assert len(page.texts("#item .tool pre")[0]) < 2000
    page.click("#item .more")
    assert page.texts("#item .tool pre") == [LONG]
    assert max(map(len, page.texts("#item .piece"))) <= 2000


def test_a_revision_lights_its_paths_beside_its_mask(page, sample):
    run, report = sample
    tree = load_tree(run.iteration(1).tree_path("textcraft", "blackstone stairs"))
    rows = [row for row in rows_of(run.iteration(1).samples) if row["task"] == tree.task]
    page.open(tree_address(report, tree))
    assert any(row["fork"] for row in rows) and nodes(page, ".node") == set(range(len(tree.nodes)))
    for row in rows:
        page.until(f"document.querySelector('[data-row$=\"{row['id']}\"]')")
        page.each("#conversation .more", "click()")
        messages = row["messages"]
        assert page.texts("#conversation .message pre") == [each["content"] for each in messages]
        assert page.texts("#conversation .message.loss pre") == [each["content"] for each in messages if each["loss"]]
        if row["kind"] == "revision":
            bad, good = ([node.id for node in tree.nodes[row[end]].path()] for end in ("bad_node", "good_node"))
            assert nodes(page, ".node.shared") == set(bad[: row["fork"]])
            assert nodes(page, ".node.bad") == set(bad[row["fork"] : row["cut"]])
            assert nodes(page, ".node.good") == set(good[row["fork"] :])
            assert nodes(page, "[aria-selected]") == {bad[row["cut"] - 1]}
        assert len(page.texts(".cut")) == (row["kind"] == "revision")
        page.press("]")
    won = next(node for node in tree.nodes if node.finished and node.value == 1)
    page.click(f"#node-{won.id}")
    assert "solver: useful" in page.texts("#node .chip") and won.id in nodes(page, ".v5.node")
    assert page.texts("#conversation .own pre") == [turn.reply for turn in won.turns()]
    page.until(f"location.hash.endsWith('node={won.id}')")
    page.open(page.js("location.href"))
    assert nodes(page, "[aria-selected]") == {won.id}

    page.open(tree_address(report, tree))
    page.click("#alone")
    assert nodes(page, ".node") == {0} | nodes(page, ".node:is(.shared, .bad, .unused, .good)")
    assert len(nodes(page, ".node")) < len(tree.nodes)


def test_a_click_shows_a_verdict_and_keys_reach_every_node(page, tmp_path):
    run = runs.old_run(tmp_path / "run")
    tree = load_tree(run.iteration(1).tree_paths()[0])
    page.open(tree_address(address(run.folder), tree))
    page.click("#node-1")
    assert page.texts("#node pre") == [tree.nodes[1].turn.reply, tree.nodes[1].turn.observation, "It failed."]
    assert "verdict: bad" in page.texts("#node .chip")

    def press(key):
        page.press_key(key)
        return nodes(page, "[aria-selected]").pop()

    def walk(node):
        for index, child in enumerate(node.children):
            assert press("ArrowDown" if index else "ArrowRight") == child.id
            walk(child)
        if node.children:
            assert press("ArrowLeft") == node.id

    assert press("Home") == press("ArrowUp") == 0
    walk(tree.root)
    page.press(".")
    assert page.texts("#item h2") == ["train-3"]
    page.back()
    assert page.texts("#item h2") == ["train-0"] and len(nodes(page, ".node")) == len(tree.nodes)


def test_markup_stays_text(page, tmp_path):
    run = runs.old_run(tmp_path / "<i>run")
    iteration = run.iteration(1)
    first, second = iteration.tree_paths()
    second.unlink()
    stored = json.loads(first.read_text()) | {"task": MARKUP, "opening": [{"role": "user", "content": MARKUP}]}
    for node in stored["nodes"][1:]:
        node |= {"observation": MARKUP, "action": MARKUP + node["action"]}
    first.unlink()
    runs.store(path := iteration.tree_path("lamp", MARKUP), **stored)
    shutil.rmtree(iteration.adapter)
    assert agentr("splice", run.folder, "--judge", "end", "--replay", "off").exit_code == 0
    runs.store(iteration.verdicts / path.name, judge="", verdicts={"1": {"label": "bad", "reason": MARKUP}})
    runs.store(iteration.evaluation, **runs.evaluation(0.5, measures={MARKUP: 1}, split=MARKUP))
    runs.store(iteration.train_report, **runs.training(1, dropped={MARKUP: 1}))
    run.record_error(1, "search", MARKUP, MARKUP, EnvironmentFault(MARKUP))
    run.record_metrics(1, "rl", {"reward": 0, "warnings": [MARKUP]})
    page.open(address(run.folder))
    for part in ("#curves", "#rl", "#funnel", "#failures"):
        assert MARKUP in page.texts(part)[0]
    page.click("nav a[href='#find?type=tree']")
    page.click("#found a")
    page.click("#node-1")
    assert page.texts("#node pre")[1:] == [MARKUP, MARKUP]
    assert all(MARKUP in page.texts(part)[0] for part in ("#conversation", "#found", "#item h2"))
    assert page.texts("h1") == ["<i>run"] and page.js("window.ran") is None
    assert page.texts("img, h1 i, pre b") == [] and len(page.texts("script:not([type])")) == 1


def test_reasoning_calls_and_results_are_shown_apart_and_each_result_has_its_tool(page, tmp_path):
    run = make_shop(tmp_path / "run", note=MARKUP, amount=MARKUP)
    run.iteration(1).splice_report.unlink()
    report = address(run.folder)
    page.open(f"{report}#find?kind=revision")
    page.click("#found a")
    stock = [f'stock({{"item": "{item}"}})' for item in ("ZEBRA", "rope", "nails")]
    buy = f"buy({json.dumps({'amount': MARKUP}, ensure_ascii=False)})"
    assert page.texts("#item .call") == [*stock, buy] and page.texts("#item .loss .call") == [*stock[1:], buy]
    assert page.texts("#item .tool pre") == [MARKUP, "3", "40", "Bought."]
    assert page.texts("#item .tool > span") == ["stock", "stock", "stock", "buy"]
    assert page.texts("#item .loss .reasoning") == ["Both matter."] and '"buy"' in page.texts("#item .message.tools")[0]
    page.open(f"{report}#find?kind=preference+pair")
    page.click("#found a")
    assert page.texts(".side.bad .call") == stock[:1] and page.texts(".side.good .call") == stock[1:]
    assert page.js("window.ran") is None and page.texts("img, pre b") == []


def test_the_policy_stops_a_script_or_image_that_got_into_the_file(page, tmp_path):
    run = runs.rl_run(tmp_path / "run")
    report, path = address(run.folder), run.folder / "report.html"
    path.write_text(path.read_text().replace("<main>", "<main><script>window.ran = 1</script><img src='data:,'>"))
    page.open(report)
    assert page.js("window.ran") is None
    breaches = []
    browsers.wait_for(lambda: breaches.extend(page.problems()) or len(breaches) == 2, "both breaches")
    assert all("Policy" in each for each in breaches)


def test_light_dark_and_a_phone(page, tmp_path, diagnosed):
    def lightness():
        return int(page.js("getComputedStyle(document.body).backgroundColor").removeprefix("rgb(").split(",")[0])

    compared, rl = address(runs.comparison(tmp_path / "compare")), address(runs.rl_run(tmp_path / "rl").folder)
    page.open(rl)
    assert lightness() > 200
    page.click("#theme")
    assert lightness() < 50
    page.resize(340)  # Firefox's window may stop short of that
    for report in (rl, address(diagnosed), compared, *(f"{compared}#find?type={each}" for each in ("row", "tree"))):
        page.open(report)
        if "#find" in report:
            assert page.js("document.documentElement.scrollWidth <= innerWidth")
            page.click("#found a")
        page.each("details", "open = true")
        page.until("[...document.querySelectorAll('.group')].every(each => each.querySelector('.finding'))")
        assert page.js("document.documentElement.scrollWidth") <= page.js("innerWidth") <= 500


def test_a_chosen_node_is_not_written_into_the_address_of_the_next_view(page, tmp_path):
    """`pushState` stands for a link whose `hashchange` comes late, as it does on a busy machine."""
    run, tree = runs.rl_run(tmp_path / "run"), Tree("line", "a", 0, Conversation((Message("user", "Go."),)))
    tree.add(tree.root, Turn("Hm.", None, "No.", valid=False))
    save_tree(tree, run.iteration(1).tree_path(tree.env, tree.task))
    page.open(tree_address(address(run.folder), tree))
    choose = "document.querySelector('#node-1').dispatchEvent(new MouseEvent('click', {bubbles: true}))"
    page.js(f"({choose}, history.pushState(null, '', '#find'), new Promise(done => setTimeout(done, 300)))")
    assert page.js("location.hash") == "#find"


def test_a_very_deep_tree_and_a_bare_root(page, tmp_path):
    run = runs.rl_run(tmp_path / "run")
    deep, bare = (Tree("line", task, 0, Conversation((Message("user", "Go."),))) for task in ("a", "b"))
    for step in range(3000):
        deep.add(deep.nodes[-1], Turn("Hm.", None, str(step), valid=False))
    for tree in (deep, bare):
        save_tree(tree, run.iteration(1).tree_path(tree.env, tree.task))
    page.open(f"{tree_address(address(run.folder), deep)}?node=3000")
    assert page.texts("#node pre") == ["Hm.", "2999"]
    page.press(".")
    assert nodes(page, ".node") == {0}
