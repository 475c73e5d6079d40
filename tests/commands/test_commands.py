"""The commands as a user runs them, with a scripted actor and, where there is training, a tiny real model."""

import asyncio
import json
import shutil
import subprocess
import sys
import threading

import pytest

import agentr as package
from agentr.chat.verdicts import QUESTION
from agentr.errors import RequestFault
from agentr.evaluation.measures import wilson_interval
from agentr.store.run import Run
from tests.samplers.fake_server import FakeServer, chat
from tests.support import ROOT, VAULT, agentr, choosing, in_background, rows_of, sets, vault_player
from tests.worlds import Flaky, Lamp

SMALL = sets(search__simulations=2, search__rollouts=3, search__depth=5, splice__max_pairs=3, splice__max_good=1)
TRAINING = sets(train__epochs=1, train__rank=2, eval__tasks=3, train__gradient_checkpointing="false")
PAPER = sets(search__adaptive="false", splice__judge="actor")
LAMP_PLAYER = choosing("take", "strike", "look")


def build(run, *more, env=VAULT, model="m"):
    return agentr("build-trees", "--env", env, "--model", model, "--tasks", 4, "--out", run, "--json", *SMALL, *more)


def self_train(run, model, *more, env=VAULT):
    given = ("--env", env, "--model", model, "--tasks", 3, "--out", run, "--json")
    return agentr("self-train", "--iters", 2, *given, *SMALL, *TRAINING, *more)


def forbid_models(monkeypatch):
    monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda *_: pytest.fail("a sampler was made"))
    monkeypatch.setattr("agentr.stages.train.load_text", lambda *_: pytest.fail("a tokenizer was loaded"))


def test_help_imports_no_torch():
    code = "import sys\nfrom agentr.cli.main import main\nmain(['--help'], standalone_mode=False)\nprint(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "self-train" in output and not {"torch", "transformers"} & set(output.split())


@pytest.mark.parametrize(
    ("module", "unneeded"),
    [
        ("agentr", {"asyncio", "pydantic"}),
        ("agentr.cli.main", {"psutil", "pydantic", "tqdm"}),
        ("agentr.commands.evaluate", {"aiohttp", "jsonschema", "yaml"}),
    ],
)
def test_a_start_leaves_out_libraries_that_only_some_work_needs(module, unneeded):
    code = f"import sys, {module}\nprint(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert module in loaded and not unneeded & loaded


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--tasks", "missing.txt"], "--tasks missing.txt"),
        (["--tasks", "0"], "--tasks"),
        (["--alpha", "high"], "--alpha"),
        (["--judge", "oracle"], "splice.judge"),
        (["--set", "search.simulation=3"], "Did you mean search.simulations?"),
        (["--set", "rollouts=3"], "Did you mean search.rollouts?"),
        (["--set", "search.width"], "KEY=VALUE"),
        (["--set", "config=x"], "Unknown setting config"),
        (["--set", "envs.vault.places=99"], "places must lie"),
        (["--set", "train.general_data=missing.jsonl"], "missing.jsonl"),
        (["--config", "missing.toml"], "missing.toml"),
        (["--adapter", "nowhere"], "not an adapter"),
        (["--backend", "openai", "--server", "http://127.0.0.1:1/v1"], "cannot sample from an adapter"),
        (["--backend", "vllm-server"], "--server"),
        (["--server", "127.0.0.1:1"], "/v1"),
    ],
)
def test_bad_input_is_one_line_before_any_model_loads(arguments, named, monkeypatch, tmp_path):
    forbid_models(monkeypatch)
    result = agentr("self-train", "--env", VAULT, "--model", "m", "--out", tmp_path / "run", *arguments)
    assert result.exit_code == 2 and named in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_a_chat_server_needs_no_torch_and_a_signal_ends_the_command_with_130(tmp_path):
    asked = threading.Event()

    async def never():
        asked.set()
        await asyncio.sleep(60)

    code = "import sys\nsys.modules.update(torch=None, transformers=None)\nfrom agentr.cli.main import main\nmain()"
    with in_background(FakeServer(never, chat("Action: force"))) as server:
        given = ["--env", VAULT, "--model", "m", "--backend", "openai", "--server", server.url, "--out", tmp_path]
        command = [sys.executable, "-c", code, "build-trees", "--tasks", "2", "--json", *given]
        with subprocess.Popen(command) as process:
            assert asked.wait(60)
            process.terminate()
        assert process.returncode == 130
        assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["trees"] == 2


