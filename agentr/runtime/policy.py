"""The model that acts or judges: its sampler, the adapter in use, and the limit on requests in flight."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from agentr.concurrency import PriorityGate
from agentr.config import ModelSpec
from agentr.config.keys import OPENAI_KEY
from agentr.errors import RequestFault
from agentr.rollout import Actor
from agentr.runtime.budget import Metered
from agentr.samplers import backends
from agentr.samplers.base import Sampler
from agentr.store.secrets import remember_secrets
from agentr.types import Task


class Policy:
    """One model's sampler, which serves one adapter at a time."""

    def __init__(self, spec: ModelSpec, today: date) -> None:
        self.today = today  # a run pins it, since some chat templates print the date
        self.spec = spec
        self._gate = PriorityGate(spec.concurrency)
        self._sampler: Sampler | None = None
        self._adapter: Path | None = None
        self._in_use = False

    @property
    def sampler(self) -> Sampler:
        """It is made on first use, so that resuming a finished run loads nothing."""
        if self._sampler is None:
            self._sampler = backends.make_sampler(self.spec, self.today)
        return self._sampler

    async def use(self, adapter: Path | None) -> None:
        """Sample from this adapter from now on, or from the base model."""
        if not self._in_use or adapter != self._adapter:
            await self.sampler.use(adapter)
        self._adapter, self._in_use = adapter, True

    def expect(self, tasks: int) -> None:
        """Say how many tasks are about to start, so that the last of them end together."""
        self._gate.expect(tasks)

    def actor(self, task: Task) -> Actor:
        assert self._in_use, "call use() first"
        return Actor(Metered(self.sampler), self._gate, self.spec.sampling, f"{task.env}/{task.id}")

    @property
    def context_remedy(self) -> str:
        if self.spec.backend == "openai":  # it leaves the limit to the server
            return "Serve the model with a longer context, or lower sampling.max_tokens."
        return "Raise sampling.context, if the model's window and any server's limit allow it."

    def overflow(self, what: str) -> RequestFault:
        """For a task of which no prompt fitted. That says nothing about the actor, so it is a fault."""
        return RequestFault(f"{what} overflowed the context of {self.spec.model}. {self.context_remedy}")

    async def check_servers(self) -> None:
        """Find out that a server is down, or cannot load adapters, before the training that would need it."""
        if isinstance(self.sampler, backends.Served):
            await self.sampler.check(adapters=True)

    async def release(self) -> None:
        """Hand the model's memory to the trainer, or to another model."""
        if self._sampler is not None:
            await self._sampler.release()
        self._in_use = False

    async def close(self) -> None:
        if self._sampler is not None:
            await self._sampler.close()


@dataclass(frozen=True)
class Model:
    """A model with one adapter, or with none. This is the actor that passes from stage to stage."""

    policy: Policy
    adapter: Path | None = None

    @property
    def spec(self) -> ModelSpec:
        return self.policy.spec

    def with_adapter(self, adapter: Path | None) -> "Model":
        return Model(self.policy, adapter)

    async def load(self) -> Policy:
        """Make the policy sample from this adapter, and return it."""
        await self.policy.use(self.adapter)
        return self.policy


@asynccontextmanager
async def open_policy(spec: ModelSpec, today: date | None = None) -> AsyncIterator[Policy]:
    """Open a model. Nothing loads until it is first sampled."""
    remember_secrets([spec.engine.api_key_env or OPENAI_KEY], [spec.engine.vllm])
    policy = Policy(spec, today or date.today())
    try:
        yield policy
    finally:
        await policy.close()


@asynccontextmanager
async def open_beside(spec: ModelSpec, actor: Policy) -> AsyncIterator[Policy]:
    """Open a judge or a teacher, ready to sample. One that runs on this machine gets the actor's memory."""
    if not spec.server:
        await actor.release()
    async with open_policy(spec, actor.today) as policy:
        await policy.use(None)
        yield policy
