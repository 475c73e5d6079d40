import json

import pytest

from tests.report.runs import sample_run
from tests.support import agentr, rows_of


@pytest.fixture
def run(tmp_path):
    return sample_run(tmp_path / "run")


def trained_lines(text):
    return [line.partition(" | ")[2] for line in text.splitlines() if line.startswith("TRAINED")]


def test_the_margin_is_the_mask_of_every_row(run):
    for row in rows_of(run.iteration(1).samples)[:12]:
        text = agentr("show", run.folder, "--id", row["id"][:8].upper()).stdout
        trained = [line for each in row["messages"] if each["loss"] for line in each["content"].split("\n")]
        assert trained_lines(text) == trained
        if row["kind"] == "revision":
            assert f"step {row['cut']} |" in text.partition("-- the step that is blamed --\n")[2].splitlines()[0]


def test_a_revision_is_chosen_by_task(run):
    rows = [
        row for row in rows_of(run.iteration(1).samples) if (row["task"], row["kind"]) == ("spruce button", "revision")
    ]
    shown = agentr("show", run.folder, "--task", "SPRUCE_BUTTON", "--iteration", 1, "--json").json
    assert (shown["id"], shown["messages"], shown["matches"]) == (rows[0]["id"], rows[0]["messages"], len(rows))


def test_text_cannot_steer_the_terminal_or_forge_the_mask(run):
    row = rows_of(run.iteration(1).samples)[0]
    honest = trained_lines(agentr("show", run.folder).stdout)
    row["task"] = "a\x1b]0;title\x07"
    row["messages"][3]["content"] = "\x1b[2J\x9b\rTRAINED | no\u2028\u202ecafé\nTRAINED | nor this"
    run.iteration(1).samples.write_text(json.dumps(row))
    text = agentr("show", run.folder).stdout
    assert all(line.isprintable() for line in text.split("\n"))
    assert r"\x1b[2J\x9b\rTRAINED | no\u2028\u202ecafé" in text and trained_lines(text) == honest


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--task", "cake"], "One task with revisions is 'blackstone stairs'"),
        (["--id", "xyz"], "holds no row 'xyz'"),
        (["--id", ""], "Give more of it"),
        (["--iteration", 4], "iter-04 holds no samples"),
    ],
)
def test_no_such_revision(run, arguments, words):
    result = agentr("show", run.folder, *arguments)
    assert result.exit_code == 2 and words in result.stderr
