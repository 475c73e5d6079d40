"""Two real training steps, and a reply through their adapter: what a run would only reach after its first search."""

import math
import tempfile
from pathlib import Path

import numpy as np
import torch

from agentr.chat.messages import Conversation, Message
from agentr.commands.check.findings import Findings
from agentr.config import Settings
from agentr.errors import AgentRError
from agentr.model.source import load_text
from agentr.runtime.adapters import given_adapter
from agentr.runtime.policy import Policy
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


async def check_training(policy: Policy, settings: Settings, findings: Findings) -> None:
    start, stage = given_adapter(settings), "training"
    remedy = "Fix that, or try --set train.packing=false. If this model will only search, pass --no-train."
    # A server reads adapters from a run's folder, and may not see this machine's temporary one.
    with tempfile.TemporaryDirectory(prefix=".agentr-check-", dir="." if settings.server else None) as temporary:
        Path(temporary).chmod(0o755)
        adapter = Path(temporary).resolve() / "adapter"
        try:
            before = await _reply(policy, start)
            with open_trainer(settings.actor, start, settings.seed) as trainer:
                _take_steps(trainer, settings, policy, findings)
                trainer.save(adapter)
            if findings.failed(stage):
                return
            stage, remedy = "adapter", "Fix that, or try another --backend."
            _compare(before, await _reply(policy, adapter), adapter, settings, findings)
        except AgentRError as error:
            findings.problem(stage, str(error), remedy)
        except Exception as error:  # unknown architectures fail in unknown ways
            findings.problem(stage, f"{type(error).__name__}: {str(error)[:500]}", remedy)


async def _reply(policy: Policy, adapter: Path | None) -> Completion:
    await policy.use(adapter)
    reply = await policy.sampler.sample(Request(_GREETING.messages, 0, _REPLY_TOKENS, logprobs=True))
    await policy.release()
    return reply


def _take_steps(trainer: Trainer, settings: Settings, policy: Policy, findings: Findings) -> None:
    """One short row; then two of the longest that training takes, which share their first half."""
    train, text, device = settings.train, load_text(settings.actor, policy.today), trainer.scorer.model.device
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
    way = "FlexAttention" if trainer.scorer.flex else "dense blocks" if trainer.scorer.packed else "separate rows"
    peak = f", with a peak of {torch.cuda.max_memory_allocated(device) / 2**30:.1f} GB" if device.type == "cuda" else ""
    findings.pass_unless_failed("training", f"a short step, and one on rows of {length:,} tokens, in {way}{peak}")
    if length < longest:
        findings.notes.append(f"Training takes rows of up to {longest:,} tokens, which a CPU is too slow to try here.")
    if trainer.batch_tokens < train.batch_tokens:
        findings.notes.append(f"Memory ran out in a step. Set train.batch_tokens={trainer.batch_tokens}.")


def _compare(before: Completion, after: Completion, adapter: Path, settings: Settings, findings: Findings) -> None:
    """The stored adapter is loaded as the next iteration's training would load it, and scores the sampler's reply."""
    if not after.logprobs:
        findings.notes.append("The backend gave no log-probabilities, so the adapter's effect was not checked.")
        return
    remedy = "Use --backend transformers, or check that the server runs this very model."
    same_tokens = before.token_ids == after.token_ids and len(before.logprobs) == len(after.logprobs)
    moved = float(np.abs(np.subtract(after.logprobs, before.logprobs)).mean()) if same_tokens else math.inf
    ids = np.array([*after.prompt_ids, *after.token_ids], dtype=np.int32)
    with open_trainer(settings.actor, adapter, settings.seed) as trainer:
        (scored,) = trainer.score([Tokens(ids, np.arange(len(after.prompt_ids), len(ids)))])
    gap = float(np.abs(scored.logprobs - np.array(after.logprobs)).mean())
    differ = f"the sampler's log-probabilities differ from the trainer's by {gap:.3f} a token"
    other_policy = not gap <= max(_OTHER_POLICY, settings.rl.max_logprob_gap)
    # A cached prefix changes the rounding, so a stale sampler need not repeat its figures to the last bit.
    if moved == 0 or (moved < gap / 2 and not other_policy):
        findings.problem("adapter", "Rounding aside, the backend samples exactly as it did before training.", remedy)
    elif other_policy:
        findings.problem("adapter", f"Through the adapter, {differ}.", remedy)
    elif gap > settings.rl.max_logprob_gap:
        findings.notes.append(f"agentr rl would stop at a gap of {gap:.3f}. Raise rl.max_logprob_gap for it.")
    findings.pass_unless_failed("adapter", f"it changes the replies, and {differ}")
