"""train.rank = "full": all weights are trained, and the result stands wherever an adapter does."""

import asyncio
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from agentr.config import load_settings
from agentr.errors import UsageError
from agentr.model.loading import load_merged
from agentr.samplers.vllm.engine import VllmSampler
from agentr.samplers.vllm.server import VllmServerSampler
from agentr.training.examples import Example
from agentr.training.factory import open_trainer
from agentr.training.fitting import Checkpoint, fit
from agentr.training.objectives import Sft
from tests import tiny
from tests.commands.test_commands import SMALL, forbid_models
from tests.samplers import fake_vllm
from tests.samplers.fake_server import closing
from tests.support import VAULT, agentr, rows_of, sets
from tests.training.test_trainer import Killed, random_tree

FULL = sets(train__rank="Full", engine__device="cpu", engine__dtype="float32")
IDS = torch.tensor([[5, 8, 13]])


def settings_of(model, **changes):
    return load_settings(overrides={"model": model, "train.rank": "full", "engine.dtype": "float32"} | changes)


def rows():
    return [Example((sequence,)) for sequence in random_tree(0)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model(tie_word_embeddings=True).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with open_trainer(settings_of(model), None, 0) as trainer:
        trainer.backward(rows(), Sft())
        trainer.update(1e-2)
        trainer.save(folder)
    return folder


def test_every_weight_gets_the_gradient_of_transformers_own_loss(model):
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    count = sum(example.trained_tokens for example in rows())
    for sequence in random_tree(0):
        ids = torch.tensor(sequence.ids, dtype=torch.long)[None]
        labels = torch.full_like(ids, -100)
        labels[0, sequence.trained] = ids[0, sequence.trained]
        (plain(input_ids=ids, labels=labels).loss * len(sequence.trained) / count).backward()
    with open_trainer(settings_of(model), None, 0) as trainer:
        trainer.backward(rows(), Sft())
        assert trainer.scorer.packed
        for name, each in plain.named_parameters():
            assert (trainer.parameters[f"model.{name}"].grad - each.grad).norm() < 1e-4 * each.grad.norm(), name


def test_an_update_too_small_for_bfloat16_is_kept_and_the_next_training_goes_on_from_it(model, tmp_path):
    settings, dtypes = settings_of(model, **{"engine.dtype": "bfloat16"}), []
    with open_trainer(settings, None, 0) as trainer:
        trainer.adapted.lm_head.register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))
        trainer.backward(rows(), Sft())
        trainer.update(1e-6)
        trainer.save(tmp_path)
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (load_file(Path(folder) / "model.safetensors")[name] for folder in (model, tmp_path))
    assert set(dtypes) == {torch.bfloat16}
    assert (after != before).float().mean() > 0.99 and (after.bfloat16() != before).float().mean() < 0.01
    with open_trainer(settings, tmp_path, 0) as trainer:
        assert trainer.parameters[f"model.{name}"].equal(after)


def test_a_checkpoint_resumes_to_the_same_weights(model, tmp_path):
    def train(checkpoint=None, until=None):
        def on_step(done, steps, loss):
            if done == until:
                raise Killed

        with open_trainer(settings_of(model, **{"train.batch_rows": 5, "train.learning_rate": 1e-2}), None, 0) as own:
            asyncio.run(fit(own, rows(), 1, 0, on_step, checkpoint))
            return torch.cat([each.detach().flatten() for each in own.parameters.values()])

    with pytest.raises(Killed):
        train(Checkpoint(tmp_path / "state", 0), until=2)
    assert torch.allclose(train(Checkpoint(tmp_path / "state", 0), until=1), train(), atol=1e-6)


def test_a_lora_adapter_is_merged_before_all_weights_go_on_from_it(model, tmp_path):
    with open_trainer(settings_of(model, **{"train.rank": 64}), None, 0) as trainer:
        trainer.backward(rows(), Sft())
        trainer.update(1e-2)
        trainer.save(tmp_path)
        expected = trainer.score(random_tree(1))[0].logprobs
    with open_trainer(settings_of(model), tmp_path, 0) as trainer:
        assert trainer.score(random_tree(1))[0].logprobs == pytest.approx(expected, abs=1e-4)
        assert len(trainer.parameters) == len(load_file(Path(model) / "model.safetensors"))


