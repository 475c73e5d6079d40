"""Running out of memory, and sharing a GPU with vLLM, as far as a CPU can show them."""

import asyncio
import json
import os
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from agentr.config import Train, load_settings
from agentr.errors import AgentRError, BackendError
from agentr.model import sizes
from agentr.model.memory import reserving
from agentr.samplers.vllm.engine import VllmSampler
from agentr.training import factory, flex, scoring
from agentr.training.examples import Example, Tokens
from agentr.training.fitting import fit
from agentr.training.objectives import Sft
from agentr.training.trainer import Trainer
from tests import tiny
from tests.commands.support import SEARCH
from tests.samplers import fake_vllm
from tests.samplers.fake_server import closing
from tests.support import VAULT, agentr, sets
from tests.training.test_trainer import adapted, gradients, pairs, random_tree

GB = 2**30


def rows(seed=0):
    return [Example((sequence,)) for sequence in random_tree(seed)]


def limited(fits, **settings):
    """A trainer whose backward pass fails halfway, with some gradients added, unless `fits(tokens, trainer)`."""
    trainer = Trainer(adapted("llama"), Train(**settings))

    def fail(_):
        raise torch.OutOfMemoryError("no room for 3 GiB")

    def watch(module, inputs, output):
        if not fits(output.shape[1], trainer):
            output.register_hook(fail) if output.requires_grad else fail(None)

    trainer.scorer.model.model.layers[0].register_forward_hook(watch)
    return trainer


def test_a_step_is_redone_in_smaller_passes_and_has_the_same_gradients(caplog):
    roomy, tight = limited(lambda *_: True), limited(lambda tokens, _: tokens <= 50)
    for trainer in (roomy, tight):
        trainer.backward(rows(1)[:1], Sft())  # these must not be lost
    assert tight.backward(rows(), Sft()) == pytest.approx(roomy.backward(rows(), Sft()), rel=1e-5)
    assert (gradients(tight.adapted) - gradients(roomy.adapted)).norm() < 1e-5 * gradients(roomy.adapted).norm()
    assert tight.passes.batch_tokens < 100 and f"train.batch_tokens = {tight.passes.batch_tokens}." in caplog.text
    caplog.clear()
    tight.backward(rows(), Sft())
    assert not caplog.text


def test_scoring_is_redone_too():
    roomy, tight = (limited(fits).score(random_tree(0)) for fits in (lambda *_: True, lambda tokens, _: tokens <= 50))
    assert all(one.logprobs == pytest.approx(two.logprobs, abs=1e-4) for one, two in zip(roomy, tight, strict=True))


def test_a_row_that_does_not_fit_alone_gets_checkpointing_and_then_an_error_that_names_the_setting(caplog):
    assert limited(lambda *_: "gradient_checkpointing = true" in caplog.text).backward(rows(), Sft())["loss"] > 0
    with pytest.raises(AgentRError, match=r"No row .*train\.max_length"):
        asyncio.run(fit(limited(lambda *_: False, batch_rows=4), rows(), 1, 0))
    assert "no room for 3 GiB" in caplog.text


def test_a_row_that_cannot_fit_is_counted_and_the_others_keep_their_gradients():
    short, long = rows(), Example((Tokens(np.arange(300, dtype=np.int32), np.arange(200, 300)),))
    roomy, tight = limited(lambda *_: True), limited(lambda tokens, _: tokens < 250)
    assert tight.backward([*short, long], Sft()) == pytest.approx(roomy.backward(short, Sft()), rel=1e-5)
    share = Sft().count(short) / Sft().count([*short, long])
    assert torch.allclose(gradients(tight.adapted), share * gradients(roomy.adapted), atol=1e-5)
    assert tight.count_left_out([*short, long]) == 1


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_step_without_a_row_that_fits_stops_nothing(objective):
    long = Tokens(np.arange(300, dtype=np.int32), np.arange(200, 300))
    examples = [*pairs(), Example((long, Tokens(long.ids[::-1], long.trained)))]
    settings = {"objective": objective, "batch_rows": 1, "learning_rate": 1e-9}
    tight, roomy = limited(lambda tokens, _: tokens < 250, **settings), limited(lambda *_: True, **settings)
    report = asyncio.run(fit(tight, examples, 2, 0))
    assert report["loss"] == pytest.approx(asyncio.run(fit(roomy, pairs(), 2, 0))["loss"], rel=1e-4)
    assert report["first_loss"] > 0 and tight.count_left_out(examples) == 1


