"""Steps are the actor's own replies, whatever else a prompt holds, and "trained" means that a row was."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import OVERFLOW
from agentr.chat.turns import Turn
from agentr.report.dialogue import episode_speeches, label
from agentr.revise.numbering import numbered_conversations
from agentr.store.run import Run
from agentr.store.samples import read_samples
from agentr.trajectory import Trajectory
from agentr.types import Task
from tests.report import desk, runs
from tests.support import Scripted, agentr, rows_of, sets


def items_of(folder, **facets):
    agentr("report", folder)
    items = runs.items_of((folder / "report.html").read_text()).values()
    return [item for item in items if facets.items() <= item["facets"].items()]


def replies(item):
    """Each reply's speaker and note."""
    return [(speech[1], speech[6]) for speech in item["speeches"] if speech[0] == "assistant"]


def prompt(*texts):
    return Conversation(tuple(Message(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)))


def turn(reply, following=None):
    return Turn(reply, reply, "ok", prompt=following)


OPENING = prompt("Like this?", "look", "Go.")


@pytest.mark.parametrize(
    "turns, steps",
    [
        ([turn("look"), turn("b")], [(0, 1, 2)]),
        ([turn("a"), turn("look", prompt("?", "look", "Go.", "look", "ok")), turn("c")], [(0, 1, 2), (0, 2, 3)]),
        ([turn("a"), turn("a"), turn("a", prompt("Go.", "a", "ok", "a", "ok")), turn("d")], [(0, 1, 2, 3), (2, 3, 4)]),
        ([turn("a", prompt("Did a.")), turn("b", prompt("See:", "other", "?")), turn("c")], [(0, 1), (2,), (0, 3)]),
        ([turn("a b c", prompt("Go.", "a b...", "ok")), turn("d")], [(0, 1), (1, 2)]),
        ([turn("a"), Turn("", OVERFLOW, "", prompt=prompt("Shorter.")), turn("c")], [(0, 1), (3,)]),
    ],
)  # fmt: skip
def test_replies_are_numbered_by_the_turns_that_they_repeat(turns, steps):
    assert [row.steps for row in numbered_conversations(OPENING, turns)] == steps


def test_an_episode_shows_the_prompt_that_each_step_really_answered():
    turns = (turn("a", prompt("So far: a.")), turn("b"))
    said = [each for each in episode_speeches(Trajectory(Task("e", "t"), 0, OPENING, turns, 0.0), 2) if each.step]
    assert [(each.speaker, each.note) for each in said] == [("step 1", ""), ("step 2", "blamed")]
    assert [[message.text for message in each.prompt] for each in said] == [[], ["So far: a."]]


def test_a_label_holds_only_what_the_actor_wrote():
    assert label(Turn("It is 3.", "<answer>It is 3.</answer>", "")) == "It is 3."
    assert label(Turn("Thought: so.\nAction: get wood", "get wood", "")) == "get wood"


@pytest.fixture(scope="module", params=[0, 1], ids=["examples", "trimmed"])
def searched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agentr.samplers.backends.make_sampler", lambda settings, today: Scripted(desk.model))
        flags = desk.flags(folder, keep=request.param, tasks=2)
        assert agentr("build-trees", *flags, "--model", "clerk", "--out", folder / "run").exit_code == 0
        assert agentr("splice", folder / "run").exit_code == 0
    return Run(folder / "run")


@pytest.mark.parametrize("stored_steps", [True, False])
def test_the_wrong_refund_is_shown_as_blamed(searched, tmp_path, stored_steps):
    run = Run(shutil.copytree(searched.folder, tmp_path / "run"))
    samples = run.iteration(1).samples
    if not stored_steps:  # as an older release left them
        rows = [{key: value for key, value in row.items() if key != "steps"} for row in rows_of(samples)]
        samples.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    revisions = items_of(run.folder, kind="revision")
    assert revisions
    for item in revisions:
        assert replies(item)[:2] == [("example", "")] * 2 and item["preview"].startswith("step 2: refund(")
        assert [speaker for speaker, note in replies(item) if note == "blamed"] == ["step 2"]
        assert item["sentences"][0].startswith("Step 2 was harmful. The chance of success is 0% after it")
    text = agentr("show", run.folder).stdout
    assert text.partition("-- the step that is blamed --\n")[2].startswith("blamed      step 2 | refund(")
    assert "Step 2 was harmful" in text
    groups = {item["facets"]["group"][3:] for item in items_of(run.folder, result="failed", source="search")}
    assert groups == {"refund: wrong cents (unit)", "refund: leaves out order"}
    (audit,) = agentr("audit", run.folder, "--json").json["iterations"]
    assert audit["skipped"] == {} and audit["cuts"]["from_start"] == {"2": len(revisions)}


