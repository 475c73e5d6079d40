import json

import pytest

from agentr.store.migrations import current
from tests import tiny
from tests.chat.test_template import family
from tests.importers.dialects import ANSWER, DIALECTS, REFERENCE, TAGGED, TOOLS, said
from tests.report import desk
from tests.report.runs import imported, items_of, logged, sample_run
from tests.support import ROOT, agentr, rows_of, sets

AIRLINE = ROOT.parent / "shared/data/tau-bench/gpt-4o-airline.json"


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
    messages = current(rows[0], "the sample")["messages"]
    assert (shown["id"], shown["messages"], shown["matches"]) == (rows[0]["id"], messages, len(rows))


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


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A model's folder with Qwen2.5's template and no weights."""
    folder = tmp_path_factory.mktemp("qwen")
    family("qwen2_5").tokenizer.save_pretrained(folder)
    tiny.model(max_position_embeddings=100_000).config.save_pretrained(folder)
    return folder


def written(tmp_path, *rows):
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    return tmp_path / "rows.json"


def trained_spans(row):
    return [span["text"] for span in row["spans"] if span["loss"]]


def test_a_files_rows_are_shown_as_they_would_be_trained(qwen, tmp_path):
    good = {"traj": [*REFERENCE, said("user", "Thanks.")], "tools": TOOLS}
    path = written(tmp_path, good, good | {"reward": 0}, {"prompt": "long " * 999, "completion": "No."})
    shown = agentr("show", path, "--model", qwen, *sets(train__max_length=2000), "--json").json
    (row,) = shown["rows"]
    own = family("qwen2_5").tokenizer.apply_chat_template(REFERENCE, tools=TOOLS, tokenize=False)
    assert "".join(span["text"] for span in row["spans"]) + "\n" == own
    assert trained_spans(row) == [f"{TAGGED}<|im_end|>", f"{ANSWER}<|im_end|>"]
    assert shown["skipped"] == {"skipped: reward of 0 or less (see train.min_reward)": 1, "too_long": 1}
    assert shown["changed"] == {"cut: trailing observation": 1}
    assert len(agentr("show", path, "--model", qwen, *sets(train__min_reward=0), "--json").json["rows"]) == 3


def test_a_files_text_cannot_steer_the_terminal_or_forge_the_mask(qwen, tmp_path):
    path = written(tmp_path, {"prompt": "\x1b[2J\nTRAINED | no", "completion": "Yes.", "reward": 1})
    text = agentr("show", path, "--model", qwen).stdout
    assert all(line.isprintable() for line in text.split("\n"))
    assert trained_lines(text) == ["Yes.<|im_end|>"] and "Rows to train on: 1." in text


def test_a_pair_is_one_row_of_two_sequences(qwen, tmp_path):
    path = written(tmp_path, {"prompt": "Where?", "chosen": "Up.", "rejected": "Down."})
    (row,) = agentr("show", path, "--model", qwen, *sets(train__objective="dpo"), "--json").json["rows"]
    assert (trained_spans(row), row["sequence_starts"]) == (["Up.<|im_end|>", "Down.<|im_end|>"], [0, 2])
    shown = agentr("show", path, "--model", qwen, "--json").json
    assert (shown["rows"], shown["skipped"]) == ([], {"skipped: preference row": 1})


def test_a_file_needs_a_model(tmp_path):
    result = agentr("show", written(tmp_path, DIALECTS["openai"]))
    assert result.exit_code == 2 and "--model" in result.stderr


@pytest.mark.skipif(not AIRLINE.is_file(), reason="tau-bench's logs are not here")
def test_tau_benchs_solved_episodes_get_in(qwen):
    shown = agentr("show", AIRLINE, "--model", qwen, *sets(train__max_length=100_000), "--json").json
    solved = [record["traj"] for record in json.loads(AIRLINE.read_text()) if record["reward"]]
    calls = [sum(len(message.get("tool_calls") or ()) for message in messages) for messages in solved]
    assert ["".join(trained_spans(row)).count('<tool_call>\n{"name": "') for row in shown["rows"]] == calls
    assert (len(shown["rows"]), list(shown["skipped"].values())) == (84, [116])


def test_the_first_row_is_printed_without_reading_the_rest(run, qwen):
    samples = run.iteration(1).samples
    lines = samples.read_text().splitlines(keepends=True)
    samples.write_text("".join([*lines[:25], "not a row\n"]))
    for more in ([], ["--id", json.loads(lines[0])["id"]]):
        result = agentr("show", run.folder, *more)
        assert result.exit_code == 0 and "-- the step that is blamed --" in result.stdout
    rows = agentr("show", run.folder, "--model", qwen, "--limit", 2).stdout
    assert "Row 2:" in rows and "Row 3:" not in rows and "Add --all" in rows
    too_long = agentr("show", run.folder, "--model", qwen, *sets(train__max_length=9))
    assert too_long.exit_code == 0 and "20 skipped: longer than" in too_long.stdout
    every = agentr("show", run.folder, "--model", qwen, "--all")
    assert every.exit_code == 2 and "Row 25:" in every.stdout and "line 26" in every.stderr
    as_json = agentr("show", run.folder, "--model", qwen, "--json")
    assert as_json.exit_code == 2 and '"rows"' not in as_json.stdout


def test_failures_are_printed_as_the_server_got_them_with_their_findings(diagnosed):
    text = agentr("show", diagnosed, "--failures", "--limit", 1).stdout
    system = [line.partition(" | ")[2] for line in text.splitlines() if "system |" in line]
    assert system == [desk.PROMPT[0]["content"]] and "<tool" not in text and "Your tools" not in text
    assert "blamed      step 2 | refund(" in text and "find_order | {" in text and "-- a better reply --" in text


def test_logs_without_rows_show_their_episodes(tmp_path):
    episodes = [logged(task, None, "Sold.") for task in range(7)]
    text = agentr("show", imported(tmp_path, *episodes)).stdout
    assert text.count(": no reward") == 5 and "None of the 7 episodes has a reward." in text


def test_the_reason_beside_a_reward_is_shown(tmp_path):
    folder = imported(tmp_path, logged(1, 0, "Sold.") | {"reason": "The wrong lot."})
    assert "reason | The wrong lot." in agentr("show", folder, "--failures").stdout
    agentr("report", folder)
    assert "The wrong lot." in items_of((folder / "report.html").read_text())["episode-1-1"]["texts"]