def test_dora_is_refused_before_training(tmp_path, monkeypatch):
    forbid_models(monkeypatch)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 8, "use_dora": true}')
    (tmp_path / "adapter_model.safetensors").touch()
    result = self_train(tmp_path / "run", "m", "--adapter", tmp_path)
    assert result.exit_code == 2 and "DoRA" in result.stderr


def test_play_goes_through_the_parser_of_the_search():
    replies = ["Hm.", "**Action:** search rug", "Thought: No.\nAction: wait", "Action: take red key", "Action: unlock"]
    typed = "\ufeff" + "\r\n\r\n".join(map(json.dumps, [*replies, "Action: ignored"]))
    result = agentr("play", "--env", VAULT, "--task", "Red key in rug", "--json", input=typed)
    opening, *turns = map(json.loads, result.stdout.splitlines())
    assert "the red key is in the rug" in opening["observation"]
    assert [turn["action"] for turn in turns] == [None, "search rug", "wait", "take red key", "unlock"]
    assert (turns[2]["observation"], turns[-1]["reward"], turns[-1]["done"]) == ("ok.", 1, True)
    assert "Outcome: 0" in agentr("play", "--env", VAULT, input="force\n").stdout
    assert agentr("play", "--env", VAULT, "--json", input="look\n").exit_code == 2


def test_build_then_splice_then_splice_another_way(tmp_path, scripted):
    built = build(tmp_path, *PAPER).json
    assert (built["trees"], built["failed_tasks"], built["model_calls"]) == (4, 0, len(scripted.requests))
    assert built["solved_tasks"] > 0 and built["nodes"] > 40 and built["env_steps"] >= built["nodes"] - 4
    spliced = agentr("splice", tmp_path, "--json").json
    rows = rows_of(tmp_path / "iter-01/samples.jsonl")
    assert len({row["id"] for row in rows}) == len(rows) == spliced["revision"] + spliced["good"]
    asked = [tuple(r.messages) for r in scripted.requests if r.messages[-1].content.endswith(QUESTION)]
    assert spliced["judge_calls"] == len(asked) == len(set(asked)) > 0

    by_end = agentr("splice", tmp_path, "--judge", "end", "--replay", "off", "--json").json
    revisions = [row for row in rows_of(tmp_path / "iter-01/samples.jsonl") if row["kind"] == "revision"]
    assert {(row["judge"], row["replay"]) for row in revisions} == {("end", "off")} and by_end["cuts_found"] == 0
    again = agentr("splice", tmp_path, "--judge", "actor", "--replay", "verify", "--json").json
    assert again["judge_calls"] == 0 and rows_of(tmp_path / "iter-01/samples.jsonl") == rows


def test_samples_are_the_same_at_any_concurrency(tmp_path, scripted):
    scripted.jitter = True
    for concurrency in (1, 256):
        build(tmp_path / str(concurrency), "--concurrency", concurrency)
        agentr("splice", tmp_path / str(concurrency))
    one, many = ((tmp_path / name / "iter-01/samples.jsonl").read_bytes() for name in ("1", "256"))
    assert one == many and len(one) > 1000


def test_several_environments_share_a_run(tmp_path, scripted):
    scripted.policy = lambda r: LAMP_PLAYER(r) if "lamp" in r.messages[0].content else vault_player(r)
    assert build(tmp_path, "--env", "tests.worlds:Lamp").json["trees"] == 8
    assert set(agentr("splice", tmp_path, "--judge", "value", "--json").json["replay"]) == {"lamp", "vault"}


def test_a_failed_task_is_recorded_left_missing_and_retried(tmp_path, scripted, monkeypatch):
    def player(request):
        if "train-2" in request.messages[1].content and Flaky.broken:
            raise RequestFault("HTTP 400")
        return LAMP_PLAYER(request)

    scripted.policy = player
    monkeypatch.setattr(Flaky, "broken", {"train-1"})
    first = build(tmp_path, env="tests.worlds:Flaky")
    assert (first.exit_code, first.json["trees"], first.json["failed_tasks"]) == (1, 2, 2)
    assert {line["kind"] for line in rows_of(tmp_path / "errors.jsonl")} == {"EnvironmentFault", "RequestFault"}
    monkeypatch.setattr(Flaky, "broken", set())
    second = build(tmp_path, env="tests.worlds:Flaky")
    assert (second.exit_code, second.json["trees"], second.json["failed_tasks"]) == (0, 4, 0)


