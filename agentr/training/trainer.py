"""The one LoRA trainer."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from torch import Tensor

from agentr.config import Settings, Train
from agentr.errors import AgentRError, UsageError
from agentr.model.loading import attach_adapter, choose_device, load_base
from agentr.training.examples import Example, plan_steps
from agentr.training.objectives import Dpo, Objective, Sft
from agentr.training.packing import Unit
from agentr.training.scoring import Scorer


def load_trainable(settings: Settings, start: Path | None, seed: int) -> Any:
    """The model with a LoRA adapter on every linear layer: `start`, or a new one."""
    engine, train = settings.engine, settings.train
    if engine.dtype == "float16":  # its gradients underflow
        engine = engine.model_copy(update={"dtype": "auto"})
    model = load_base(settings.require_model(), engine, choose_device(engine))
    if start is not None:
        return attach_adapter(model, start, trainable=True)
    lora = LoraConfig(
        r=train.rank, lora_alpha=train.lora_alpha or 2 * train.rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return get_peft_model(model, lora)


def learning_rate_factor(step: int, steps: int, warmup: float) -> float:
    """A linear rise, then a cosine. No step has a rate of zero, which matters when there are few."""
    rising = math.ceil(steps * warmup)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / max(1, steps - rising))) / 2


class Trainer:
    def __init__(self, adapted: Any, settings: Train) -> None:
        self.adapted = adapted
        self.settings = settings
        self.objective: Objective = Dpo(settings.dpo_beta) if settings.objective == "dpo" else Sft()
        self.parameters = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
        self._accelerator = Accelerator(device_placement=False, mixed_precision="no")
        if self._accelerator.num_processes > 1:
            raise UsageError("Training runs in one process. Start agentr without a launcher.")
        model = adapted.get_base_model()
        self.scorer = Scorer(model, settings.packing)
        if settings.gradient_checkpointing and model.supports_gradient_checkpointing:
            # transformers renamed it within the versions that vLLM and we support.
            (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        model.train()
        for module in model.modules():  # a shared prefix could not have a dropout mask for each row
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0

    def _score(self, batch: Sequence[Unit]) -> list[tuple[Unit, list[Tensor]]]:
        model = self.scorer.model
        with torch.autocast(model.device.type, model.dtype, enabled=model.dtype == torch.bfloat16):
            logprobs = iter(self.scorer.logprobs([sequence for unit in batch for sequence in unit]))
        return [(unit, [next(logprobs) for _ in unit]) for unit in batch]

    def _score_all(self, units: Sequence[Unit]) -> Iterator[tuple[Unit, list[Tensor]]]:
        for batch in self.scorer.batches(units, self.settings.batch_tokens):
            with torch.no_grad():
                scored = self._score(batch)
            yield from scored

    def backward(self, examples: Sequence[Example]) -> float:
        """Add one step's gradients, and return its loss. Neither depends on how the step is split into batches."""
        count, total = self.objective.count(examples), 0.0
        for batch in self.scorer.batches(list(self.objective.units(examples)), self.settings.batch_tokens):
            loss = torch.stack([self.objective.loss(*scored) for scored in self._score(batch)]).sum() / count
            self._accelerator.backward(loss)
            total += loss.item()
        return total

    async def fit(
        self, examples: Sequence[Example], epochs: int, seed: int, on_step: Callable[[int, float], None]
    ) -> dict[str, Any]:
        """Train, calling `on_step(steps in all, loss)` after each update. `loss` is the last epoch's mean."""
        settings, started = self.settings, time.monotonic()
        plans = [plan_steps(examples, settings.batch_rows, seed, epoch) for epoch in range(epochs)]
        steps = [step for plan in plans for step in plan]
        optimiser = self._accelerator.prepare(torch.optim.AdamW(self.parameters, weight_decay=0.0, foreach=True))
        losses = []
        # Under autocast the adapter computes in the model's dtype, so peft's copy of each input is wasted.
        with disable_input_dtype_casting(self.adapted, active=self.scorer.model.dtype == torch.bfloat16):
            self.objective.prepare(examples, self._score_all)
            for number, step in enumerate(steps):
                losses.append(self.backward(step))
                norm = self._accelerator.clip_grad_norm_(self.parameters, settings.max_grad_norm)
                if not math.isfinite(losses[-1] + float(norm)):
                    raise AgentRError(f"Training diverged at step {number + 1}. Lower train.learning_rate.")
                rate = settings.learning_rate * learning_rate_factor(number, len(steps), settings.warmup)
                optimiser.param_groups[0]["lr"] = rate
                optimiser.step()
                optimiser.zero_grad()
                on_step(len(steps), losses[-1])
                await asyncio.sleep(0)  # where Ctrl-C takes effect
        last_epoch = zip(losses[-len(plans[-1]) :], plans[-1], strict=True)
        return {
            "loss": sum(loss * self.objective.count(step) for loss, step in last_epoch)
            / self.objective.count(examples),
            "first_loss": losses[0],
            "steps": len(steps),
            "epochs": epochs,
            "packed": self.scorer.packed,
            "row_tokens": epochs * sum(len(sequence.ids) for example in examples for sequence in example.sequences),
            "computed_tokens": self.scorer.computed_tokens,
            "seconds": round(time.monotonic() - started, 1),
        }

    def save(self, folder: Path) -> None:
        self.adapted.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's blank card
