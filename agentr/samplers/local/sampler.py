"""The asynchronous face of the local engines."""

import asyncio
import logging
from datetime import date
from pathlib import Path
from typing import Any

from agentr.concurrency import in_passing_thread
from agentr.config import Engine, ModelSpec
from agentr.cpu import prepare_sampling
from agentr.errors import UsageError
from agentr.model.loading import choose_device, load_merged
from agentr.model.memory import free_memory, reuse_freed_memory
from agentr.model.probe import enable_tree_attention
from agentr.model.swapping import AdapterSwap
from agentr.samplers.base import Generated, Request, through_stop
from agentr.samplers.local.cache import PrefixCache
from agentr.samplers.local.drawing import Job, Style
from agentr.samplers.local.plain_engine import PlainEngine
from agentr.samplers.local.tree_engine import TreeEngine
from agentr.samplers.tokens import TokenSampler
from agentr.seeds import derive_seed, digest

log = logging.getLogger(__name__)
_QUIET_ROUNDS = 24
_FIRST_PART = 256  # tokens


class TransformersSampler(TokenSampler):
    def __init__(self, settings: ModelSpec, today: date) -> None:
        super().__init__(settings, today)
        self.engine: TreeEngine | PlainEngine | None = None
        self._adapter: Path | None = None
        self._swap: AdapterSwap | None = None
        self._vocabulary: Any = None  # llguidance's, once a request has a schema
        self._arrivals: list[Job] = []
        self._answers: dict[Job, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def use(self, adapter: Path | None) -> None:
        if self.engine is None or self.engine.busy or self._swap is None or not self._swap.to(adapter):
            await self.release()
        elif isinstance(self.engine, TreeEngine):  # its keys and values belong to the old weights
            self.engine.cache = PrefixCache(self.engine.cache.capacity)
        self._adapter = adapter

    async def release(self) -> None:
        if self._driver is not None:
            self._driver.cancel()
            await asyncio.gather(self._driver, return_exceptions=True)
            self.engine = self._swap = self._driver = None
            self._arrivals.clear()
            self._answers.clear()
            await asyncio.sleep(0)  # until the loop has turned, the cancellation's traceback holds the engine
            free_memory()

    async def close(self) -> None:
        await self.release()

    async def generate(self, prompt: list[int], request: Request, max_tokens: int) -> Generated:
        stop_ids, spelled = self.text.stop_ids, self.text.template.spelled
        tail = 4 * max(map(len, request.stop), default=0)  # a character takes at most four tokens
        ids: list[int] = []
        logprobs: list[float] = []

        def stops(new: list[int]) -> bool:
            return new[-1] in stop_ids or bool(tail and through_stop(spelled((ids + new)[-tail:]), request.stop))

        style: Style = (request.temperature, request.top_p, request.top_k)
        constraint = None
        if request.schema:
            from agentr.samplers.local.constraint import SchemaConstraint, vocabulary_of

            self._vocabulary = self._vocabulary or vocabulary_of(self.text)
            constraint = SchemaConstraint(self._vocabulary, request.schema)
            style = (*style, int(digest(request.schema, len(prompt)), 16))
        # The cache keeps room for each job at its longest. A program's limit is often the whole context, and seldom
        # reached, so its reply is sampled in growing parts.
        seed, part, stopped = request.seed, _FIRST_PART if request.rules else max_tokens, False
        while len(ids) < max_tokens and not stopped:
            job = Job(prompt + ids, min(part, max_tokens - len(ids)), style, seed, stops, constraint)
            await self._run(job)
            stopped = stops(job.ids)
            ids += job.ids
            logprobs += job.logprobs
            seed, part = derive_seed(request.seed, len(ids)), len(ids)
        if constraint:
            constraint.check()
        return Generated(ids, logprobs if request.logprobs else ())

    async def _run(self, job: Job) -> None:
        answer = self._answers[job] = asyncio.get_running_loop().create_future()
        self._arrivals.append(job)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            await answer
        finally:
            job.finished = True  # an abandoned request leaves the batch

    async def _drive(self) -> None:
        """Step the engine in the event loop's thread, as the trainer does; see `in_passing_thread`."""
        try:
            if self.engine is None:
                self.engine = await asyncio.to_thread(lambda: in_passing_thread(self._load))
            while await self._collect_arrivals(self.engine):
                for job in self.engine.step():
                    answer = self._answers.pop(job)
                    if not answer.done():
                        answer.set_result(None)
        except Exception as error:
            self.engine = self._swap = None
            self._arrivals.clear()
            while self._answers:
                _, answer = self._answers.popitem()
                if not answer.done():
                    answer.set_exception(error)

    async def _collect_arrivals(self, engine: TreeEngine | PlainEngine) -> bool:
        """Let callers act on their answers first: batches are fuller, and the same from run to run."""
        quiet = 0
        while quiet < _QUIET_ROUNDS:
            known = len(self._arrivals)
            await asyncio.sleep(0)
            quiet += 1
            if len(self._arrivals) > known:
                quiet = 0
        # The newest go first: their last turn is still cached. Taken in order, each would evict the next one's prefix.
        engine.waiting.extendleft(reversed(self._arrivals))
        self._arrivals.clear()
        return engine.busy

    def _load(self) -> TreeEngine | PlainEngine:
        name = self.spec.require_model()
        engine = load_engine(name, self.spec.engine, self._adapter)
        if isinstance(engine, TreeEngine) and engine.model.device.type == "cuda":
            log.info("The cache holds %s tokens; see engine.cache_gb.", f"{engine.cache.capacity:,}")
        self._swap = AdapterSwap(engine.model, name, self.spec.engine, self._adapter)
        return engine


def load_engine(name: str, settings: Engine, adapter: Path | None) -> TreeEngine | PlainEngine:
    if settings.int8:
        if choose_device(settings).type != "cpu" or settings.dtype not in ("auto", "float32"):
            raise UsageError("engine.int8 needs engine.device = cpu, and engine.dtype = auto or float32.")
        settings = settings.model_copy(update={"dtype": "float32"})
    model = load_merged(name, settings, adapter)
    reuse_freed_memory()
    cache_bytes = settings.cache_gb * 2**30
    attention = prepare_sampling(model, settings)
    if attention is not None:
        return TreeEngine(model, cache_bytes, attention)
    reason = enable_tree_attention(model)
    if reason is None:
        return TreeEngine(model, cache_bytes)
    log.warning("%s is sampled in plain batches, without a prefix cache, because %s.", name, reason)
    return PlainEngine(model)
