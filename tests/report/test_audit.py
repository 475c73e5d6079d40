import asyncio
import json

import pytest

from agentr.chat.verdicts import QUESTION
from agentr.config import load_settings
from agentr.envs.builtin.textcraft.env import TextCraft
from agentr.envs.episode import Episode
from agentr.search.tree import Tree
from agentr.stages.audit import current_audit
from agentr.store.record import Record, write_record
from agentr.store.run import Run
from agentr.store.trees import save_tree
from agentr.types import Ending
from tests.report.runs import old_run, sample_run
from tests.support import agentr, pool_of

GET, CRAFT, STRAY = "get 6 blackstone", "craft 4 blackstone stairs using 6 blackstone", "get 1 birch logs"
EPISODES = [[GET, CRAFT], [STRAY, CRAFT, "inventory"], ["dance", "inventory"]]


@pytest.fixture
def run(tmp_path):
    """One good path; a useless step, a refused one and a useless one; a refused step and a useless one."""

    async def grow():
        async with pool_of(TextCraft, level="easy") as pool:
            start = await Episode.start(pool, "blackstone stairs", 0)
            tree = Tree("craft", start.task, 0, start.opening)
            for actions in EPISODES:
                episode, node = start.at([]), tree.root
                for action in actions:
                    node = tree.add(node, await episode.act(action))
                node.ending = Ending.DONE if episode.done else Ending.TURNS
                node.record(4)
            return tree

    run, tree = Run(tmp_path / "run"), asyncio.run(grow())
    alias = {"model": "m", "env": "craft", "envs.craft.use": "textcraft", "envs.craft.level": "easy"}
    write_record(run, Record(load_settings(overrides=alias | {"splice.judge": "actor", "splice.fallback": "last"})))
    save_tree(tree, run.iteration(1).tree_path(tree.env, tree.task))
    return run


def spots_refusals(request):
    observation = request.messages[-1].content
    assert observation.endswith(QUESTION)
    return "Judgement: Bad" if observation.startswith("Could not") else "Judgement: Good"


def audited(run, *splice):
    assert agentr("splice", run.folder, *splice).exit_code == 0
    (audit,) = agentr("audit", run.folder, "--json").json["iterations"]
    return audit


def test_a_judge_that_spots_only_refusals_is_shown_up_by_the_solver(run, scripted):
    scripted.policy = spots_refusals
    audit = audited(run)
    assert audit["verdicts"] == {"good": 1, "bad": 2, "uncertain": 0, "unparsed": 0} and audit["unparsed_share"] == 0
    assert audit["solver"]["classes"] == {
        "refused": {"steps": 2, "flagged_by_values": 2, "judged": 2, "flagged": 2, "cuts": 2},
        "useless": {"steps": 3, "flagged_by_values": 3, "judged": 1, "flagged": 0, "cuts": 0},
        "useful": {"steps": 2, "flagged_by_values": 0, "judged": 0, "flagged": 0, "cuts": 0},
    }
    assert audit["solver"]["first_error"] == {"before": 0, "at": 1, "after": 1, "none": 0}
    assert audit["solver"]["agreement"] == audit["values"]["agreement"] == pytest.approx(2 / 3)
    steps = {name: counts["steps"] for name, counts in audit["values"]["classes"].items()}
    assert steps == {"refused": 2, "setback": 1, "stray": 2, "sound": 2, "unknown": 0}
    cuts = audit["cuts"]
    assert (cuts["found"], cuts["on_last_step"], cuts["from_fork"], cuts["mean_from_start"]) == (
        2,
        0,
        {"1": 1, "2": 1},
        1.5,
    )
    assert json.loads((run.iteration(1).folder / "audit.json").read_text()) | {"path": audit["path"]} == audit
    asked = len(scripted.requests)
    assert "agrees with the solver on 67% of 3" in agentr("audit", run.folder).stdout
    assert len(scripted.requests) == asked


def test_unparsed_verdicts_are_no_agreement_and_their_cuts_fall_last(run, scripted):
    scripted.policy = lambda request: "Action: get 1 stick"
    audit = audited(run)
    assert audit["unparsed_share"] == 1 and audit["solver"]["agreement"] is None
    assert (audit["cuts"]["total"], audit["cuts"]["found"], audit["cuts"]["on_last_step"]) == (2, 0, 2)
    assert audit["solver"]["first_error"]["after"] == 2


def test_a_stored_audit_gives_way_when_the_trees_are_spliced_again(run):
    assert audited(run, "--judge", "value")["solver"]["first_error"]["at"] == 2
    agentr("splice", run.folder, "--judge", "end")
    audit = current_audit(run, run.iteration(1))
    assert audit["judge"] == "end" and audit["solver"]["first_error"]["at"] == 0


def test_what_does_not_fit_is_counted(tmp_path):
    run = sample_run(tmp_path / "run")
    iteration = run.iteration(1)
    stairs = iteration.tree_path("textcraft", "blackstone stairs")
    stairs.write_text(stairs.read_text().replace("get 6 blackstone", "get 7 blackstone"))
    iteration.verdicts.mkdir()
    stray = {"format": 1, "judge": "", "verdicts": {"999": {"label": "bad", "reason": ""}}}
    (iteration.verdicts / stairs.name).write_text(json.dumps(stray))
    iteration.tree_path("textcraft", "spruce button").unlink()
    result = agentr("audit", run.folder, "--json")
    (audit,) = result.json["iterations"]
    skipped = audit["skipped"]
    assert skipped["trees that the solver could not replay"] == skipped["verdicts that fit no step of their tree"] == 1
    unplaced = skipped["revisions that do not fit their tree"], skipped["revisions whose tree is missing"]
    assert all(unplaced) and sum(unplaced) + audit["cuts"]["total"] == 27
    assert "could not replay" in result.stderr and "older than its trees" in result.stderr


def test_a_format_1_run_is_audited_without_its_environment(tmp_path):
    (audit,) = agentr("audit", old_run(tmp_path / "run").folder, "--json").json["iterations"]
    assert (audit["verdicts"]["bad"], audit["verdicts"]["good"], audit["solver"]) == (6, 5, None)


def test_nothing_to_audit(run, tmp_path):
    for arguments, words in (
        ([run.folder], "agentr splice"),
        ([run.folder, "--iteration", 7], "iter-07"),
        ([tmp_path], "not a run"),
    ):
        result = agentr("audit", *arguments)
        assert result.exit_code == 2 and words in result.stderr