def test_a_blamed_step_that_the_agent_left_out_of_its_prompt_comes_from_the_tree(searched, tmp_path):
    run = Run(shutil.copytree(searched.folder, tmp_path / "run"))
    samples = run.iteration(1).samples
    row = next(read_samples(samples, "revision"))
    reflection = next(message for message in row.conversation.messages if message.loss)
    rebuilt = Conversation((Message("user", "So far you refunded once."), reflection), steps=(3,))
    samples.write_text(json.dumps(replace(row, conversation=rebuilt).as_row()))
    (item,) = items_of(run.folder, kind="revision")
    assert replies(item) == [("step 3", "")] and item["blamed"][0][1] == "step 2"
    assert "blamed      step 2 | refund(" in agentr("show", run.folder).stdout


def test_every_error_before_a_cut_is_marked_and_the_audit_counts_the_first(tmp_path):
    def spliced(most):
        run = runs.sample_run(tmp_path / str(most))
        settings = sets(splice__max_errors=most, splice__max_pairs=99, splice__max_candidates=999)
        assert agentr("splice", run.folder, "--judge", "value", "--replay", "off", *settings).exit_code == 0
        return run, agentr("audit", run.folder, "--json").json["iterations"][0]

    run, audit = spliced(3)
    rows = {row.id: row for row in read_samples(run.iteration(1).samples, "revision")}
    assert any(len(row.errors) > 1 for row in rows.values())
    for item in items_of(run.folder, kind="revision"):
        row = rows[item["id"].removeprefix("row-1-")]
        first = row.first_error or row.cut
        assert [speaker for speaker, note in replies(item) if note] == [f"step {n}" for n in range(first, row.cut + 1)]
    _, single = spliced(1)
    assert audit["solver"]["first_error"]["after"] <= single["solver"]["first_error"]["after"]


def test_only_rows_that_were_trained_are_called_so(tmp_path, tiny_model):
    episodes = [runs.logged(task, 1, "Sold. " * (900 if task else 1)) for task in range(3)]
    folder = runs.imported(tmp_path, *episodes)

    def fates():
        return {item["task"]: item["facets"]["training"] for item in items_of(folder, type="row")}

    assert set(fates().values()) == {"not trained yet"}
    trained = agentr("train", folder, "--model", tiny_model, "--json", *sets(train__epochs=1, train__rank=2))
    assert "row_fates" not in trained.json
    assert fates() == {"0": "trained", "1": "not trained: too long", "2": "not trained: too long"}
    text = agentr("show", folder, "--task", 1).stdout
    assert "was not trained: too long" in text and "TRAINED" not in text


@pytest.mark.parametrize(
    "result, samples, pairs",
    [
        ({"objective": "dpo", "dropped": {}}, "not trained: DPO takes only pairs", "trained"),
        ({"dropped": {}}, "trained", "not trained: only DPO takes pairs"),
        ({"dropped": {"too_long": 1}}, "perhaps trained", "not trained: only DPO takes pairs"),
        ({"dropped": {}, "row_fates": {}}, "not trained: added after training", "not trained: only DPO takes pairs"),
    ],
)
def test_the_objective_and_an_older_runs_counts_decide_too(tmp_path, result, samples, pairs):
    run = runs.sample_run(tmp_path / "run")
    runs.store(run.iteration(1).train_report, **runs.training(5, **result))
    rows = [item["facets"] for item in items_of(run.folder, type="row")]
    found = Counter((row["kind"] == "preference pair", row["training"].partition(": some")[0]) for row in rows)
    assert found == {(False, samples): 39, (True, pairs): 19}


def test_warm_start_rows_and_corrections_can_be_opened(searched, tmp_path):
    run = Run(shutil.copytree(searched.folder, tmp_path / "run"))
    revision, good = (next(read_samples(run.iteration(1).samples, kind)) for kind in ("revision", "good"))
    correction = replace(revision, kind="correction", cut=None, conversation=good.conversation)
    run.iteration(0).folder.mkdir(exist_ok=True)
    run.iteration(1).splice_report.unlink()  # it counts other rows
    for number, row in enumerate((replace(good, iteration=0, good_node=None, guide="teacher"), correction)):
        run.iteration(number).samples.write_text(json.dumps(row.as_row()))
    (warm,), (corrected,) = (items_of(run.folder, kind=kind) for kind in ("warm start", "correction"))
    assert warm["facets"]["author"] == "the teacher" and desk.PROMPT[0]["content"] in warm["texts"]
    assert corrected["blamed"][0][1] == "step 2" and not any(note for _, note in replies(corrected))
    assert "blamed      step 2 | refund(" in agentr("show", run.folder).stdout