def test_gaps_and_stale_samples_are_pointed_out_and_a_copy_catches_up(tmp_path, scripted, monkeypatch):
    run, copy, scripted.policy = tmp_path / "run", tmp_path / "copy", LAMP_PLAYER
    monkeypatch.setattr(Flaky, "broken", {"train-1"})
    build(run, env="tests.worlds:Flaky")
    assert "lacks the trees of 1 failed" in agentr("splice", run, "--judge", "value").stderr
    assert agentr("splice", run, "--judge", "value", "--out", copy, "--json").json["trees"] == 3
    monkeypatch.setattr(Flaky, "broken", set())
    build(run, env="tests.worlds:Flaky")
    assert "older than its trees" in agentr("export", run, "--format", "openai", "--to", tmp_path / "data").stderr
    assert agentr("splice", run, "--judge", "value", "--out", copy, "--json").json["trees"] == 4


def test_a_splice_that_fails_everywhere_keeps_the_old_samples_and_its_flags_do_not_stick(tmp_path, scripted):
    def refuse(request):
        raise RequestFault("HTTP 400")

    build(tmp_path, *PAPER, *sets(search__simulations=4))  # so that every tree has a question for the judge
    agentr("splice", tmp_path, "--judge", "end", "--replay", "off")
    before, scripted.policy = rows_of(tmp_path / "iter-01/samples.jsonl"), refuse
    result = agentr("splice", tmp_path)
    assert result.exit_code == 1 and "HTTP 400" in result.stderr
    assert rows_of(tmp_path / "iter-01/samples.jsonl") == before != []


def test_a_moved_run_resumes(tmp_path, scripted):
    (tmp_path / "a").mkdir()
    shutil.copy(ROOT / "envs/vault.py", tmp_path / "a")
    build(tmp_path / "a/run", env=f"{tmp_path}/a/vault.py:Vault")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert build(moved / "run", env=f"{moved}/vault.py:Vault").exit_code == 0
    assert agentr("splice", moved / "run").exit_code == 0


def test_a_range_in_which_doing_nothing_reaches_alpha_gives_no_good_failures(tmp_path, scripted, monkeypatch):
    monkeypatch.setattr(Lamp, "reward_range", (-1, 1), raising=False)
    scripted.policy = choosing("take", "strike", "burn", "look")
    build(tmp_path, env="tests.worlds:Lamp")
    agentr("splice", tmp_path, "--judge", "end")
    assert {row["good_reward"] for row in rows_of(tmp_path / "iter-01/samples.jsonl")} == {1}


def test_an_environment_that_raises_on_stray_actions_still_gets_its_score(scripted, monkeypatch):
    monkeypatch.setattr(Lamp, "step", lambda self, action: {"look": ("Light.", 1, True)}[action])
    result = agentr("eval", "--env", "tests.worlds:Lamp", "--model", "m", "--json")
    assert (result.json["score"], result.json["recovery"]) == (1, None) and "wrong_actions()" in result.stderr


def test_what_a_child_process_prints_stays_out_of_the_json(tmp_path):
    source = "import os\nfrom tests.worlds import Lamp\nclass Loud(Lamp):\n def __init__(self): os.system('echo child')"
    (tmp_path / "loud.py").write_text(source)
    command = [sys.executable, "-m", "agentr", "play", "--env", f"{tmp_path}/loud.py:Loud", "--json"]
    result = subprocess.run(command, input="", capture_output=True, text=True, cwd=ROOT)
    assert json.loads(result.stdout) == {"observation": "A dark room, train-0."} and "child" in result.stderr


def test_an_actor_that_always_says_the_same_stops_the_run(tmp_path, scripted):
    scripted.policy = choosing("look")
    result = self_train(tmp_path, "m")
    assert result.exit_code == 1 and "0 pairs: best reward 0.00 is below alpha" in result.stderr
    assert [row["iteration"] for row in result.json["iterations"]] == [0]
    assert "below alpha" in agentr("splice", tmp_path).stderr


@pytest.mark.parametrize(("answer", "warning"), [("Hm.", "unparsed"), ("Judgement: Good", "all alike")])
def test_a_useless_judge_is_pointed_out(answer, warning, tmp_path, scripted):
    build(tmp_path, *PAPER)
    assert "Warning" not in agentr("splice", tmp_path, "--out", tmp_path.with_suffix(".fair")).stderr
    scripted.policy = lambda request: answer
    assert warning in agentr("splice", tmp_path).stderr


