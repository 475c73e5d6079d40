"""The report in headless Chromium."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from agentr.chat.messages import Conversation, Message
from agentr.chat.turns import Turn
from agentr.errors import EnvironmentFault
from agentr.search.tree import Tree
from agentr.store.trees import load_tree, save_tree
from tests.export.runs import make_shop
from tests.report import runs
from tests.report.runs import MARKUP
from tests.support import agentr, rows_of

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium: apt-get install chromium")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a folder's report offline. The page must not ask for anything, nor log an error or a breach of policy."""
    context, problems = browser.new_context(offline=True, viewport={"width": 1280, "height": 900}), []

    def open_report(folder):
        address, page = Path(agentr("report", folder, "--json").json["path"]).as_uri(), context.new_page()
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.problems = problems
        page.goto(address)
        if page.locator("#explorer").count():
            page.wait_for_selector("#explorer[data-tree]")
        return page

    yield open_report
    context.close()
    assert problems == []


def ids(page, selector):
    return {int(id.removeprefix("node-")) for id in page.eval_on_selector_all(selector, "all => all.map(e => e.id)")}


def test_a_revision_lights_its_paths_beside_its_mask(tmp_path, visit):
    run = runs.sample_run(tmp_path / "run")
    page, iteration = visit(run.folder), run.iteration(1)
    tree = load_tree(iteration.tree_path("textcraft", "blackstone stairs"))
    rows = [row for row in rows_of(iteration.samples) if row["task"] == tree.task]
    assert any(row["fork"] for row in rows) and ids(page, ".node") == set(range(len(tree.nodes)))
    for row in rows:
        messages = row["messages"]
        assert page.locator("#conversation pre").all_text_contents() == [each["content"] for each in messages]
        assert page.locator("#conversation mark").all_text_contents() == [m["content"] for m in messages if m["loss"]]
        if row["kind"] == "revision":
            bad, good = ([node.id for node in tree.nodes[row[end]].path()] for end in ("bad_node", "good_node"))
            assert ids(page, ".node.shared") == set(bad[: row["fork"]])
            assert ids(page, ".node.bad") == set(bad[row["fork"] : row["cut"]])
            assert ids(page, ".node.good") == set(good[row["fork"] :])
            assert ids(page, "[aria-selected]") == {bad[row["cut"] - 1]}
        assert page.locator(".cut rect").count() == (row["kind"] == "revision")
        page.click("#next")
    won = next(node for node in tree.nodes if node.value == 1)
    page.click(f"#node-{won.id}")
    assert "solver: useful" in page.text_content("#node")
    assert page.locator("#conversation .assistant pre").all_text_contents() == [turn.reply for turn in won.turns()]
    assert ids(page, ".node.v0") == {node.id for node in tree.nodes if node.value == 0} and won.id in ids(
        page, ".v5.node"
    )


def test_a_row_can_be_drawn_alone(tmp_path, visit):
    page = visit(runs.sample_run(tmp_path / "run").folder)
    every = ids(page, ".node")
    page.check("#alone")
    for _ in range(3):
        assert ids(page, ".node") == {0} | ids(page, ".node:is(.shared, .bad, .unused, .good)") < every
        page.press("#tree", "ArrowDown")
        page.press("#tree", "]")
    page.select_option("#rows", "")
    assert ids(page, ".node") == every


def test_a_click_shows_a_verdict_and_keys_reach_every_node(tmp_path, visit):
    run = runs.old_run(tmp_path / "run")
    page, tree = visit(run.folder), load_tree(run.iteration(1).tree_paths()[0])
    page.click("#node-1")
    assert page.locator("#node pre").all_text_contents() == [
        tree.nodes[1].turn.reply, tree.nodes[1].turn.observation, "It failed.",
    ]  # fmt: skip
    assert "verdict: bad" in page.text_content("#node")
    page.focus("#compact")
    page.keyboard.press("Space")
    page.keyboard.press("Tab")
    expect(page.locator("#tree")).to_be_focused()

    def press(key):
        page.keyboard.press(key)
        return int(page.get_attribute("#tree", "aria-activedescendant").removeprefix("node-"))

    def walk(node):
        for index, child in enumerate(node.children):
            assert press("ArrowDown" if index else "ArrowRight") == child.id
            walk(child)
        if node.children:
            assert press("ArrowLeft") == node.id

    assert press("Home") == press("ArrowUp") == 0
    walk(tree.root)
    press("]")
    assert page.input_value("#rows") == "1"
    press(".")
    page.wait_for_selector('#explorer[data-tree="1"]')
    page.fill("#filter", "TRAIN-0")
    page.wait_for_selector('#explorer[data-tree="0"]')
    assert page.locator("#trees option").count() == 1


