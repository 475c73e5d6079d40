import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from agentr.chat.messages import Message
from agentr.chat.turns import conversation
from agentr.commands.import_trees import import_trees
from agentr.errors import AgentRError, UsageError
from agentr.store.authors_trees import MAX_DEPTH
from agentr.store.record import read_record, write_record
from agentr.store.run import Run
from agentr.store.trees import load_tree
from agentr.types import Ending
from tests.importers.saving import SAVED_AS

AUTHORS = Path(__file__).parents[3] / "shared/data/agent-r-trees"


def node(action, *children, score=0, visits=1, value=0, terminal=False, **extra):
    return {
        "llm_response": f"Action: {action}",
        "action": action,
        "obs": f"You {action}.",
        "env_score": score,
        "visits": visits,
        "value": value,
        "is_terminal": terminal,
        "children": list(children),
    } | extra


def root(*children, **extra):
    return node("ROOT", *children, state=[{"role": "User", "content": "Reach the café's roof."}]) | extra


def roof(full=1):
    win = node("climb", score=full, value=full, terminal=True)
    up = node("go up", win, node("sit", terminal=True), visits=2, value=full, terminal=True)
    return root(up, node("jump", terminal=True), node("look", visits=0), visits=3, value=full)


def stored(run):
    return {tree.task: tree for tree in map(load_tree, Run(run).iteration(1).tree_paths())}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def bring(tmp_path):
    def import_these(*trees, env=None):
        (tmp_path / "in").mkdir(exist_ok=True)
        for number, tree in enumerate(trees):
            text = tree if isinstance(tree, str) else json.dumps(tree)
            (tmp_path / f"in/search_results_{number}.json").write_text(text)
        return import_trees(tmp_path / "in", tmp_path / "run", env)

    return import_these


@pytest.mark.parametrize("full", [1, 100])
def test_values_and_endings(full, bring, tmp_path):
    result = bring(roof(full), env="roof")
    assert (result["nodes"], result["finished_leaves"], result["unfinished_leaves"]) == (6, 3, 1)
    tree = stored(tmp_path / "run")["0"]
    assert (tree.env, tree.opening.messages) == ("roof", (Message("user", "Reach the café's roof."),))
    assert {n.turn.action: (n.value, n.turn.outcome, n.ending) for n in tree.nodes[1:]} == {
        "go up": (0.5, 0, None),
        "jump": (0, 0, Ending.DONE),
        "look": (0, 0, None),
        "climb": (1, 1, Ending.DONE),
        "sit": (0, 0, Ending.TURNS),
    }
    record = read_record(Run(tmp_path / "run"))
    assert record.imported and record.settings.splice.replay == "off"


def test_all_trees_share_one_scale(bring, tmp_path):
    poor = root(node("wait", score=1, value=1, terminal=True), node("focus", score=-100, value=-100, terminal=True))
    assert bring(roof(100), poor)["counts"] == {
        "changed: negative score taken as 0": 1,
        "changed: mean value brought into 0 to 1": 1,
    }
    tree = stored(tmp_path / "run")["1"]
    assert [(n.turn.outcome, n.value, n.turn.reflection) for n in tree.nodes[1:]] == [
        (0.01, 0.01, False),
        (0, 0, False),
    ]
    assert tree.reflection_action == "reflect"


def test_siblings_merge_only_where_action_and_result_agree(bring, tmp_path):
    first = node("go up", node("sit", terminal=True))
    second = node("go up", node("climb", score=1, value=1, terminal=True), value=1, llm_response="Hm.\nAction: go up")
    assert bring(root(first, second, node("go up", obs="You slip.")))["counts"] == {
        "changed: duplicate sibling merged": 1
    }
    merged, slipped = stored(tmp_path / "run")["0"].root.children
    assert (merged.visits, merged.value, [child.turn.action for child in merged.children]) == (2, 0.5, ["sit", "climb"])
    assert slipped.turn.observation == "You slip."


def test_a_tree_reads_the_same_however_it_was_saved(tmp_path):
    text = json.dumps(roof() | {"puct_value": float("inf")}, indent=1, ensure_ascii=False)
    results = set()
    for way, save in SAVED_AS.items():
        (tmp_path / "tree.json").write_bytes(save(text))
        import_trees(tmp_path / "tree.json", tmp_path / way)
        results.add(Run(tmp_path / way).iteration(1).tree_paths()[0].read_bytes())
    assert len(results) == 1