def test_each_iteration_uses_the_newest_adapter_and_a_run_resumes(tmp_path, scripted, tiny_model, monkeypatch):
    warm = sets(warm_start__demonstrations=2, splice__verdict_rows=2)
    first = self_train(tmp_path, tiny_model, *warm, "--iters", 1)
    used = len(scripted.requests)
    result = self_train(tmp_path, tiny_model, *warm, "--concurrency", 7).json
    assert [row["iteration"] for row in result["iterations"]] == [0, 1, 2]
    assert result["iterations"][:2] == first.json["iterations"]
    order = list(dict.fromkeys(adapter.parent.name for adapter in scripted.adapters))
    assert order == ["iter-00", "iter-01", "iter-02"]
    searched = [a.parent.name for a, r in zip(scripted.adapters, scripted.requests, strict=True) if r.temperature][-1]
    assert searched == scripted.adapters[used].parent.name == "iter-01"
    assert len({(tmp_path / name / "adapter/adapter_model.safetensors").read_bytes() for name in order}) == 3
    kinds = {row["kind"] for row in rows_of(tmp_path / "iter-02/samples.jsonl")}
    assert kinds == {"revision", "correction", "good", "verdict"}

    evaluated = agentr("eval", "--adapter", tmp_path, "--json").json
    assert (evaluated["score"], evaluated["tasks"]) == (result["iterations"][2]["score"], 3)
    other = tmp_path.with_suffix(".other")
    refused = agentr("splice", tmp_path, "--judge", "end")
    assert refused.exit_code == 2 and "--out" in refused.stderr
    assert agentr("splice", tmp_path, "--judge", "end", "--out", other).exit_code == 0
    assert agentr("train", other, "--set", "train.objective=sft", "--json").json["rows"] > 0

    forbid_models(monkeypatch)
    assert self_train(tmp_path, tiny_model, *warm).json == result
    for change, named in [(["--model", "other"], "model"), (sets(search__width=2), "search.width")]:
        refused = self_train(tmp_path, tiny_model, *warm, *change)
        assert refused.exit_code == 2 and f"made with {named} =" in refused.stderr


@pytest.mark.parametrize(
    ("attribute", "value", "named"),
    [
        ("instructions", "Something else.", "instructions of lamp"),
        ("tasks", lambda self, split: ["a", "b", "c", "d"], "list of training tasks"),
        ("reset", lambda self, task, seed: "Another room.", "first observation"),
    ],
)
def test_an_environment_that_changed_is_refused(attribute, value, named, tmp_path, scripted, monkeypatch):
    build(tmp_path, env="tests.worlds:Lamp")
    monkeypatch.setattr(Lamp, attribute, value)
    result = build(tmp_path, env="tests.worlds:Lamp")
    assert result.exit_code == 2 and named in result.stderr


KILLED = """
import os, sys, pathlib
from tests.support import Scripted, vault_player
import agentr.samplers.backends
agentr.samplers.backends.make_sampler = lambda *_: Scripted(vault_player)
write, left = pathlib.Path.write_bytes, [int(sys.argv.pop(1))]
def torn(path, data):
    left[0] -= path.parent.name in ("trees", "verdicts")
    if left[0] == 0:
        write(path, data[:40])
        os._exit(9)
    return write(path, data)
pathlib.Path.write_bytes = torn
from agentr.cli.main import main
main()
"""


def test_kills_in_mid_write_lose_nothing(tmp_path, scripted):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    expected = build(whole, *PAPER).json, agentr("splice", whole, "--json").json
    search = ["build-trees", "--env", VAULT, "--model", "m", "--tasks", "4", "--out", broken, *SMALL, *PAPER]
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", KILLED, "2", *search], cwd=ROOT).returncode == 9
    (broken / "metrics.jsonl").write_text('{"format": 1, "itera')
    assert build(broken, *PAPER).json | {"run": ""} == expected[0] | {"run": ""}
    assert subprocess.run([sys.executable, "-c", KILLED, "2", "splice", broken], cwd=ROOT).returncode == 9
    assert agentr("splice", broken, "--json").json["dropped"] == expected[1]["dropped"]
    assert rows_of(broken / "iter-01/samples.jsonl") == rows_of(whole / "iter-01/samples.jsonl")
    assert [line["stage"] for line in rows_of(broken / "metrics.jsonl")] == ["search", "splice"]


def test_the_date_is_pinned_in_the_record(tmp_path, monkeypatch, scripted):
    build(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"date": "2020-02-29"}))
    shutil.rmtree(tmp_path / "iter-01")
    days = []
    monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda settings, today: days.append(today) or scripted)
    build(tmp_path)
    assert [day.isoformat() for day in days] == ["2020-02-29"]


def test_a_second_writer_is_refused_and_keys_are_not_stored(tmp_path, scripted):
    with Run(tmp_path).locked():
        assert "Another command" in build(tmp_path).stderr
    (tmp_path / "keyed.py").write_text("from tests.worlds import Lamp\nclass K(Lamp):\n def __init__(s, api_key): ...")
    assert build(tmp_path / "run", *sets(envs__k__api_key="sk-123"), env=f"{tmp_path}/keyed.py:K").exit_code == 0
    assert not any(b"sk-123" in path.read_bytes() for path in (tmp_path / "run").rglob("*.json*"))


