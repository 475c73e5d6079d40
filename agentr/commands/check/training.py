"""Two real training steps, and a reply through their adapter: what a run would only reach after its first search."""

import math
import tempfile
from pathlib import Path

import numpy as np
import torch

from agentr.chat.messages import Conversation, Message
from agentr.commands.check.findings import Findings
from agentr.errors import AgentRError
from agentr.model.source import load_text
from agentr.runtime.policy import Model
from agentr.samplers.base import Completion, Request
from agentr.training.examples import Example, Tokens
from agentr.training.factory import open_trainer
from agentr.training.objectives import Sft
from agentr.training.trainer import Trainer

_SHORT_TOKENS = 48  # within the lengths for which FlexAttention has a kernel of its own
_CPU_TOKENS = 384  # a row of full length would take a CPU minutes
_REPLY_TOKENS = 16
_RATES = {"full": 5e-5, "lora": 5e-4}  # high enough for two steps to show
_OTHER_POLICY = 0.5  # a gap in log-probability for each token that no rounding explains
_GREETING = Conversation((Message("user", "Hello."),))
_TEXT = "Thought: That was a mistake, so I will go back.\nAction: open the door to the north\n"


async def check_training(actor: Model, seed: int, max_gap: float, findings: Findings) -> None:
    """Train a little, and sample through the new adapter. `max_gap` is `rl.max_logprob_gap`."""
    stage = "training"
    remedy = "Fix that, or try --set train.packing=false. If this model will only search, pass --no-train."
    # A server reads adapters from a run's folder, and may not see this machine's temporary one.
    with tempfile.TemporaryDirectory(prefix=".agentr-check-", dir="." if actor.spec.server else None) as temporary:
        Path(temporary).chmod(0o755)
        adapter = Path(temporary).resolve() / "adapter"
        trained = actor.with_adapter(adapter)
        try:
            before = await _reply(actor)
            with open_trainer(actor.spec, actor.adapter, seed) as trainer:
                _take_steps(trainer, actor, findings)
                trainer.save(adapter)
            if findings.failed(stage):
                return
            stage, remedy = "adapter", "Fix that, or try another --backend."
            after = await _reply(trained)
            if after.logprobs:
                _compare(before, after, _logprob_gap(trained, after, seed), max_gap, findings)
            else:
                findings.notes.append("The backend gave no log-probabilities, so the adapter's effect was not checked.")
        except AgentRError as error:
            findings.problem(stage, str(error), remedy)
        except Exception as error:  # unknown architectures fail in unknown ways
            findings.problem(stage, f"{type(error).__name__}: {str(error)[:500]}", remedy)


async def _reply(actor: Model) -> Completion:
    policy = await actor.load()
    reply = await policy.sampler.sample(Request(_GREETING.messages, 0, _REPLY_TOKENS, logprobs=True))
    await policy.release()
    return reply


def _take_steps(trainer: Trainer, actor: Model, findings: Findings) -> None:
    """Train on one short row, and then on two of the longest that training takes, which share their first half."""
    train, device = actor.spec.train, trainer.scorer.model.device
    text = load_text(actor.spec, actor.policy.today)
    longest = min(train.max_length, text.window)
    length = min(longest, _CPU_TOKENS) if device.type == "cpu" else longest
    ids = np.array(text.template.tokenizer.encode(_TEXT, add_special_tokens=False), dtype=np.int32)
    long = np.resize(ids, length)
    forked = np.concatenate([long[: length // 2], np.resize(ids[1:], length - length // 2)])
    for rows in ([np.resize(ids, min(_SHORT_TOKENS, length))], [long, forked]):
        examples = [Example((Tokens(row, np.arange(len(row) // 2, len(row))),)) for row in rows]
        loss = trainer.backward(examples, Sft())["loss"]
        norm = trainer.update(_RATES["full" if train.rank == "full" else "lora"])
        if not math.isfinite(loss + norm) or norm == 0:
            problem = f"A step on {len(rows[0])} tokens gave a loss of {loss:.3g} and a gradient of norm {norm:.3g}."
            findings.problem("training", problem, "Try --set engine.dtype=float32, or --set train.packing=false.")
    passed = f"a short step, and one on rows of {length:,} tokens, in {_attention_of(trainer)}"
    if device.type == "cuda":
        passed += f", with a peak of {torch.cuda.max_memory_allocated(device) / 2**30:.1f} GB"
    findings.pass_unless_failed("training", passed)
    if length < longest:
        findings.notes.append(f"Training takes rows of up to {longest:,} tokens, which a CPU is too slow to try here.")
    if trainer.passes.batch_tokens < train.batch_tokens:
        findings.notes.append(f"Memory ran out in a step. Set train.batch_tokens={trainer.passes.batch_tokens}.")


def _attention_of(trainer: Trainer) -> str:
    if trainer.scorer.flex:
        return "FlexAttention"
    return "dense blocks" if trainer.scorer.packed else "separate rows"


def _logprob_gap(trained: Model, reply: Completion, seed: int) -> float:
    """Load the adapter as the next iteration's training would, and compare its scores with the sampler's."""
    ids = np.array([*reply.prompt_ids, *reply.token_ids], dtype=np.int32)
    with open_trainer(trained.spec, trained.adapter, seed) as trainer:
        (scored,) = trainer.score([Tokens(ids, np.arange(len(reply.prompt_ids), len(ids)))])
    return float(np.abs(scored.logprobs - np.array(reply.logprobs)).mean())


def _compare(before: Completion, after: Completion, gap: float, max_gap: float, findings: Findings) -> None:
    """Check that the sampler changed with the adapter, and that it is now the policy which the trainer has."""
    remedy = "Use --backend transformers, or check that the server runs this very model."
    moved = math.inf
    if before.token_ids == after.token_ids and len(before.logprobs) == len(after.logprobs):
        moved = float(np.abs(np.subtract(after.logprobs, before.logprobs)).mean())
    differ = f"the sampler's log-probabilities differ from the trainer's by {gap:.3f} a token"
    other_policy = not gap <= max(_OTHER_POLICY, max_gap)
    # A cached prefix changes the rounding, so a stale sampler need not repeat its figures to the last bit.
    if moved == 0 or (moved < gap / 2 and not other_policy):
        findings.problem("adapter", "Rounding aside, the backend samples exactly as it did before training.", remedy)
    elif other_policy:
        findings.problem("adapter", f"Through the adapter, {differ}.", remedy)
    elif gap > max_gap:
        findings.notes.append(f"agentr rl would stop at a gap of {gap:.3f}. Raise rl.max_logprob_gap for it.")
    findings.pass_unless_failed("adapter", f"it changes the replies, and {differ}")
