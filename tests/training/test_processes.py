"""Several real processes on a CPU must train as one does, and must end together."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor

from agentr.config import Engine, Settings, Train
from agentr.errors import UsageError
from agentr.model.source import weights_file
from agentr.online_rl.sampled import with_values
from agentr.samplers import backends
from agentr.training.distributed import group
from agentr.training.distributed.launch import launched
from agentr.training.distributed.parallel import ParallelTrainer
from agentr.training.distributed.rank import read_rank_info
from agentr.training.examples import Example, Tokens
from agentr.training.factory import open_trainer
from agentr.training.fitting import Checkpoint, fit, with_reference
from agentr.training.objectives import Clipped, Dpo, Sft
from agentr.training.packing import pack_tree, shard_batches, split_packed, split_padded
from agentr.training.scoring import Scorer
from agentr.training.trainer import Trainer
from tests import tiny
from tests.commands.test_commands import SMALL, TRAINING
from tests.support import ROOT, VAULT, Scripted, agentr, rows_of, sets, vault_player
from tests.training.ranks import LOOPBACK, PATIENCE, ranks
from tests.training.test_trainer import random_tree

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")

CPU = Engine(device="cpu", dtype="float32")
# Gemma 2 ties its head, and its trial of tree attention fails in the middle of a pass.
CASES = {
    "packed": ("llama", Train(rank=4, batch_tokens=60, gradient_checkpointing=False)),
    "checkpointed": ("llama", Train(rank=4, gradient_checkpointing=True)),
    "unpacked": ("gemma2", Train(rank=4, batch_tokens=100)),
    "all weights": ("tied", Train(rank="full", batch_tokens=60)),
}
TEAMS = {"ddp": (2, False), "fsdp": (3, True)}  # thirds of these weights are uneven
ACCELERATE = ["accelerate.commands.launch", "--use_fsdp", "--num_processes", 2, "--main_process_port"]
TORCHRUN = ["torch.distributed.run", "--nproc-per-node", 2, "--master-port"]
LAUNCHER_VARIABLES = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
LAUNCHER_VARIABLES |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in ("llama", "gemma2"):
        tiny.model(kind).save_pretrained(folder / kind)
    tiny.model(tie_word_embeddings=True).save_pretrained(folder / "tied")
    return folder


def settings_of(models, case="packed"):
    kind, train = CASES[case]
    return Settings(model=str(models / kind), engine=CPU, train=train)


def rows(seed=0):
    return [Example((sequence,), str(index % 3)) for index, sequence in enumerate(random_tree(seed))]


def flat(tensors):
    return torch.cat([torch.as_tensor(tensor).flatten() for tensor in tensors])


def gradients(trainer):
    """Whole, though each process may hold only slices."""
    with trainer._calls.together("gradients") if isinstance(trainer, ParallelTrainer) else nullcontext():
        found = {name: each.grad for name, each in trainer.parameters.items()}
        return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}


def offer_gradients(rank):
    Trainer.gradients = gradients


def rollouts(trainer):
    rng, examples = np.random.default_rng(0), rows(1)
    for example, scored in zip(examples, trainer.score([each.sequences[0] for each in examples], 0.7), strict=True):
        now = scored.logprobs
        noise = {name: now + rng.normal(0, 0.3, len(now)) for name in ("sampled", "before", "reference")}
        yield with_values(example, weights=rng.normal(size=len(now)), returns=now / 9, **noise)


def measure(models, folder):
    """All that a trainer gives, as tensors by name. The same code runs alone and as process 0."""
    found = {}
    for case in CASES:
        with open_trainer(settings_of(models, case), None, 0, critic=True) as trainer:
            found |= {f"{case} {name}": torch.as_tensor(each) for name, each in measure_one(trainer, folder / case)}
        with open_trainer(settings_of(models, case), folder / case, 1) as trainer:
            found[f"{case} reloaded"] = flat(each.logprobs for each in trainer.score(random_tree(5)))
    save_file(found, folder / "found.safetensors")


def measure_one(trainer, folder):
    generator, weights = torch.Generator().manual_seed(0), trainer.parameters
    trainer.restore({name: torch.randn(each.shape, generator=generator) / 10 for name, each in weights.items()})
    pairs = [Example(pair) for pair in zip(random_tree(2)[:7], random_tree(2)[7:], strict=False)]
    steps = {
        "sft": (rows(), Sft()),
        "one row": (rows()[:1], Sft()),  # the others have nothing to do
        "dpo": (with_reference(trainer, pairs), Dpo(0.1)),
        "rl": (list(rollouts(trainer)), Clipped(0.7, 0.2, 0.28, kl=0.05, entropy=0.1)),
    }
    for name, (examples, objective) in steps.items():
        means = trainer.backward(examples, objective)
        yield from ((f"{name} mean {key}", value) for key, value in means.items())
        if name == "one row":
            trainer.backward(rows()[1:4], objective)  # gradients add up
        found = gradients(trainer)
        critic = found.pop("critic.weight")
        assert (critic is not None) == (name == "rl")
        yield f"{name} gradients", flat(found.values())
        if critic is not None:
            yield "critic gradients", critic.clone()
        yield f"{name} norm", trainer.update(1e-3, 1e-2)
    yield "state", flat(tensor for name, tensor in sorted(trainer.state().items()) if not name.endswith(":step"))
    trainer.score(random_tree(4))
    trainer.save(folder)  # by process 0 alone, between two passes
    yield "adapter", flat(tensor for _, tensor in sorted(load_file(weights_file(folder)).items()))
    scored = trainer.score(random_tree(5))
    yield "logprobs", flat(each.logprobs for each in scored)
    yield "values", flat(each.values for each in scored)
    yield "packed", float(trainer.scorer.packed)
    assert trainer.score([]) == []


def measure_together(models, folder, size, fsdp):
    assert not [
        name for name in os.environ if name in LAUNCHER_VARIABLES or name.startswith(("TORCHELASTIC_", "ACCELERATE_"))
    ]
    measure(models, folder)
    assert not dist.is_initialized()
    with open_trainer(settings_of(models, "checkpointed"), None, 0) as trainer:
        here, forward = [], trainer.scorer.forward
        trainer.scorer.forward = lambda sequences, reading: here.extend(sequences) or forward(sequences, reading)
        trainer.backward(step := rows(), Sft())
        assert 0 < len({row.sequences[0] for row in step}.intersection(here)) < 0.8 * len(step)
        assert trainer.scorer.computed_tokens >= len(pack_tree(random_tree(0)).tokens)
        assert trainer.scorer._layout.__name__ == "SpanLayout"
        base = [each for each in trainer.adapted.parameters() if not each.requires_grad]
        held = sum((each.to_local() if isinstance(each, DTensor) else each).numel() for each in base)
        assert held / sum(each.numel() for each in base) == pytest.approx(1 / size if fsdp else 1, abs=0.02)


@pytest.fixture(scope="module")
def alone(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    measure(models, folder)
    return load_file(folder / "found.safetensors")


@pytest.mark.parametrize("name", TEAMS)
def test_several_processes_give_the_gradients_of_one(name, models, alone, tmp_path):  # SFT, DPO, RL and the critic
    size, fsdp = TEAMS[name]
    with ranks(
        tmp_path, partial(measure_together, models, tmp_path, size, fsdp), size, fsdp=fsdp, prepare=offer_gradients
    ) as running:
        running.succeed()
    found = load_file(tmp_path / "found.safetensors")
    assert found.keys() == alone.keys()
    assert [alone[f"{case} packed"] for case in CASES] == [1, 1, 0, 1]
    assert all(tensor.norm() > 0 for key, tensor in alone.items() if key.endswith("gradients"))
    errors = {key: float((found[key] - each).norm() / each.norm().clamp(min=1e-3)) for key, each in alone.items()}
    print("Largest relative error of a gradient:", max(e for key, e in errors.items() if key.endswith("gradients")))
    assert {key: error for key, error in errors.items() if not error < 1e-4} == {}
    assert running.text(1) == running.text(1, "out") == ""


def fit_until(models, folder, last_step):
    def on_step(done, steps, loss):
        if done == last_step:
            raise KeyboardInterrupt

    settings = settings_of(models).model_copy(update={"train": Train(rank=4, batch_rows=5, learning_rate=1e-2)})
    with open_trainer(settings, None, 0) as trainer:
        asyncio.run(fit(trainer, rows(), 2, 0, on_step, Checkpoint(folder / "checkpoint.safetensors", 0)))
        return flat(each for name, each in trainer.state().items() if ":" not in name)


def test_a_checkpoint_resumes_with_another_number_of_processes(models, tmp_path, caplog):
    (unbroken := tmp_path / "unbroken").mkdir()
    with pytest.raises(KeyboardInterrupt):
        fit_until(models, tmp_path, 2)
    with ranks(tmp_path, partial(fit_until, models, tmp_path, 4), fsdp=True) as running:
        assert running.statuses() == [130, 0]
    assert "goes on after step 2" in running.text() and running.text(1) == ""
    with caplog.at_level("INFO", "agentr"):
        resumed, expected = fit_until(models, tmp_path, None), fit_until(models, unbroken, None)
    assert "goes on after step 4" in caplog.text
    assert (resumed - expected).norm() < 1e-4 * expected.norm()


def write_rows(folder):
    turns = ([("user", f"key {number}"), ("assistant", "Action: take " * (number + 1))] for number in range(6))
    lines = [json.dumps({"messages": [{"role": role, "content": text} for role, text in row]}) for row in turns]
    (folder / "rows.jsonl").write_text("\n".join(lines))
    return folder / "rows.jsonl"


def test_train_in_bfloat16_prints_one_result(tiny_model, tmp_path):
    command = ["train", write_rows(tmp_path), "--model", tiny_model, "--json"]
    command += sets(engine__dtype="bfloat16", engine__device="cpu", train__learning_rate=1e-2)
    with ranks(tmp_path, [*command, "--out", tmp_path / "two"], fsdp=True) as running:
        one = agentr(*command, "--out", tmp_path / "one").json
        running.succeed()
    two = json.loads(running.text(0, "out"))
    assert two["loss"] == pytest.approx(one["loss"], rel=0.03) and two["loss"] < 0.9 * two["first_loss"]


def script_the_sampler(rank):
    backends.make_sampler = lambda settings, today: Scripted(vault_player)


@pytest.mark.parametrize("command", [("self-train",), ("compare", "--arms", "start,dpo", "--seeds", 1)])
def test_the_loops_store_the_losses_of_one_process(command, scripted, tiny_model, tmp_path):
    command = [*command, "--iters", 2, "--env", VAULT, "--model", tiny_model, "--tasks", 3, *SMALL, *TRAINING]
    command += sets(engine__dtype="float32", engine__device="cpu")
    with ranks(tmp_path, [*command, "--out", tmp_path / "two"], prepare=script_the_sampler) as running:
        assert agentr(*command, "--out", tmp_path / "one").exit_code == 0
        running.succeed()
    one, two = (
        [json.loads(path.read_text())["loss"] for path in sorted((tmp_path / run).rglob("train.json"))]
        for run in ("one", "two")
    )
    assert len(one) == running.text().count("2 processes train, by DDP.") == 2 and two == pytest.approx(one, rel=1e-4)


def one_step(models):
    with open_trainer(settings_of(models), None, 0) as trainer:
        trainer.backward(rows(), Sft())


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("no room for 3 GiB")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def break_pass(victim, fault, rank):
    if rank == victim:
        Trainer.backward_batches = fault


@pytest.mark.parametrize(
    ("victim", "fault", "fsdp", "statuses", "told"),
    [
        (2, run_out_of_memory, True, [1, 1, 1], "Error: Process 2 stops: Memory ran out: no room for 3 GiB"),
        (1, die, True, [1, -9, 1], ""),
        (1, die, False, [1, -9], ""),
        (0, run_out_of_memory, True, [1, 1], "no room for 3 GiB\nLower train.batch_tokens"),
        (0, die, False, [-9, 1], ""),
    ],
)
def test_a_failure_in_the_middle_of_a_pass_ends_every_process(victim, fault, fsdp, statuses, told, models, tmp_path):
    broken = partial(break_pass, victim, fault)
    with ranks(tmp_path, partial(one_step, models), len(statuses), fsdp=fsdp, prepare=broken) as running:
        assert running.statuses() == statuses
    for rank in range(len(statuses)):
        assert (told if rank == victim else "Another process failed, was killed") in running.text(rank)
        assert "Traceback" not in running.text(rank)


def with_little_memory(folder, rank):
    forward = Scorer.forward

    def limited(scorer, sequences, reading):
        if len(sequences) > 2:
            (folder / "ran out").touch()
            run_out_of_memory()
        return forward(scorer, sequences, reading)

    if rank:
        Scorer.forward = limited


def norm_of_a_step(models):
    with open_trainer(settings_of(models, "checkpointed"), None, 0) as trainer:
        trainer.backward(rows(), Sft())
        print(trainer.update(1e-3))


def test_under_ddp_one_process_redoes_its_share_in_smaller_passes(models, tmp_path, capsys):
    with ranks(tmp_path, partial(norm_of_a_step, models), prepare=partial(with_little_memory, tmp_path)) as running:
        norm_of_a_step(models)
        running.succeed()
    assert (tmp_path / "ran out").exists()
    assert float(running.text().split()[-1]) == pytest.approx(float(capsys.readouterr().out), rel=1e-5)


def without_room_for_long_rows(rank):
    forward = Scorer.forward

    def limited(scorer, sequences, reading):
        if any(len(each.ids) > 200 for each in sequences):
            run_out_of_memory()
        return forward(scorer, sequences, reading)

    Scorer.forward = limited


def step_with_two_long_rows(models):
    long = [Example((Tokens(np.arange(start, 350, dtype=np.int32), np.array([9])),)) for start in (10, 20)]
    with open_trainer(settings_of(models), None, 0) as trainer:
        assert trainer.backward(rows() + long, Sft()) == pytest.approx(trainer.backward(rows(), Sft()), rel=1e-5)
        assert trainer.count_left_out(rows() + long) == 2


def test_under_ddp_the_rows_that_any_process_leaves_out_are_counted(models, tmp_path):
    with ranks(tmp_path, partial(step_with_two_long_rows, models), prepare=without_room_for_long_rows) as running:
        running.succeed()


def search_for_ever(folder, then=lambda: None):
    async def search():
        try:
            (folder / "searching").touch()
            await asyncio.sleep(10 * PATIENCE)
        finally:
            then()
            await asyncio.sleep(0.2)
            (folder / "cleared up").touch()

    asyncio.run(search())


def wait_for(path):
    deadline = time.monotonic() + PATIENCE
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_signal_to_every_process_is_an_interruption_that_lets_the_step_end(models, tmp_path):
    with ranks(tmp_path, partial(search_then_step, models, tmp_path)) as running:
        wait_for(tmp_path / "searching")
        time.sleep(0.5)
        for process in reversed(running.processes):
            process.terminate()
        assert running.statuses() == [130, 0]
    assert "Interrupted." in running.text() and (tmp_path / "cleared up").exists()


def search_then_step(models, folder):
    def step():
        signal.raise_signal(signal.SIGTERM)  # the launcher's, after the scheduler's
        trainer.backward(rows(), Sft())

    with open_trainer(settings_of(models), None, 0) as trainer:
        search_for_ever(folder, step)


def die_loading(rank):
    if rank:
        group.load_trainable = lambda *_, **__: die()


def another_model(rank):
    if rank:
        group.load_trainable = partial(changed, group.load_trainable)


def changed(load, *arguments, **options):
    model = load(*arguments, **options)
    model.get_output_embeddings().weight.data *= 1.01
    return model


@pytest.mark.parametrize(
    ("prepare", "statuses", "told"),
    [
        (die_loading, [1, -9], "Another process failed, was killed"),
        (another_model, [2, 1], "0 and 1 loaded different weights"),
    ],
)
def test_trouble_while_loading_is_named(prepare, statuses, told, models, tmp_path):
    with ranks(tmp_path, partial(one_step, models), prepare=prepare) as running:
        assert running.statuses() == statuses
    assert told in running.text()


class Lever:
    """Any reply earns something of its own, so even an untrained model has advantages."""

    instructions = ""
    blocking = False
    max_turns = 2

    def tasks(self, split):
        return [f"{split}{number}" for number in range(4)]

    def reset(self, task, seed):
        self.luck = seed % 7 / 7
        return "key"

    def step(self, action):
        return "note", self.luck, True

    def demonstration(self):
        return ["take"]


@contextmanager
def launch(launcher, command, home):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    words = [sys.executable, "-m", *launcher, port, "-m", "agentr", *command]
    variables = os.environ | LOOPBACK | {"HF_HOME": str(home), "OMP_NUM_THREADS": "1"}  # no user's launcher config
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, words)), cwd=ROOT, env=variables, **pipes) as launching:
        try:
            yield launching
        finally:
            launching.terminate()


def test_a_training_whose_second_process_is_killed_goes_on_to_the_same_adapter(tiny_model, tmp_path):
    command = ["train", write_rows(tmp_path), "--model", tiny_model]
    command += sets(engine__dtype="float32", engine__device="cpu", train__epochs=40, train__batch_rows=3)
    with launch(
        TORCHRUN, [*command, "--set", "checkpoint_seconds=0", "--out", tmp_path / "two"], tmp_path
    ) as launching:
        wait_for(tmp_path / "two/iter-01/checkpoint.safetensors")
        processes = psutil.Process(launching.pid).children()
        max(processes, key=lambda process: process.pid).kill()
        _, errors = launching.communicate(timeout=PATIENCE)
    assert launching.returncode == 1 and "Run the same command to carry on" in errors
    assert len(processes) == 2 and not any(process.is_running() for process in processes)
    assert "goes on after step" in agentr(*command, "--out", tmp_path / "two").stderr
    assert agentr(*command, "--out", tmp_path / "one").exit_code == 0
    one, two = (flat(load_file(weights_file(tmp_path / run / "iter-01/adapter")).values()) for run in ("one", "two"))
    assert (one - two).norm() < 1e-4 * one.norm()


def follow_launcher(pid, rank):
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    os.getppid = lambda: pid


def test_a_search_stops_when_the_launcher_is_killed(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as launcher:
        prepare = partial(follow_launcher, launcher.pid)
        with ranks(tmp_path, partial(search_for_ever, tmp_path), prepare=prepare) as running:
            wait_for(tmp_path / "searching")
            launcher.kill()
            launcher.wait()
            assert running.statuses() == [130, 0]
    assert (tmp_path / "cleared up").exists()


def test_accelerate_launches_a_whole_command(tiny_model, tmp_path):
    """The warm start, evaluation and PPO: two trainers, with a sampler in process 0."""
    given = sets(warm_start__demonstrations=4, warm_start__epochs=20, train__learning_rate=1e-2, rl__validate_every=0)
    given += sets(warm_start__batch_rows=4)
    given += sets(rl__groups=2, rl__group_size=4, sampling__max_tokens=6, engine__cache_gb=0.01, eval__tasks=2)
    given += sets(eval__recovery="false", eval__from_failure="false", engine__dtype="float32", engine__device="cpu")
    given += sets(train__gradient_checkpointing="false")
    command = ["rl", "--algorithm", "ppo", "--steps", "2", "--env", f"{__name__}:Lever", "--model", tiny_model]
    command += ["--backend", "transformers", "--json", *given, "--out"]
    with launch(ACCELERATE, [*command, tmp_path / "two"], tmp_path) as launching:
        one = agentr(*command, tmp_path / "one")
        output, errors = launching.communicate(timeout=2 * PATIENCE)
    assert (launching.returncode, one.exit_code) == (0, 0), errors + one.stderr
    assert errors.count("2 processes train, by FSDP.") == 2
    assert json.loads(output)["after"]["score"] == one.json["after"]["score"]
    norms = [
        [line["grad_norm"] for line in rows_of(tmp_path / run / "metrics.jsonl") if line["stage"] == "rl"]
        for run in ("one", "two")
    ]
    assert len(norms[0]) == 2 and min(norms[0]) > 0 and norms[1] == pytest.approx(norms[0], rel=1e-2)


@pytest.mark.parametrize("split", [split_packed, split_padded])
@pytest.mark.parametrize(("world_size", "budget"), [(2, 4096), (3, 100), (8, 4096), (4, 1), (64, 100)])
def test_batches_go_round_in_no_more_rounds_than_the_budget_needs(split, world_size, budget):
    units = [(sequence,) for sequence in random_tree(0, rows=40)]
    shards = shard_batches(units, split, budget, world_size)
    assert sorted(id(unit) for shard in shards for batch in shard for unit in batch) == sorted(map(id, units))
    assert max(map(len, shards)) == len(shards[0]) <= -(-len(split(units, budget)) // world_size)
    assert sum(map(bool, shards)) >= min(world_size, len(units)) - 1
    assert all(len(split(batch, budget)) == 1 for shard in shards for batch in shard)


@pytest.mark.parametrize(("device", "index"), [("cuda", 1), ("cuda:2", 3), ("auto", 1)])
def test_each_process_takes_its_own_gpu(device, index, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert group.device_of(Engine(device=device), read_rank_info(LAUNCHER_VARIABLES)) == torch.device("cuda", index)
    for unusable, told in (("cuda:3", "up to cuda:4, and it shows 4"), ("mps", "not on mps")):
        with pytest.raises(UsageError, match=told):
            group.device_of(Engine(device=unusable), read_rank_info(LAUNCHER_VARIABLES))


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed"),
        ({"FSDP_OFFLOAD_PARAMS": "True"}, "fsdp_offload_params"),
        ({"MASTER_PORT": "http"}, "MASTER_PORT"),
        ({"MASTER_ADDR": ""}, "MASTER_ADDR"),
        ({"RANK": "4"}, "below WORLD_SIZE"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(change, told):
    with pytest.raises(UsageError, match=told):
        read_rank_info(LAUNCHER_VARIABLES | change)


def test_a_launcher_that_gives_no_help_is_reported(monkeypatch, caplog):
    assert read_rank_info({"RANK": "3", "WORLD_SIZE": "4"}) is None  # a job array
    monkeypatch.setattr(os, "environ", LAUNCHER_VARIABLES | {"HOME": "kept"})
    with pytest.raises(UsageError, match="-m agentr"), open_trainer(Settings(), None, 0):
        pass
    with launched(trains=False):
        assert os.environ == {"HOME": "kept"} and "trains nothing" in caplog.text
    os.environ.update(ACCELERATE_USE_CPU="True", MASTER_ADDR="127.0.0.1")  # what --cpu --num_processes 2 gives
    with launched(trains=True):
        assert "trains alone" in caplog.text
