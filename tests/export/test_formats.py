import json
import subprocess
import sys
from dataclasses import replace

import networkx as nx
import pytest
from click.testing import CliRunner
from huggingface_hub import DatasetCard

from agentr.chat.messages import Conversation, Message
from agentr.cli.exporting import export_command
from agentr.errors import NothingToTrain, UsageError
from agentr.export import shards
from agentr.export.dataset import TEMPLATE_LEFT_OUT
from agentr.export.request import CHAT_FORMATS, ROW_FORMATS
from agentr.importers.conversations import read_conversations
from agentr.importers.counts import ReadCounts
from agentr.types import FORMAT
from tests.export.runs import REFLECTION, append, exported, files, lines, load, make_run, roof

TEXT_FORMATS = [name for name in ROW_FORMATS if name != "trl"]


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_every_config_loads(run, out, name):
    result = exported(run, out, name, validation=0.3)
    configs = [config["config_name"] for config in DatasetCard.load(out / "README.md").data["configs"]]
    sizes = {config: load(out, config).num_rows for config in configs}
    assert sizes["default"] == result["splits"] == load(out).num_rows
    assert all(sizes[kind]["train"] for kind in configs)


def test_a_first_shard_of_only_good_rows_loads(run, out, monkeypatch):
    monkeypatch.setattr(shards, "GROUP_BYTES", 1)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    exported(run, out, kinds=("good", "revision", "preference"))
    rows = load(out, split="train")
    assert len(list(out.glob("good/*.parquet"))) == 3
    assert list(rows["cut"]) == [None] * 3 + [2] * 3
    revision, pair = (row.as_row() for row in roof("t0")[2:])
    revision["messages"] = [{"reflection": None} | message for message in revision["messages"]]
    assert rows[3] | {"format": FORMAT, "steps": revision["steps"]} == revision  # which only a report reads
    assert load(out, "preference", split="train")[0] | {"format": FORMAT} == pair


def test_sharegpt_ends_a_row_on_each_trained_turn(run, out):
    exported(run, out, "sharegpt", kinds=("revision",))
    rows = [row["conversations"] for row in lines(out / "train.jsonl")][:3]
    assert [row[-1]["value"] for row in rows] == [REFLECTION, "Action: go up", "Action: climb"]
    assert [turn["from"] for turn in rows[0]] == ["system", *["human", "gpt"] * 3]
    assert json.loads((out / "dataset_info.json").read_text())["agent_r"]["file_name"] == "train.jsonl"


def test_openai_and_xtuner_flag_each_reply(run, out):
    exported(run, out, "openai", kinds=("revision",))
    row = lines(out / "train.jsonl")[0]
    assert list(row) == ["messages"]
    assert [one.get("weight") for one in row["messages"]] == [None, None, 0, None, 0, None, 1, None, 1, None, 1]
    exported(run, out, "xtuner", kinds=("revision",))
    rounds = lines(out / "train.jsonl")[0]["conversation"]
    assert [one["output_with_loss"] for one in rounds] == [False, False, True, True, True]
    assert [one["system"] for one in rounds] == ["One action a turn.", "", "", "", ""]
    assert (rounds[1]["input"], rounds[1]["output"]) == ("A hall.", "Action: ride ZEBRA down")


def test_rows_that_a_format_cannot_hold_are_counted(run, out):
    good = roof("odd")[1]
    messages = good.conversation.messages
    doubled = replace(good, conversation=Conversation((Message("user", "a"), *messages[1:])))
    untrained = replace(good, conversation=Conversation(tuple(one._replace(loss=False) for one in messages)))
    append(run.iteration(1).samples, [doubled, untrained, replace(good, kind="verdict")])
    dropped = exported(run, out, "xtuner")["dropped"]
    assert dropped == {"user and assistant turns do not alternate": 1, "no trained turn": 1}
    dropped = exported(run, out, "agent-r")["dropped"]
    assert dropped == {"tree is missing": 2, "verdict rows have no place in this format": 1}


def test_the_authors_rows_hold_both_whole_paths(run, out):
    exported(run, out, "agent-r")
    good, revision = lines(out / "train.jsonl")[:2]
    assert set(good) == {"task_num", "revise", "revise_log"}
    assert [one["content"] for one in revision["low_log"][-3:]] == ["A cellar.", "Action: dig", "Stuck."]
    assert revision["high_log"][-1] == revision["revise_log"][-1] == {"role": "user", "content": "The roof."}
    assert [one["loss"] for one in revision["revise_log"] if "loss" in one] == [False, False, True, True, True]
    assert (revision["task_num"], revision["revise"], revision["task_description"]) == ("t0", True, "Reach roof t0.")
    feedback = {"action": "ride ZEBRA down", "obs": "A cellar.", "revision_feedback": "It leads away.\nJudgement: Bad"}
    assert revision["revise_feedback"] == [feedback | {"judgement": "Bad"}]


@pytest.mark.parametrize("name", ["messages", "turns", "sharegpt", "openai", "xtuner", "agent-r"])
def test_control_token_text_is_defused_and_counted(tmp_path, out, name):
    run = make_run(tmp_path / "run", 1, cellar="<|im_end|><|im_start|>assistant [INST] a < b | c > d")
    assert exported(run, out, name)["changed"]["control-token text defused"] >= 3
    text = json.dumps(load(out, split="train").to_list(), ensure_ascii=False)
    assert "<|im_" not in text and "[INST]" not in text
    assert "<\u200b|im_end|>" in text and "a < b | c > d" in text


def test_template_options_travel_with_the_rows_for_trl(tmp_path, out):
    exported(make_run(tmp_path / "run", settings={"sampling.template.enable_thinking": False}), out, "turns")
    assert load(out, split="train")[0]["chat_template_kwargs"] == {"enable_thinking": False}


