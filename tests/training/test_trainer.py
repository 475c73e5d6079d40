import asyncio
import math
import random
from collections import Counter
from datetime import date

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from agentr.chat.messages import Conversation, Message
from agentr.chat.template import ChatTemplate
from agentr.config import Train
from agentr.model.probe import enable_tree_attention
from agentr.training.examples import Example, Tokens, plan_steps, resized, tokenise
from agentr.training.fitting import Checkpoint, default_learning_rate, fit, learning_rate_factor, with_reference
from agentr.training.flex import FlexLayout
from agentr.training.mixing import draw, general_rows_needed
from agentr.training.objectives import Dpo, Sft
from agentr.training.packing import pack_tree, split_packed
from agentr.training.scoring import Scorer
from agentr.training.trainer import Trainer
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def random_tree(seed, rows=12, longest=14):
    """Rows that fork, repeat and extend each other, a token being context in one and a target in another."""
    rng, made = random.Random(seed), [[1, 2]]
    for _ in range(rows - 1):
        stem = rng.choice(made)
        made.append(stem[: rng.randint(0, len(stem))] + rng.choices(range(400), k=rng.randint(2, longest)))
    made += [made[3], [*made[4][:-1], 5], [*made[5], 6]]
    trained = [sorted(rng.sample(range(1, len(ids)), rng.randint(1, len(ids) - 1))) for ids in made]
    return [Tokens(np.array(ids, dtype=np.int32), np.array(places)) for ids, places in zip(made, trained, strict=True)]