def test_evaluation_tasks_that_are_trained_on_are_pointed_out(tmp_path, scripted):
    (tmp_path / "tasks.txt").write_text("red key in drawer\n")
    result = self_train(tmp_path / "run", "m", "--tasks", tmp_path / "tasks.txt", *sets(eval__tasks=10), "--iters", 0)
    assert "not held out" in result.stderr
    assert json.loads((tmp_path / "run/iter-00/eval.json").read_text())["split"] == "train"


def test_recovery_starts_after_two_planted_steps_with_a_fresh_budget(scripted):
    scripted.policy = choosing("dance")
    short = sets(eval__max_turns=3, eval__from_failure="false")
    result = agentr("eval", "--env", VAULT, "--model", "m", "--tasks", 1, "--json", *short).json
    turns_seen = sorted(len(request.messages) // 2 - 1 for request in scripted.requests)
    assert turns_seen == [0, 1, 2, 2, 3, 4] and (result["score"], result["recovery"], result["tasks"]) == (0, 0, 1)
    planted = scripted.requests[1].messages
    scripted.requests.clear()
    agentr("eval", "--env", VAULT, "--model", "m", "--tasks", 1, "--seed", 9, *short)
    assert scripted.requests[1].messages == planted and planted[2].role == "assistant"
    assert wilson_interval(0.5, 100) == pytest.approx([0.4038, 0.5962], abs=1e-4)


def chat_file(path, count, words=3):
    turns = [{"role": "user", "content": "~" * words}, {"role": "assistant", "content": "Yes."}]
    path.write_text(
        "\n".join(json.dumps({"messages": [turns[0], turns[1] | {"content": str(n)}]}) for n in range(count))
    )
    return path


def test_train_on_a_file_with_general_data(tmp_path, tiny_model):
    agent, general = chat_file(tmp_path / "agent.jsonl", 40), chat_file(tmp_path / "chat.jsonl", 100)
    arguments = ("train", agent, "--model", tiny_model, "--out", tmp_path / "run", "--json", *TRAINING)
    result = agentr(*arguments, *sets(train__general_data=general))
    assert result.json["sources"] == {"agent": 40, "agent_distinct": 40, "general": 160, "general_distinct": 100}
    assert result.json["rows"] == 200 and result.json["loss"] > 0 and result.json["trained_tokens"] > 400
    assert "20% agent rows" in " ".join(agentr("train", "--help").stdout.split())


def test_rows_that_are_too_long_are_dropped_and_counted(tmp_path, tiny_model):
    long, limit = chat_file(tmp_path / "long.jsonl", 2, words=300), sets(train__max_length=256)
    result = agentr("train", long, "--model", tiny_model, "--out", tmp_path / "none", *limit)
    assert result.exit_code == 1 and "2 too_long" in result.stderr
    long.write_text(long.read_text() + "\n" + chat_file(tmp_path / "short.jsonl", 1).read_text())
    result = agentr("train", long, "--model", tiny_model, "--out", tmp_path / "some", "--json", *limit).json
    assert (result["rows"], result["dropped"]) == (1, {"too_long": 2})


def test_the_python_api_runs_the_steps_inside_a_running_loop(tmp_path, scripted, tiny_model):
    async def notebook():
        search = {"simulations": 2, "depth": 5}
        built = package.build_trees(env=VAULT, model=tiny_model, tasks=2, out=tmp_path, search=search)
        spliced = package.splice(tmp_path, splice={"judge": "value"})
        trained = package.train(tmp_path, train={"objective": "dpo", "dpo_sft": 0, "epochs": 1})
        return built, spliced, trained, package.evaluate(adapter=trained["adapter"], eval={"tasks": 2})

    built, spliced, trained, evaluated = asyncio.run(notebook())
    assert (built["trees"], evaluated["tasks"]) == (2, 2)
    assert trained["rows"] == spliced["preference"] > 0 and trained["first_loss"] == pytest.approx(0.693, abs=0.02)
    with pytest.raises(package.AgentRError, match="not a run"):
        package.splice(tmp_path / "nothing")


def test_the_transformers_backend_plays_a_real_model(tmp_path, tiny_model):
    result = build(tmp_path, *sets(sampling__max_tokens=6, search__depth=2), model=tiny_model).json
    assert result["trees"] == 4 and result["replies_without_action"] == result["model_calls"] > 0
