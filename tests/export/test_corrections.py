"""A correction row, and a row's blame, in every format."""

from dataclasses import asdict, replace

import pytest

from agentr.revise.rows import training_rows
from agentr.revise.samples import Blame
from tests.export.runs import append, exported, files, load, make_run, roof

BLAME = Blame(2, None, 0.0, 8, "harmful")


@pytest.fixture
def run(tmp_path):
    run = make_run(tmp_path / "run", 1)
    tree, good, revision, _ = roof("t0")
    (row,) = training_rows(tree.opening, tree.nodes[good.good_node].turns(), [False, True, True])
    run.iteration(1).samples.write_text("")
    correction = replace(revision, kind="correction", conversation=row, cut=None, blame=BLAME)
    append(run.iteration(1).samples, [good, replace(revision, blame=replace(BLAME, before=0.75)), correction])
    return run


@pytest.mark.parametrize("format", ["messages", "trl", "turns", "sharegpt", "openai", "xtuner", "agent-r"])
def test_a_correction_is_exported_without_its_error(run, out, format, tiny_model):
    assert not exported(run, out, format, overrides={"model": tiny_model})["dropped"]
    assert load(out, split="train").num_rows >= 3
    result = exported(run, out, format, kinds=("correction",), overrides={"model": tiny_model})
    assert set(result["kinds"]) == {"correction"} and not any(b"ZEBRA" in content for content in files(out).values())


def test_blame_is_a_column_and_only_the_better_replies_are_trained(run, out):
    exported(run, out)
    rows = {row["kind"]: row for row in load(out, split="train")}
    assert (rows["good"]["blame"], rows["correction"]["blame"]) == (None, asdict(BLAME))
    assert rows["revision"]["blame"]["before"] == 0.75
    assert [each["loss"] for each in rows["correction"]["messages"][2::2]] == [False, True, True]
