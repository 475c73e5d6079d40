import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentr.config import Train
from agentr.errors import BackendError
from agentr.online_rl.credit.groups import relative
from agentr.online_rl.sampled import sampled_example, with_values
from agentr.samplers.base import Completion
from agentr.training.examples import Example
from agentr.training.fitting import with_reference
from agentr.training.objectives import Clipped
from agentr.training.trainer import Trainer
from tests.training.test_trainer import adapted, gradients, random_tree


def sample(prompt, reply):
    return Completion("", token_ids=tuple(reply), logprobs=(-1.0,) * len(reply), prompt_ids=list(prompt))


def test_rows_hold_the_sampled_ids_and_merge_only_while_prompts_extend():
    # The second reply ended on a stop string, so the template added 9. The fourth prompt has 4, 5 encoded anew as 45.
    turns = [([1], [2, 9]), ([1, 2, 9, 7], [3]), ([1, 2, 9, 7, 3, 9, 7], [4, 5]), ([1, 2, 9, 7, 3, 9, 7, 45, 7], [6])]
    first, second = sampled_example([sample(*turn) for turn in turns]).sequences
    assert first.ids.tolist() == [1, 2, 9, 7, 3, 9, 7, 4, 5] and first.trained.tolist() == [1, 2, 4, 7, 8]
    assert second.ids[second.trained].tolist() == [6] and (len(first.sampled), len(second.sampled)) == (5, 1)
    with pytest.raises(BackendError, match="log-probability"):
        sampled_example([Completion("", token_ids=(1, 2), logprobs=(-1.0,), prompt_ids=[1])])


def test_observation_tokens_change_neither_the_loss_nor_its_count():
    trainer, found = Trainer(adapted("llama"), Train()), []
    for observation in ([7], [7] * 500):
        example = sampled_example([sample([1], [2, 3]), sample([1, 2, 3, *observation], [4])])
        (scored,) = trainer.score(example.sequences)
        shifted = {"before": scored.logprobs - 0.1, "reference": scored.logprobs + 0.3}
        example = with_values(example, weights=np.array([1.0, 1.0, -0.5]), **shifted)
        found.append(trainer.backward([example], Clipped(kl=0.5))["loss"])
    expected = -np.exp(0.1) * 1.5 / 3 + 0.5 * (np.exp(0.3) - 1.3)
    assert found == pytest.approx([expected] * 2, rel=1e-4)


@pytest.mark.parametrize(("packing", "budget"), [(True, 4096), (True, 30), (False, 100)])
def test_the_whole_objective_equals_a_plain_computation(packing, budget):
    """Clipping on both sides, KL, entropy, the critic and a temperature; shared tokens carry opposite advantages."""
    objective, rng = Clipped(0.7, 0.2, 0.28, kl=0.05, entropy=0.1), np.random.default_rng(0)
    trainer = Trainer(adapted("llama"), Train(packing=packing, batch_tokens=budget), critic=True)
    head = trainer.scorer.critic.weight
    head.data.normal_()
    examples = []
    for sequence in random_tree(1):
        now = trainer.score([sequence], 0.7)[0].logprobs
        noise = {name: now + rng.normal(0, 0.3, len(now)) for name in ("sampled", "before", "reference")}
        examples.append(with_values(Example((sequence,)), weights=rng.normal(size=len(now)), returns=now / 9, **noise))
    means = trainer.backward(examples, objective)

    model, own_head, terms = adapted("llama").eval(), head.detach().clone().requires_grad_(), []
    for (row,) in (example.sequences for example in examples):
        ids = torch.tensor(row.ids, dtype=torch.long)
        output = model(input_ids=ids[None], output_hidden_states=True)
        policy = torch.distributions.Categorical(logits=output.logits[0, row.trained - 1] / 0.7)
        now, advantage = policy.log_prob(ids[row.trained]), torch.tensor(row.weights)
        ratio, drift = (now - torch.tensor(row.before)).exp(), torch.tensor(row.reference) - now
        hidden = output.hidden_states[-1][0, row.trained - 1].detach()
        values = hidden / hidden.norm(dim=-1, keepdim=True) @ own_head[:-1] + own_head[-1]
        terms.append(
            -torch.min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
            + 0.05 * (drift.exp() - drift - 1)
            - 0.1 * policy.entropy()
            + (values - torch.tensor(row.returns)) ** 2 / 2
        )
    (loss := torch.cat(terms).mean()).backward()
    assert means["loss"] == pytest.approx(loss.item(), rel=1e-4) and 0.1 < means["clipped_share"] < 0.5
    assert (gradients(trainer.adapted) - gradients(model)).norm() < 1e-4 * gradients(model).norm()
    assert torch.allclose(head.grad, own_head.grad, atol=1e-5)