def test_markup_stays_text(tmp_path, visit):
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
    page = visit(run.folder)
    page.click("#node-1")
    assert page.locator("#node pre").all_text_contents()[1:] == [MARKUP, MARKUP]
    for part in ("#conversation", "#trees", "#curves", "#rl", "#funnel", "#failures"):
        assert MARKUP in page.text_content(part)
    assert page.text_content("h1") == "<i>run" and page.evaluate("window.ran") is None
    assert page.locator("img, h1 i, pre b").count() == 0 and page.locator("script").count() == 2


def test_reasoning_calls_and_results_are_shown_apart_and_as_text(tmp_path, visit):
    run = make_shop(tmp_path / "run", note=MARKUP, amount=MARKUP)
    run.iteration(1).splice_report.unlink()
    page = visit(run.folder)
    page.click("#next")  # the revision

    def texts(selector):
        return page.locator(selector).all_text_contents()

    stock = [f'stock({{"item": "{item}"}})' for item in ("ZEBRA", "rope", "nails")]
    buy = f"buy({json.dumps({'amount': MARKUP}, ensure_ascii=False)})"
    assert texts("#conversation .call") == [*stock, buy] and texts("#conversation .call mark") == [*stock[1:], buy]
    assert texts("#conversation .tool pre") == [MARKUP, "3", "40", "Bought."]
    assert texts("#conversation .reasoning mark") == ["Both matter."] and '"buy"' in texts("#conversation .tools")[0]
    page.click("#node-3")
    assert texts("#node pre") == ["Both matter.", *stock[1:], "3", "40"]
    assert page.evaluate("window.ran") is None and page.locator("img, pre b").count() == 0


def test_the_policy_stops_a_script_or_image_that_got_into_the_file(tmp_path, visit):
    run = runs.rl_run(tmp_path / "run")
    page, path = visit(run.folder), run.folder / "report.html"
    path.write_text(path.read_text().replace("<main>", "<main><script>window.ran = 1</script><img src='data:,'>"))
    page.reload()
    assert page.evaluate("window.ran") is None
    assert sum("Content Security Policy" in problem for problem in page.problems) == 2
    page.problems.clear()


@pytest.mark.parametrize("make", [runs.comparison, runs.rl_run])
def test_light_dark_and_a_phone(tmp_path, visit, make):
    make(tmp_path / "run")
    page = visit(tmp_path / "run")

    def lightness():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor").removeprefix("rgb(").split(",")[0])

    assert lightness() > 200
    page.emulate_media(color_scheme="dark")
    assert lightness() < 50
    page.click("#theme")
    assert lightness() > 200
    page.set_viewport_size({"width": 340, "height": 700})
    page.eval_on_selector_all("details", "all => all.forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_very_deep_tree_and_a_bare_root(tmp_path, visit):
    run = runs.rl_run(tmp_path / "run")
    deep, bare = (Tree("line", task, 0, Conversation((Message("user", "Go."),))) for task in ("a", "b"))
    for step in range(3000):
        deep.add(deep.nodes[-1], Turn("Hm.", None, str(step), valid=False))
    for tree in (deep, bare):
        save_tree(tree, run.iteration(1).tree_path(tree.env, tree.task))
    page = visit(run.folder)
    page.click("#node-3000")
    assert page.locator("#node pre").all_text_contents() == ["Hm.", "2999"]
    page.select_option("#trees", "1")
    expect(page.locator(".node")).to_have_count(1)