def test_a_run_ends_well_and_says_which_rows_memory_left_out(tiny_model, tmp_path, scripted, monkeypatch):
    forward, refused = scoring.Scorer.forward, []

    def short_of_memory(scorer, sequences, reading):
        if len(sequences) > 1 or not refused or refused == [sequences[0].ids.tobytes()]:
            refused[:] = [sequences[0].ids.tobytes()] if len(sequences) == 1 else refused
            raise torch.OutOfMemoryError("no room for 3 GiB")
        return forward(scorer, sequences, reading)

    monkeypatch.setattr(scoring.Scorer, "forward", short_of_memory)
    small = [*SEARCH, *sets(train__epochs=1, train__rank=2, eval__tasks=1, engine__kernels="off"), "--tasks", 2]
    result = agentr("self-train", "--env", VAULT, "--model", tiny_model, "--out", tmp_path, "--iters", 1, *small)
    assert result.exit_code == 0 and "does not fit, and is left out" in result.stderr, result.stderr
    stored = json.loads((tmp_path / "iter-01/train.json").read_text())
    assert 0 < stored["dropped"]["out_of_memory"] == list(stored["row_fates"].values()).count("out_of_memory")


@pytest.mark.parametrize(
    ("kind", "changes", "packing"),
    [("llama", {}, True), ("llama", {}, False), ("gemma3_text", {"final_logit_softcapping": 2.0}, True)],
)
def test_the_output_layer_in_chunks_gives_the_same_scores_and_gradients(kind, changes, packing, monkeypatch):
    monkeypatch.setattr(sizes, "_CHUNK_LOGITS", 400 * 7)
    found, widest = [], []
    for chunking in (False, True):
        scorer = scoring.Scorer(tiny.model(kind, **changes), packing, critic=True)
        scorer.chunking = chunking and scorer.can_chunk()
        made = []
        scorer.model.lm_head.register_forward_hook(lambda _, inputs, logits, made=made: made.append(logits.numel()))
        scores = torch.cat([torch.cat(each) for each in scorer(random_tree(0), scoring.Reading(0.7, entropies=True))])
        (scores * torch.linspace(-1, 1, len(scores))).sum().backward()
        found.append((scores, gradients(scorer)))
        widest.append(max(made))
    assert all((one - two).norm() < 1e-5 * one.norm() for one, two in zip(*found, strict=True))
    assert widest[1] == 400 * 7 < widest[0]


def test_a_model_that_changes_its_logits_in_an_unknown_way_is_not_chunked():
    model = tiny.model()
    model.register_forward_hook(lambda _, inputs, output: output.logits.mul_(1.1) is None or None)
    assert not scoring.Scorer(model, packing=True).can_chunk()


def test_another_error_is_not_taken_for_lack_of_memory():
    with pytest.raises(RuntimeError, match="size of tensor"):
        limited(lambda *_: torch.zeros(2) + torch.zeros(3)).backward(rows(), Sft())


def test_a_trainer_reserves_its_optimiser_and_its_activations(tiny_model, monkeypatch):
    reserved = []
    monkeypatch.setattr(factory, "reserving", contextmanager(lambda device, size: (yield reserved.append(size))))
    for changes in ({}, {"train.batch_tokens": 8192}, {"train.rank": "full"}):
        with factory.open_trainer(load_settings(overrides={"model": tiny_model} | changes), None, 0) as trainer:
            reserved[-1] -= 12 * sum(each.numel() for each in trainer.parameters.values())
    assert reserved[0] > 0 and reserved[1] == 2 * reserved[0] and reserved[2] >= reserved[0]


def test_vllm_starts_again_with_the_share_that_a_trainer_leaves(tiny_model, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    engines, held = fake_vllm.install(monkeypatch), [0]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: held[0])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (80 * GB - held[0], 80 * GB))

    async def main():
        async with closing(VllmSampler(load_settings(overrides={"model": tiny_model}), fake_vllm.TODAY)) as sampler:

            async def sample():
                await sampler.release()
                await sampler.sample(fake_vllm.ask())

            await sample()
            held[0] = 16 * GB
            with reserving(torch.device("cuda", 0), 23 * GB):
                await sample()
                await sample()
                await sampler.close()
                held[0] = 20 * GB  # the optimiser's state has come, out of what was reserved
                await sample()
            await sampler.close()
            with reserving(torch.device("cuda", 0), 60 * GB), pytest.raises(BackendError, match="no room"):
                await sample()

    asyncio.run(main())
    assert [engine.arguments["gpu_memory_utilization"] for engine in engines] == [0.85, 0.5, 0.5]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_never_takes_the_decoding_kernel(monkeypatch):
    asked = []

    def kernel(*arguments, **options):
        asked.append(options["kernel_options"]["BACKEND"])
        return torch.nn.attention.flex_attention.flex_attention(*arguments, **options)

    monkeypatch.setattr(flex, "_kernel", lambda device: kernel)
    assert scoring.enable_tree_attention(tiny.model(), flex.FlexLayout) is None
    assert set(asked) == {"TRITON"}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_that_fails_only_backwards_gives_way_to_dense_blocks(monkeypatch, caplog):
    monkeypatch.setattr(scoring, "FLEX_DEVICES", ("cpu",))  # a CPU has its forward pass alone
    with caplog.at_level("INFO", "agentr"):
        trainer = Trainer(adapted("gemma3_text"), Train(), kernels="off")
    assert "FlexAttention is not used, because its backward pass fails" in caplog.text
    assert trainer.scorer.packed and not trainer.scorer.flex and trainer.backward(rows(), Sft())["loss"] > 0