def test_rows_without_advantage_are_skipped_but_still_counted():
    rows = [with_values(Example((s,)), sampled=np.zeros(len(s.trained))) for s in random_tree(0)]
    rows = [with_values(row, weights=np.full(row.trained_tokens, float(n % 3 == 0))) for n, row in enumerate(rows)]
    skipping, whole = (Trainer(adapted("llama"), Train()) for _ in range(2))
    skipping.backward(rows, Clipped())
    whole.backward(rows, Clipped(entropy=1e-12))
    assert skipping.scorer.computed_tokens < whole.scorer.computed_tokens
    assert torch.allclose(gradients(skipping.adapted), gradients(whole.adapted), atol=1e-6)


def test_the_reference_is_the_adapter_as_loaded_and_scoring_it_leaves_the_policy_alone():
    trainer, rows = Trainer(adapted("llama"), Train()), [Example((random_tree(0)[3],))]
    (at_first,) = trainer.score(rows[0].sequences)
    for parameter in trainer.parameters.values():
        parameter.data.mul_(1.5)
    (moved,) = trainer.score(rows[0].sequences)
    assert with_reference(trainer, rows)[0].sequences[0].reference == pytest.approx(at_first.logprobs)
    assert trainer.score(rows[0].sequences)[0].logprobs == pytest.approx(moved.logprobs)
    assert moved.logprobs != pytest.approx(at_first.logprobs)


@pytest.mark.filterwarnings("ignore")
def test_grpo_loss_and_gradients_equal_trls(tiny_model, tmp_path):
    """TRL samples a batch and works out its own advantages. Both then train on it, on policy and off it."""
    trl = pytest.importorskip("trl")

    def model():
        torch.manual_seed(0)
        lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        return get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), lora)

    rewards = []

    def reward(completion_ids, **_):
        rewards[:] = [float(sum(ids) % 7) for ids in completion_ids]
        return rewards

    config = trl.GRPOConfig(
        tmp_path, num_generations=4, per_device_train_batch_size=8, max_completion_length=9, temperature=0.8,
        epsilon_high=0.28, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none",
    )  # fmt: skip
    prompts = [{"prompt": text} for text in ("take key", "search the note is in") for _ in range(4)]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    theirs = trl.GRPOTrainer(model(), reward, config, Dataset.from_list(prompts), processing_class=tokenizer)
    theirs.model.train()
    theirs.current_gradient_accumulation_steps = 1
    batch = theirs._generate_and_score_completions(prompts)
    batch["completion_mask"][0, 4:] = 0  # unequal lengths tell the ways of averaging apart
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
    ids = {
        kind: [row[mask.bool()].tolist() for row, mask in zip(batch[f"{kind}_ids"], batch[f"{kind}_mask"], strict=True)]
        for kind in ("prompt", "completion")
    }
    advantages = np.concatenate([relative(rewards[:4]), relative(rewards[4:])])
    rows = [sampled_example([sample(*pair)]) for pair in zip(ids["prompt"], ids["completion"], strict=True)]
    rows = [with_values(row, weights=np.full(row.trained_tokens, a)) for row, a in zip(rows, advantages, strict=True)]
    for off_policy in (False, True):
        ours = Trainer(model(), Train())
        if off_policy:
            old = batch["old_per_token_logps"] = torch.randn(batch["completion_ids"].shape) * 0.4
            for index, scored in enumerate(ours.score([row.sequences[0] for row in rows], 0.8)):
                old[index, : len(scored.logprobs)] += torch.tensor(scored.logprobs)
                rows[index] = with_values(rows[index], before=old[index, : len(scored.logprobs)].numpy())
        theirs.model.zero_grad()
        (loss := theirs.compute_loss(theirs.model, batch)).backward()
        means = ours.backward(rows, Clipped(0.8, 0.2, 0.28))
        assert means["loss"] == pytest.approx(loss.item(), rel=1e-4) and (means["clipped_share"] > 0) == off_policy
        assert (gradients(ours.adapted) - gradients(theirs.model)).norm() < 1e-4 * gradients(theirs.model).norm()