def test_importing_again_finishes_the_run_and_keeps_later_work(bring, tmp_path):
    first, run = bring(roof(), roof()), Run(tmp_path / "run")
    record = read_record(run)
    record.credits = {"roof": "added by a later command"}
    write_record(run, record)
    before = snapshot(run.folder)
    run.iteration(1).tree_paths()[0].unlink()
    assert bring(roof(), roof()) == first
    assert snapshot(run.folder) == before


def test_a_run_with_other_work_is_refused(bring, tmp_path):
    bring(roof())
    before = snapshot(tmp_path / "run")
    for trees, env in [([roof()], "other"), ([roof() | {"visits": 9}], None), ([roof(), roof()], None)]:
        with pytest.raises(UsageError, match="already holds other work"):
            bring(*trees, env=env)
    assert snapshot(tmp_path / "run") == before
    (tmp_path / "run/config.json").unlink()
    with pytest.raises(UsageError, match="already holds other work"):
        bring(roof())


def test_a_locked_run_is_refused(bring, tmp_path):
    with Run(tmp_path / "run").locked(), pytest.raises(AgentRError, match="Another command"):
        bring(roof())


def chain(steps):
    opening, closing = json.dumps(node("go")).split("[]")
    return json.dumps(root("CHAIN")).replace('"CHAIN"', f"{opening}[" * steps + f"]{closing}" * steps)


def test_the_deepest_tree_allowed(bring):
    assert bring(chain(MAX_DEPTH))["nodes"] == MAX_DEPTH + 1


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ("{\n", "line 2: not valid JSON"),
        ([], "must be an object"),
        ({"31": 7}, "node root: state is missing"),
        ({"format": 1, "nodes": []}, "already one of"),
        (root(node("a"), node("b", node("c", obs=7))), "node root.1.0: obs cannot be 7"),
        (root(node("a", score=101)), "env_score cannot be 101"),
        (root(node("a", value=float("nan"))), "value cannot be nan"),
        (root(node("a", terminal="false")), "is_terminal cannot be 'false'"),
        (root(state=[]), "must end with the task"),
        (chain(MAX_DEPTH + 1), "400 steps deep"),
        (chain(20_000), "400 steps deep"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_nothing_is_written(tree, message, bring, tmp_path):
    with pytest.raises(UsageError, match=f"search_results_1.json.*{message}"):
        bring(roof(), tree)
    assert not (tmp_path / "run").exists()


def test_a_wrong_path_says_where_to_look(bring, tmp_path):
    bring(roof())
    with pytest.raises(UsageError, match=r"one folder at a time, such as .*in\."):
        import_trees(tmp_path, tmp_path / "other")
    with pytest.raises(UsageError, match="No such file"):
        import_trees(tmp_path / "typo", tmp_path / "other")


def test_the_command(bring, tmp_path):
    from agentr.cli.importing import import_command

    bring(roof())
    arguments = [str(tmp_path / "in"), "--out", str(tmp_path / "new")]
    assert "1 unfinished" in CliRunner().invoke(import_command, arguments).stdout
    result = json.loads(CliRunner().invoke(import_command, [*arguments, "--json"]).stdout)
    assert (result["trees"], result["nodes"]) == (1, 6)


@pytest.mark.skipif(not AUTHORS.is_dir(), reason="trees from the authors' search are not here")
def test_every_path_equals_the_conversation_that_the_authors_stored(tmp_path):
    result = import_trees(AUTHORS, tmp_path)
    assert (result["trees"], result["nodes"], result["finished_leaves"]) == (2, 79, 27)
    for task, tree in stored(tmp_path).items():
        pairs = [(tree.root, json.loads((AUTHORS / f"search_results_{task}.json").read_text()))]
        for ours, theirs in pairs:
            messages = conversation(tree.opening, ours.turns()).messages
            assert [{"role": m.role, "content": m.content} for m in messages] == theirs["state"]
            assert (ours.visits, ours.total) == (theirs["visits"], theirs["value"])
            pairs += zip(ours.children, theirs["children"], strict=True)
        assert sum(n.finished and n.turn.outcome == 1 for n in tree.nodes) == {"0": 3, "1": 4}[task]