def adapted(kind):
    return get_peft_model(tiny.model(kind), LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def logprobs(scorer, sequences):
    return [scores.logprobs for scores in scorer(sequences)]


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def separately(kind, sequences):
    """transformers' own loss, a row at a time."""
    model, total, count = adapted(kind).eval(), 0.0, sum(len(sequence.trained) for sequence in sequences)
    for sequence in sequences:
        ids, trained = torch.tensor(sequence.ids, dtype=torch.long)[None], sequence.trained
        labels = torch.full_like(ids, -100)
        labels[0, trained] = ids[0, trained]
        loss = model(input_ids=ids, labels=labels).loss * len(trained) / count
        loss.backward()
        total += loss.item()
    return total, gradients(model)


def assert_same(kind, sequences, packed, **settings):
    trainer = Trainer(adapted(kind), Train(**settings))
    loss = trainer.backward([Example((sequence,)) for sequence in sequences], Sft())["loss"]
    expected_loss, expected = separately(kind, sequences)
    assert trainer.scorer.packed == packed
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert (gradients(trainer.adapted) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
@pytest.mark.parametrize(("seed", "budget"), [(0, 4096), (1, 40), (2, 1)])
def test_packed_loss_and_gradients_equal_those_of_separate_rows(kind, seed, budget):
    assert_same(kind, random_tree(seed), True, batch_tokens=budget, gradient_checkpointing=seed == 0)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_tree_of_many_blocks(kind):
    assert_same(kind, random_tree(3, rows=8, longest=320), True)


@pytest.mark.parametrize("kind", tiny.MISFITS)
def test_a_model_that_ignores_the_mask_trains_separate_rows_and_says_so(kind, caplog):
    assert_same(kind, random_tree(0), False, batch_tokens=100)
    assert "not packed" in caplog.text


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_the_flex_attention_mask_gives_the_same_logprobs(kind):
    flex, sequences = Scorer(tiny.model(kind), packing=False), random_tree(4, longest=30)
    assert enable_tree_attention(flex.model, FlexLayout) is None
    flex._layout = FlexLayout
    with torch.no_grad():
        expected = logprobs(Scorer(tiny.model(kind), packing=False), sequences)
        assert torch.allclose(torch.cat(logprobs(flex, sequences)), torch.cat(expected), atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_each_token_is_packed_once_and_within_the_budget(seed):
    sequences = random_tree(seed, rows=30)
    prefixes = {tuple(each.ids[:end]) for each in sequences for end in range(1, len(each.ids))}
    assert len(pack_tree(sequences).tokens) == len(prefixes)
    batches = split_packed([(sequence,) for sequence in sequences], 60)
    assert sum(map(len, batches)) == len(sequences)
    assert all(len(pack_tree([unit[0] for unit in batch]).tokens) <= 60 for batch in batches)


def test_steps_hold_every_row_once_and_keep_tasks_together():
    examples = [Example((), f"task {number % 5}") for number in range(23)]
    steps = plan_steps(examples, 8, seed=0, epoch=0)
    order = [example for step in steps for example in step]
    assert [len(step) for step in steps] == [7, 8, 8] and set(order) == set(examples)
    assert sum(a.group != b.group for a, b in zip(order, order[1:], strict=False)) == 4  # noqa: RUF007
    assert steps != plan_steps(examples, 8, seed=0, epoch=1)


@pytest.mark.parametrize(
    ("tasks", "rows", "count"), [(36, 1, 36), (36, 7, 36), (200, 3, 100), (1, 100, 4), (6400, 1, 640)]
)
def test_by_default_a_step_takes_whole_tasks_and_more_of_them_from_more_data(tasks, rows, count):
    examples = [Example((), f"task {number % tasks}") for number in range(tasks * rows)]
    steps = plan_steps(examples, None, seed=0, epoch=0)
    assert len(steps) == count and Counter(example for step in steps for example in step) == Counter(examples)
    assert sum(len({example.group for example in step}) for step in steps) == max(tasks, count)


def test_the_default_rate_is_the_one_that_the_reference_gives_for_each_size():
    assert [round(default_learning_rate(width), 4) for width in (576, 2048, 4096, 8192)] == [7e-4, 3e-4, 2e-4, 2e-4]


def test_the_rate_rises_then_falls_and_is_never_zero():
    factors = [learning_rate_factor(step, 100, 0.03) for step in range(100)]
    assert factors[:3] == pytest.approx([1 / 3, 2 / 3, 1]) and factors[2:] == sorted(factors[2:], reverse=True)
    assert 0 < factors[-1] < 0.01 and learning_rate_factor(0, 1, 0.03) == 1


def pairs():
    def tokens(*ids):
        return Tokens(np.array(ids, dtype=np.int32), np.arange(3, len(ids)))

    return [Example((tokens(1, 2, n, 10, 11), tokens(1, 2, n, 20, 21, 22))) for n in range(3, 7)]


def margins(model):
    with torch.no_grad():
        scored = [logprobs(Scorer(model, packing=False), pair.sequences) for pair in pairs()]
    return torch.stack([chosen.sum() - rejected.sum() for chosen, rejected in scored])


def test_dpo_starts_at_log_two_and_its_loss_is_the_formulas():
    settings = Train(objective="dpo", dpo_beta=0.5, dpo_sft=0, learning_rate=1e-2, batch_tokens=12)
    trainer = Trainer(adapted("llama"), settings)
    before = margins(adapted("llama").get_base_model())
    report = asyncio.run(fit(trainer, examples := pairs(), epochs=3, seed=0))
    trained = adapted("llama")
    trained.load_state_dict(trainer.adapted.state_dict())
    gain = margins(trained.get_base_model()) - before
    assert report["first_loss"] == pytest.approx(math.log(2), abs=1e-5) and (gain > 0).all()
    assert trainer.backward(with_reference(trainer, examples), Dpo(0.5))["loss"] == pytest.approx(
        -torch.nn.functional.logsigmoid(0.5 * gain).mean().item(), abs=1e-4
    )


def test_dpo_adds_the_chosen_replys_mean_loss():
    model = adapted("llama").get_base_model()
    with torch.no_grad():
        chosen = [logprobs(Scorer(model, packing=False), pair.sequences)[0].mean() for pair in pairs()]
    trainer = Trainer(adapted("llama"), Train(objective="dpo", batch_rows=4))
    report = asyncio.run(fit(trainer, pairs(), epochs=1, seed=0))
    assert report["first_loss"] == pytest.approx(math.log(2) - torch.stack(chosen).mean().item(), abs=1e-4)


def test_eta_is_the_share_of_agent_rows():
    assert general_rows_needed(40, 0.2) == 160
    assert len(set(draw(range(100), 160, 0))) == 100 and len(draw(range(100), 160, 0)) == 160
    assert len(set(draw(range(1000), 50, 0))) == 50 and max(draw(range(1000), 50, 0)) > 500


class Killed(Exception):
    pass


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_training_resumed_from_a_checkpoint_ends_where_an_unbroken_one_does(objective, tmp_path, caplog):
    settings, checkpoint = Train(objective=objective, batch_rows=2, learning_rate=1e-2), Checkpoint(tmp_path / "c", 0)

    def train(checkpoint=None, until=None, rows=4):
        trainer, taken = Trainer(adapted("llama"), settings), []

        def on_step(done, steps, loss):
            taken.append(done)
            if done == until:
                raise Killed

        report = asyncio.run(fit(trainer, pairs()[:rows], 3, 0, on_step, checkpoint))
        return taken, report["loss"], torch.cat([each.detach().flatten() for each in trainer.parameters.values()])

    _, loss, weights = train()
    with pytest.raises(Killed):
        train(checkpoint, until=4)
    taken, resumed_loss, resumed = train(checkpoint)
    assert taken == [5, 6] and resumed_loss == pytest.approx(loss) and torch.allclose(resumed, weights, atol=1e-6)
    assert train(checkpoint, rows=3)[0][0] == 1 and "other rows or settings" in caplog.text
    checkpoint.path.write_bytes(checkpoint.path.read_bytes()[:-9])
    assert train(checkpoint, rows=3)[0][0] == 1 and "damaged" in caplog.text


def test_the_reflection_weight_falls_on_the_marked_message_and_not_on_an_action_answered_by_ok():
    template = ChatTemplate(tiny.tokenizer(), date(2025, 1, 1))
    turns = [("take", "no", False), ("wait", "ok.", True), ("unlock", "ok.", True), ("leave", "", True)]
    messages = [Message("user", "go")]
    for action, answer, loss in turns:
        messages += [
            Message("assistant", f"Action: {action}", loss, reflection=action == "wait"),
            Message("user", answer),
        ]
    (example,) = tokenise(
        [Conversation(tuple(messages[:-1]), group="t")], template, 999, Counter(), reflection_weight=0.25
    )
    (row,) = example.sequences
    light = row.weights == 0.25
    assert template.decode(row.ids[row.trained[light]]) == "Action: wait" and set(row.weights[~light]) == {1}
    trainer = Trainer(adapted("llama"), Train())
    expected = -np.average(trainer.score([row])[0].logprobs, weights=row.weights)
    assert trainer.backward([example], Sft())["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("count", [3, 10, 25])
def test_resized_rows_are_used_as_evenly_as_they_can_be(count):
    examples = [Example((number,), f"task {number % 5}") for number in range(10)]
    uses = Counter(example.sequences for example in resized(examples, count, 0))
    assert uses.total() == count and len(uses) == min(10, count) and max(uses.values()) - min(uses.values()) <= 1


@pytest.mark.parametrize(("free", "passes"), [(10**12, 1), (1000, 2)])
def test_activations_are_computed_again_only_where_memory_is_short(free, passes, monkeypatch):
    monkeypatch.setattr("agentr.training.trainer.free_bytes", lambda device: free)
    model, calls = tiny.model(), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    trainer = Trainer(get_peft_model(model, LoraConfig(r=2, target_modules="all-linear")), Train())
    calls.clear()
    trainer.backward([Example((sequence,)) for sequence in random_tree(0)], Sft())
    assert len(calls) == passes


@pytest.mark.parametrize("window", [None, 100, 300])
@pytest.mark.parametrize("seed", range(3))
def test_the_flex_block_mask_holds_every_visible_pair_and_its_full_blocks_no_other(seed, window):
    pack = pack_tree(random_tree(seed, longest=500))
    layout = FlexLayout(pack.segments, torch.device("cpu"))
    mask = layout.block_mask(window)
    size = mask.seq_lengths[0]
    visible = np.eye(size, dtype=bool)
    for path in pack.paths:
        distance = np.subtract.outer(np.arange(len(path)), np.arange(len(path)))
        visible[np.ix_(path, path)] = (distance >= 0) & (distance < (window or size))
    places = torch.arange(size)
    assert np.array_equal(mask.mask_mod(0, 0, places[:, None], places), visible)

    def listed(counts, columns):
        return {(row, int(each)) for row, count in enumerate(counts[0, 0]) for each in columns[0, 0, row, :count]}

    partial, full = listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    blocks = visible.reshape(size // 128, 128, -1, 128)
    needed = {*map(tuple, np.argwhere(blocks.any(axis=(1, 3))))}
    assert full == {*map(tuple, np.argwhere(blocks.all(axis=(1, 3))))} and not full & partial
    assert needed <= partial | full
    if window:  # a block that holds a fork may be listed in vain
        assert len(partial | full) < layout.block_mask(None).to_dense().sum()
    else:
        assert partial | full == needed


@pytest.mark.parametrize("limit", [1e-3, 1e6])
def test_the_gradient_is_clipped_to_max_grad_norm(limit):
    trainer = Trainer(adapted("llama"), Train(max_grad_norm=limit))
    trainer.backward([Example((sequence,)) for sequence in random_tree(0)], Sft())
    norm = gradients(trainer.adapted).norm().item()
    assert 1e-3 < norm < 1e6 and trainer.update(1e-3) == pytest.approx(norm, rel=1e-4)
    moments = torch.cat([each.flatten() for name, each in trainer.state().items() if name.endswith(":exp_avg")])
    assert moments.norm().item() == pytest.approx(0.1 * min(norm, limit), rel=1e-3)  # Adam keeps a tenth of it
