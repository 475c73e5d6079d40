import json
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

from agentr.errors import AgentRError, UsageError
from agentr.export.folder import MANIFEST, replacing_export
from tests.export.runs import exported, files, make_run


def test_a_second_export_removes_its_own_stale_files_only(run, out):
    exported(run, out, validation=0.3)
    (out / "good/train-00001.parquet").write_text("mine")
    (out / "revision/train-00000.parquet").write_text("changed by me")
    exported(run, out, "openai")
    mine = {"good/train-00001.parquet", "revision/train-00000.parquet"}
    assert set(files(out)) == {MANIFEST, "README.md", "train.jsonl"} | mine


@pytest.mark.parametrize("name", ["README.md", "train.jsonl"])
def test_a_file_of_the_user_is_never_overwritten(run, out, name):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(UsageError, match="not written by an export"):
        exported(run, out, "openai")
    assert files(out) == {name: b"mine"}


def test_an_edited_card_is_never_overwritten_even_at_the_same_size(run, out):
    exported(run, out)
    edited = (out / "README.md").read_bytes().swapcase()
    (out / "README.md").write_bytes(edited)
    with pytest.raises(UsageError, match="was changed"):
        exported(run, out)
    assert files(out)["README.md"] == edited


def test_an_export_whose_manifest_lists_digests_is_replaced(run, out):
    out.mkdir()
    (out / "README.md").write_text("card")
    (out / MANIFEST).write_text(json.dumps({"format": 2, "files": {"README.md": [sha256(b"card").hexdigest()]}}))
    exported(run, out)
    assert files(out)["README.md"] != b"card"


def test_a_copy_of_an_export_is_replaced_as_the_export_is(run, out, tmp_path):
    exported(run, out)
    clone = shutil.copytree(out, tmp_path / "clone", copy_function=shutil.copyfile)  # as git does, without the times
    exported(run, clone, "openai")
    assert set(files(clone)) == {MANIFEST, "README.md", "train.jsonl"}


def test_a_failed_export_leaves_the_last_one(run, out):
    exported(run, out)
    before = files(out)
    with run.iteration(1).samples.open("a") as stream:
        stream.write('{"torn')
    with pytest.raises(UsageError, match="line 7"):
        exported(run, out, "turns")
    assert files(out) == before


def test_an_export_stopped_while_moving_files_is_replaced_cleanly(run, out, monkeypatch):
    exported(run, out)
    move = Path.replace

    def stop_at_the_data(path, target):
        if path.name == "train.jsonl":
            raise KeyboardInterrupt
        return move(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", stop_at_the_data)
        exported(run, out, "sharegpt")
    exported(run, out, "preference")
    assert set(files(out)) == {MANIFEST, "README.md", "preference/train-00000.parquet"}


def test_two_exports_cannot_share_a_folder(run, out):
    with replacing_export(out), pytest.raises(AgentRError, match="Another export"):
        exported(run, out)


def test_a_manifest_cannot_name_files_outside(run, out):
    out.mkdir()
    (out / MANIFEST).write_text(json.dumps({"format": 1, "files": {"../run/config.json": []}}))
    with pytest.raises(UsageError, match="damaged"):
        exported(run, out)


def test_the_card_says_how_the_data_was_made(run, out):
    exported(run, out, license="mit")
    card = DatasetCard.load(out / "README.md")
    assert card.data.license == "mit"
    expected = ["model-generated", "SmolLM2-135M-Instruct", "3 (75.0%)", "Roof is ours (MIT).", '"beta":0.25']
    for text in [*expected, "| revision | train | 3 |", "ride ZEBRA down", "load_dataset(", "agent-r 0."]:
        assert text in card.text


def test_the_card_leaks_nothing_and_text_stays_text(tmp_path, out):
    markup = "\n```\n<script>x</script> ![i](http://example.invalid/i.png) [a](b) | *c*\n# Title\n---\n"
    settings = {
        "model": "/home/PRIVATE/tiny",
        "adapter": "/home/PRIVATE/adapter",
        "server": "http://PRIVATE.invalid/v1",
        "tasks": "/home/PRIVATE/tasks.txt",
        "envs.roof": {"data": "/home/PRIVATE", "url": "http://PRIVATE.invalid", "pass": "PRIVATE", "level": "easy"},
    }
    exported(make_run(tmp_path / "run", cellar=markup, credit=markup, settings=settings), out)
    assert not any(b"PRIVATE" in content or bytes(tmp_path) in content for content in files(out).values())
    html = MarkdownIt().enable("table").render(DatasetCard.load(out / "README.md").text)
    assert html.count("&lt;script&gt;") == 2 and "easy" in html
    assert [html.count(tag) for tag in ("<script", "<img", "<em>", "<h1>", "<a ")] == [0, 0, 0, 1, 1]
