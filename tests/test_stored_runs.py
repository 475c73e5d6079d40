"""What a release stored must open whole in every later one."""

import gzip
import json
import pkgutil
import shutil
from dataclasses import replace

import pytest

from agentr.chat.text_protocol import spelled_out
from agentr.export.request import ROW_FORMATS
from agentr.model.loading import attach_adapter
from agentr.store.record import read_record
from agentr.store.run import Run
from agentr.store.samples import read_preferences, read_samples
from agentr.store.trees import load_tree, save_tree
from agentr.store.verdicts import load_verdicts
from tests import stored_world, tiny
from tests.support import ROOT, Scripted, agentr, rows_of

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def run(tmp_path):
    return Run(shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run"))


def samples_of(folder):
    """Whatever format they were stored in, with the id that they were stored under."""
    path = Run(folder).iteration(1).samples
    assert [sample.id for sample in read_samples(path)] == [row["id"] for row in rows_of(path)]
    return [replace(sample, format=0) for sample in read_samples(path)]


def test_format_1_opens_whole(run, tmp_path):
    iteration = run.iteration(1)
    assert read_record(run).settings.search.simulations == 2
    for path in iteration.tree_paths():
        save_tree(load_tree(path), tmp_path / "again.json")
        assert json.loads((tmp_path / "again.json").read_text())["nodes"] == json.loads(path.read_text())["nodes"]
    for path in iteration.verdicts.iterdir():
        stored = json.loads(path.read_text())
        assert len(load_verdicts(path, stored["judge"])) == len(stored["verdicts"]) > 0
    exported = agentr("export", run.folder, "--format", "openai", "--to", tmp_path / "data", "--json")
    assert exported.json["rows"] == len(rows_of(iteration.samples)) > 0
    adapted = attach_adapter(tiny.model(vocab_size=len(tiny.tokenizer())), iteration.adapter)
    assert any(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_format_1_resumes_as_finished_and_splices_to_the_same_rows(run, tmp_path, scripted):
    resumed = agentr("self-train", "--config", ROOT / "tests/fixtures/run-format-1.toml", "--out", run.folder, "--json")
    assert [row["iteration"] for row in resumed.json["iterations"]] == [0, 1]
    assert agentr("splice", run.folder, "--judge", "actor", "--out", tmp_path / "copy").exit_code == 0
    again, stored = samples_of(tmp_path / "copy"), samples_of(run.folder)
    assert len(again) == len(stored)
    # Verdict rows are labelled by the tree's evidence, and that release saw less of it.
    again, stored = ([row for row in rows if row.kind != "verdict"] for rows in (again, stored))
    # It also trained two looks that led to a step which is refused in the replay.
    old = stored[4].conversation
    masked = tuple(each._replace(loss=False) if each.content.endswith("look") else each for each in old.messages)
    stored[4] = replace(stored[4], conversation=replace(old, messages=masked))
    assert again == stored
    assert scripted.requests == []


def stored_run(name, folder, protocol):
    """A copy of a fixture, and beside it the model that it names, whose chat template has this protocol."""
    run, model = Run(shutil.copytree(FIXTURES / name, folder / "run")), folder / "tiny-model"
    stored_world.save_tokenizer(model, protocol)
    run.config.write_text(run.config.read_text().replace('"tiny-model"', json.dumps(str(model))))
    return run, model


def exported(folder, form, without=None):
    to = folder.with_name(f"{folder.name}-{form}")
    assert agentr("export", folder, "--format", form, "--to", to).exit_code == 0
    files = stored_world.exported_rows(to)
    return {name: [{key: row[key] for key in row.keys() - {without}} for row in rows] for name, rows in files.items()}


@pytest.mark.parametrize(
    ("name", "protocol"),
    [("run-format-1", "text"), ("tools-text-format-1", "text"), ("tools-native-format-1", "native")],
)
def test_format_1_exports_the_rows_that_its_release_did(name, protocol, tmp_path):
    run, _ = stored_run(name, tmp_path, protocol)
    released = json.loads(gzip.decompress((FIXTURES / f"format-1-exports/{name}.json.gz").read_bytes()))
    assert released.keys() == set(ROW_FORMATS)
    # They now mark their reflections too, as any run's do. The release answered each with "ok.".
    for row in (row for rows in released["messages"].values() for row in rows):
        messages = row["messages"]
        for message, answer in zip(messages, [*messages[1:], {"content": ""}], strict=True):
            reflects = answer["content"] in ("ok.", "<tool_response>\nok.\n</tool_response>")
            message["reflection"] = reflects or None
    for form, rows in released.items():
        assert exported(run.folder, form) == rows, form


@pytest.mark.parametrize("protocol", ["text", "native"])
def test_format_1_tool_runs_report_and_splice_to_the_same_rows(protocol, tmp_path):
    run, _ = stored_run(f"tools-{protocol}-format-1", tmp_path, protocol)
    assert agentr("report", run.folder, "--json").json["trees"] == 2
    assert agentr("splice", run.folder, "--out", tmp_path / "copy").exit_code == 0
    for form in ("trl", "turns", "openai"):
        assert exported(tmp_path / "copy", form, without="id") == exported(run.folder, form, without="id")


@pytest.mark.parametrize("protocol", ["text", "native"])
def test_format_1_resumes_in_the_protocol_that_it_began_with(protocol, tmp_path, monkeypatch):
    run, model = stored_run(f"tools-{protocol}-format-1", tmp_path, "native")  # a new run would call natively
    kept, lost = run.iteration(1).tree_paths()
    before, untouched = load_tree(lost), kept.read_bytes()
    lost.unlink()
    sampler, asked_for = Scripted(stored_world.shopper), []

    def make_sampler(settings, today):
        asked_for.append(settings.sampling.tools)
        return sampler

    monkeypatch.setattr("agentr.samplers.backends.make_sampler", make_sampler)
    given = ("--config", FIXTURES / "tools-format-1.toml", "--model", model, "--out", run.folder)
    assert agentr("build-trees", *given).exit_code == 0
    after = load_tree(lost)
    assert asked_for == [protocol] and kept.read_bytes() == untouched
    assert spelled_out(after.opening) == spelled_out(before.opening)
    assert [node.turn.as_reply().whole for node in after.nodes] == [node.turn.reply for node in before.nodes]
    assert agentr("splice", run.folder, "--json").json["revision"] == 2
    assert agentr("export", run.folder, "--format", "openai", "--to", tmp_path / "data", "--json").json["rows"] == 4


def test_format_2_opens_whole_with_its_calls_and_reasoning(tmp_path):
    run, _ = stored_run("run-format-2", tmp_path, "native")
    iteration = run.iteration(1)
    for path in iteration.tree_paths():
        save_tree(load_tree(path), tmp_path / "again.json")
        assert json.loads((tmp_path / "again.json").read_text())["nodes"] == json.loads(path.read_text())["nodes"]
    for path, read in ((iteration.samples, read_samples), (iteration.preferences, read_preferences)):
        for row, stored in zip(read(path), rows_of(path), strict=True):
            assert stored.items() <= row.as_row().items()
    revision = next(sample for sample in read_samples(iteration.samples) if sample.kind == "revision")
    wrong, reflection, right, _ = (each for each in revision.conversation.messages if each.role == "assistant")
    assert (wrong.loss, reflection.reflection, right.loss, right.reasoning) == (False, True, True, "I need the stock.")
    assert [call.arguments["item"] for call in right.tool_calls] == ["tar", revision.task]
    assert agentr("report", run.folder, "--json").json["trees"] == 2
    assert len(exported(run.folder, "openai")["train.jsonl"]) == len(rows_of(iteration.samples))
    adapted = attach_adapter(tiny.model(vocab_size=len(tiny.tokenizer())), iteration.adapter)
    assert any(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_format_2_resumes_as_finished_and_splices_to_the_same_rows(tmp_path, scripted):
    run, model = stored_run("run-format-2", tmp_path, "native")
    given = ("--config", FIXTURES / "run-format-2.toml", "--model", model, "--out", run.folder)
    assert [row["iteration"] for row in agentr("self-train", *given, "--json").json["iterations"]] == [0, 1]
    assert agentr("splice", run.folder, "--out", tmp_path / "copy").exit_code == 0
    assert samples_of(tmp_path / "copy") == samples_of(run.folder)
    assert scripted.requests == []


@pytest.mark.parametrize(
    "path",
    [
        *(f"agentr:{name}" for name in ("AgentRError", "Step", "Tool", "ToolEnv")),
        *(f"agentr:{name}" for name in ("build_trees", "compare", "evaluate", "rl", "self_train", "splice", "train")),
        *(f"agentr.envs.tools:{name}" for name in ("Tool", "ToolCall", "ToolEnv")),
        "agentr.chat.grammar:Grammar",
        "agentr.chat.replies:Reply",
        "agentr.chat.replies:answer_start",
        "agentr.envs.contract:Played",
        "agentr.errors:EnvironmentFault",
    ],
)
def test_an_import_path_that_a_release_documented_still_works(path):
    assert callable(pkgutil.resolve_name(path))


def test_a_newer_format_is_refused(run):
    run.config.write_text(json.dumps(json.loads(run.config.read_text()) | {"format": 99}))
    result = agentr("splice", run.folder)
    assert result.exit_code == 2 and "Upgrade" in result.stderr


def test_the_bundled_sample_splices_and_exports_without_a_model(tmp_path, monkeypatch):
    from datasets import load_dataset

    monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda *_: pytest.fail("a model was wanted"))
    sample = shutil.copytree(ROOT / "data/sample-run", tmp_path / "sample")
    spliced = agentr("splice", sample, "--out", tmp_path / "run", "--json").json
    assert samples_of(tmp_path / "run") == samples_of(sample)
    assert agentr("export", tmp_path / "run", "--to", tmp_path / "data").exit_code == 0
    loaded = load_dataset(str(tmp_path / "data"), "revision", cache_dir=str(tmp_path / "cache"))
    assert len(loaded["train"]) == spliced["revision"] > 0
    assert sum(path.stat().st_size for path in (ROOT / "data").rglob("*")) < 1_000_000


def test_a_format_1_rl_run_reports_and_trains_on_from_its_state(tiny_model, tmp_path):
    run = Run(shutil.copytree(ROOT / "tests/fixtures/rl-format-1", tmp_path / "run"))
    run.config.write_text(run.config.read_text().replace('"tiny"', json.dumps(tiny_model)))
    assert agentr("report", run.folder).exit_code == 0
    given = ("--config", ROOT / "tests/fixtures/rl-format-1.toml", "--model", tiny_model, "--out", run.folder)
    result = agentr("rl", *given, "--steps", 2, "--json")
    assert "goes on after step 1" in result.stderr and result.json["steps"] == 2
    assert result.json["after"]["revision_from_failure_tasks"] == 1