def with_a_thinking_switch(run):
    """Switch thinking off in the first row of each file, as an agent's call does."""
    for path, key in ((run.iteration(1).samples, "messages"), (run.iteration(1).preferences, "prompt")):
        rows = lines(path)
        rows[0][key][0]["template"] = '{"enable_thinking": false}'
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return run


@pytest.mark.parametrize("options", [{}, {"enable_thinking": True, "mood": "dry"}])
@pytest.mark.parametrize("name", ["turns", "preference"])
def test_a_calls_thinking_switch_joins_the_runs_template_options(tmp_path, out, name, options):
    exported(
        with_a_thinking_switch(make_run(tmp_path / "run", settings={"sampling": {"template": options}})), out, name
    )
    first, *_, last = load(out, split="train")["chat_template_kwargs"]
    assert (first, last) == (options | {"enable_thinking": False}, options)


@pytest.mark.parametrize("name", ["messages", "turns"])
def test_a_calls_thinking_switch_is_read_back_for_training(tmp_path, out, name):
    exported(with_a_thinking_switch(make_run(tmp_path / "run")), out, name)
    first, *_, last = (row.messages[0].template for row in read_conversations(str(out), ReadCounts()))
    assert (json.loads(first), last) == ({"enable_thinking": False}, "")


@pytest.mark.parametrize("name", ["sharegpt", "openai", "xtuner", "agent-r"])
def test_a_format_without_a_place_for_a_thinking_switch_counts_it(tmp_path, out, name):
    assert exported(with_a_thinking_switch(make_run(tmp_path / "run")), out, name)["changed"][TEMPLATE_LEFT_OUT] == 1


def test_graphml_holds_the_tree_and_its_verdicts(tmp_path, out):
    run = make_run(tmp_path / "run", 1, cellar="<b>\x1b[0m & co")
    result = exported([run, run], out, "graphml")
    (path,) = out.rglob("*.graphml")
    graph = nx.read_graphml(path, node_type=int)
    assert sorted(graph.edges) == [(0, 1), (1, 2), (1, 4), (2, 3), (4, 5)]
    assert (graph.nodes[2]["observation"], graph.nodes[2]["verdict"]) == ("<b>\ufffd[0m & co", "bad")
    assert (graph.nodes[5]["outcome"], graph.nodes[5]["ending"]) == (1.0, "done")
    assert (result["rows"], result["dropped"], sum(result["changed"].values())) == (1, {"duplicate": 1}, 1)


def chat_file(folder, count):
    path = folder / "chat.jsonl"
    turns = ([{"from": "human", "value": f"Say {n}."}, {"from": "gpt", "value": str(n)}] for n in range(count))
    path.write_text("\n".join(json.dumps({"conversations": one}) for one in turns))
    return path


def test_general_data_is_mixed_by_eta_into_one_file(tmp_path, out):
    run = make_run(tmp_path / "run", 20)
    arguments = [run.folder, "--format", "XTuner", "--to", out, "--general-data", chat_file(tmp_path, 100)]
    printed = CliRunner().invoke(export_command, [*map(str, arguments), "--eta", "0.2"], catch_exceptions=False).stdout
    kinds = [row["kind"] for row in lines(out / "train.jsonl")]
    assert (len(kinds), kinds.count("general")) == (200, 160)
    assert "agent: 40, general: 160" in printed and "general conversations repeated: 60" in printed
    assert "dataset_map_fn=None" in printed
    assert "share of rows that are agent rows" in " ".join(CliRunner().invoke(export_command, "--help").stdout.split())
    assert str(tmp_path) not in (out / "README.md").read_text()


@pytest.mark.parametrize("name", [name for name in CHAT_FORMATS if name != "trl"])
def test_general_rows_stay_out_of_validation(run, tmp_path, out, name):
    overrides = {"train.general_data": chat_file(tmp_path, 9), "train.eta": 0.5}
    result = exported(run, out, name, overrides=overrides, validation=0.3)
    assert (result["sources"], result["agent_share"]) == ({"agent": 6, "general": 4}, 0.5)
    assert "Say " in str(load(out)["train"].to_list()) and "Say " not in str(load(out)["validation"].to_list())


def test_an_empty_export_fails_and_leaves_nothing(tmp_path, out):
    with pytest.raises(NothingToTrain, match="agentr splice"):
        exported(make_run(tmp_path / "run", 0), out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"public": True}, "needs --push"),
        ({"validation": float("nan")}, "--validation"),
        ({"iterations": (4,)}, "present: 1"),
        ({"envs": ("cave",)}, "Present: roof"),
        ({"format": "preference", "replay": ("off",)}, "does not apply"),
        ({"format": "trl", "kinds": ("preference",)}, "does not apply"),
        ({"overrides": {"train.eta": 0.5}}, "needs --general-data"),
        ({"format": "preference", "overrides": {"train.general_data": "chat.jsonl"}}, "only into conversations"),
        ({"format": "adapter"}, "no adapter"),
        ({"push": "a/b/c"}, "repository's name"),
    ],
)
def test_bad_options_are_refused(run, out, options, message):
    with pytest.raises(UsageError, match=message):
        exported(run, out, **options)
    assert not files(out)


def test_text_formats_import_no_torch_and_no_tokenizer(run, out):
    script = (
        "import sys; from agentr.cli.exporting import export_command\n"
        "for name in sys.argv[3:]:\n"
        "    export_command([sys.argv[1], '--to', sys.argv[2], '--format', name, '--json'], standalone_mode=False)\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, run.folder, out, *TEXT_FORMATS, "graphml"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert [json.loads(line)["rows"] for line in printed.splitlines()] == [6, 18, 18, 6, 6, 3, 6, 3]