def test_the_default_rates_are_lower_for_all_weights():
    assert load_settings(overrides={"train.rank": "full"}).train.learning_rate == 2e-5
    assert load_settings(overrides={"train.rank": "full"}).rl.learning_rate == 1e-6
    given = load_settings(overrides={"train.rank": "full", "train.learning_rate": 2e-4, "rl.learning_rate": 2e-5})
    assert (given.train.learning_rate, given.rl.learning_rate) == (2e-4, 2e-5)
    with pytest.raises(UsageError, match=r'train.rank = all: .* from 1 to 512, or "full"'):
        load_settings(overrides={"train.rank": "all"})


def test_a_run_iterates_and_is_evaluated_and_exported(scripted, model, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    given = ["--env", VAULT, "--model", model, "--tasks", 3, "--out", run, *SMALL, *FULL]
    result = agentr("self-train", "--iters", 2, *given, *sets(train__epochs=1, eval__tasks=2))
    assert result.exit_code == 0, result.stderr
    first, second = (AutoModelForCausalLM.from_pretrained(run / f"iter-0{n}/adapter")(IDS).logits for n in (1, 2))
    assert not first.equal(second)
    assert agentr("eval", "--adapter", run).exit_code == 0
    refused = agentr("export", run, "--format", "adapter", "--to", out)
    assert refused.exit_code == 2 and "--format merged" in refused.stderr
    assert agentr("export", run, "--format", "merged", "--to", out).exit_code == 0
    assert AutoModelForCausalLM.from_pretrained(out)(IDS).logits.allclose(second, atol=1e-6)
    assert "A full fine-tune of" in (out / "README.md").read_text() and model not in (out / "config.json").read_text()


def test_rl_samples_from_the_weights_that_it_trains(model, tmp_path):
    given = sets(warm_start__demonstrations=4, warm_start__epochs=20, train__learning_rate=1e-2, rl__validate_every=0)
    given += sets(rl__groups=2, rl__group_size=4, sampling__max_tokens=6, engine__cache_gb=0.01, eval__tasks=2)
    given += sets(warm_start__batch_rows=4)
    given += sets(rl__learning_rate=1e-2, rl__kl=0.1, eval__recovery="false", eval__from_failure="false")
    given += ["--env", "tests.training.test_processes:Lever", "--model", model, "--backend", "transformers", *FULL]
    for steps in (1, 2):
        result = agentr("rl", "--steps", steps, *given, "--out", tmp_path)
        assert result.exit_code == 0, result.stderr
    lines = [line for line in rows_of(tmp_path / "metrics.jsonl") if line["stage"] == "rl"]
    assert len(lines) == 2 and lines[1]["kl"] > 1e-4 and lines[1]["logprob_gap"] < 1e-4


def test_vllm_starts_anew_on_the_weights_alone(model, trained, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    engines = fake_vllm.install(monkeypatch)
    (trained / "state.safetensors").touch()

    async def main():
        async with closing(VllmSampler(settings_of(model), fake_vllm.TODAY)) as sampler:
            for adapter in (None, trained, trained, None):
                await sampler.use(adapter)
                await sampler.sample(fake_vllm.ask())
                if adapter:
                    served = {path.resolve() for path in Path(engines[-1].arguments["model"]).iterdir()}
                    assert served == {trained / "config.json", trained / "model.safetensors"}

    asyncio.run(main())
    assert [engine.arguments["model"] == model for engine in engines] == [True, False, True]


def test_what_cannot_take_whole_weights_refuses_them_early(model, trained, monkeypatch, tmp_path):
    served = settings_of(model, backend="vllm-server", server="http://127.0.0.1:1/v1")
    with pytest.raises(UsageError, match="a running server cannot load"):
        asyncio.run(VllmServerSampler(served, fake_vllm.TODAY).use(trained))
    with pytest.raises(UsageError, match="are not those of"):
        load_merged(tiny.save(tmp_path / "other", num_hidden_layers=1), served.engine, trained)
    forbid_models(monkeypatch)
    command = ["self-train", "--env", VAULT, "--model", model, "--out", tmp_path / "run"]
    for more, told in (
        ([*FULL, "--backend", "vllm-server", "--server", served.server[0]], "--backend vllm or transformers"),
        (["--adapter", trained], "--set train.rank=full"),
        (["--adapter", model], "Pass it as --model"),
    ):
        result = agentr(*command, *more)
        assert result.exit_code == 2 and told in result.stderr
    assert json.loads((trained / "config.json").read_text())["base_model_name_or_path"] == model
