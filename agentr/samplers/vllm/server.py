"""`vllm serve`, given token ids, so that its prompts are the trainer's. Adapters are loaded at run time.

`--model` is the server's name for the model. Where that is no Hub id or folder, `engine.tokenizer` names one.

- Each replica loads and probes an adapter before it gets a request for it, and again if it restarts. The name comes
  from the adapter's content and path, so a resumed run reuses it. It is unloaded when it is replaced or the run ends;
  shards leave it loaded for one another.
- The context is the smallest of `sampling.context`, the model's window and each server's `max_model_len`.
- Every sampling field is sent, so the model's `generation_config.json` has no say. vLLM takes four stop strings unless
  `VLLM_MAX_STOP_STRINGS` is raised.
- Log-probabilities at a temperature other than 0 or 1 need `--logprobs-mode processed_logprobs`. A probe checks for it.
"""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from agentr.concurrency import gather
from agentr.config import ModelSpec
from agentr.errors import AgentRError, BackendError, RequestFault, UsageError
from agentr.samplers.base import Completion, Generated, Once, Request
from agentr.samplers.http import NotFound, Servers, Transient
from agentr.samplers.tokens import TokenSampler
from agentr.samplers.vllm.adapter import PROBE_TOKENS, Adapter, highest_rank, lora_rank, probe_prompt, read_adapter

log = logging.getLogger(__name__)

UNLOAD_SECONDS = 5
# vLLM answers 500 to an adapter that it can never load, as well as in a passing fault.
_UNFIT_ADAPTER = re.compile(r"max_lora_rank|target modules|not (yet )?support|only supports", re.IGNORECASE)
# A field that is left out takes its value from the model's generation_config.
PLAIN_SAMPLING = {
    "n": 1,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "skip_special_tokens": False,
    "add_special_tokens": False,
    "return_token_ids": True,
}


class VllmServerSampler(TokenSampler):
    def __init__(self, spec: ModelSpec, today: date) -> None:
        super().__init__(spec, today)
        self._model = spec.require_model()
        self._servers = Servers(spec)
        self._ready = Once(self._prepare_all)
        self._adapter: Adapter | None = None
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._prepared: set[str] = set()  # replicas shown to serve the current adapter
        self._unready: dict[str, Transient] = {}  # why each replica last failed to
        self._tempered: set[str] = set()  # replicas shown to give log-probabilities at the request's temperature
        self._loaded: dict[str, str] = {}  # the adapter name that we last gave each replica

    async def check(self, *, adapters: bool = False) -> None:
        """Check that every replica serves the model, and can load adapters if the work will need that."""

        async def try_loading(url: str) -> None:
            try:
                with suppress(RequestFault):  # an empty request is refused only where the route exists
                    await self._servers.send(url, "/load_lora_adapter", {"lora_name": "", "lora_path": ""})
            except NotFound:
                raise BackendError(f"{url} cannot load adapters. {self._lora_remedy()}") from None

        await self._on_each(self._models)
        if adapters:
            await self._on_each(try_loading)

    async def use(self, adapter: Path | None) -> None:
        wanted = await asyncio.to_thread(read_adapter, adapter)
        if wanted is not None and wanted.whole:
            raise UsageError(
                f"{adapter} holds all of a model's weights, which a running server cannot load. Use --backend vllm or "
                "transformers, or serve the model that agentr export --format merged writes."
            )
        if wanted is not None:
            lora_rank(wanted.rank)  # refuses a rank that no server takes
        await self._ready.reset()
        self._adapter = wanted
        self._prepared.clear()

    async def sample(self, request: Request) -> Completion:
        await self._ready()
        return await super().sample(request)

    async def generate(self, prompt: list[int], request: Request, max_tokens: int) -> Generated:
        fields: dict[str, Any] = {
            "max_tokens": max_tokens,
            "seed": request.seed,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k,
            "stop": list(request.stop),
            "stop_token_ids": sorted(self.text.stop_ids),
            "logprobs": 0 if request.logprobs else None,
        }
        if request.schema:
            fields["structured_outputs"] = {"json": request.schema}

        async def attempt(url: str) -> Generated:
            await self._prepare(url)
            if request.logprobs and request.temperature not in (0, 1):
                await self._require_tempered(url)
            if self._adapter is None:
                return await self._complete(url, self._model, prompt, fields)
            try:
                return await self._complete(url, self._adapter.name, prompt, fields)
            except NotFound:
                self._prepared.discard(url)  # it has restarted
                raise Transient(f"{url} has lost the adapter {self._adapter.name}", status=404) from None

        return await self._servers.call(attempt, request.group)

    async def release(self) -> None:
        await self._ready.reset()
        await self._servers.close()

    async def close(self) -> None:
        try:
            await self._ready.reset()
            if not self.spec.shard:  # other shards, or other Ray workers, may still be sampling from it
                await asyncio.gather(*map(self._unload, list(self._loaded)))
        finally:
            self._prepared.clear()
            await self._servers.close()

    async def _on_each(self, attempt: Callable[[str], Awaitable[object]]) -> None:
        await gather(self._servers.call(attempt, only=url) for url in self._servers.urls)

    async def _prepare_all(self) -> None:
        """Prepare every replica that is up. One that is down is left for later, and gets no request until then."""
        await asyncio.to_thread(lambda: self.text)
        try:
            for failure in await asyncio.gather(*map(self._prepare, self._servers.urls), return_exceptions=True):
                if failure is not None and not isinstance(failure, Transient):
                    raise failure
            if not self._prepared:
                await self._servers.call(self._prepare)
        except RequestFault as fault:
            raise BackendError(f"{fault} No request can be served; see the server's log.") from None

    async def _prepare(self, url: str) -> None:
        if url in self._prepared:
            return
        waited = self._locks[url].locked()
        async with self._locks[url]:
            if url in self._prepared:
                return
            if waited and url in self._unready:  # else each waiting request would try a dead replica in turn
                raise self._unready[url].with_traceback(None)
            self._unready.pop(url, None)
            try:
                await self._give_adapter(url)
            except Transient as failure:
                self._unready[url] = failure
                raise
            self._prepared.add(url)

    async def _give_adapter(self, url: str) -> None:
        insist, adapter = self._servers.insist, self._adapter
        models = await insist(partial(self._models, url))
        window = models[self._model].get("max_model_len")
        if isinstance(window, int) and window < self.text.context:
            log.warning("%s holds %d tokens, so that is the context, not %d.", url, window, self.text.context)
            self.text = replace(self.text, context=window)
        if adapter is None or self._loaded.get(url) != adapter.name:
            await self._unload(url)
        if adapter is not None:
            if adapter.name not in models:
                await insist(partial(self._load, url, adapter))
            self._loaded[url] = adapter.name
            base = await insist(partial(self._probe, url, self._model))
            try:
                adapter.require_effect(base, await insist(partial(self._probe, url, adapter.name)))
            except NotFound:  # it has restarted since, or the answer to the load was not its own
                raise Transient(f"{url} has lost the adapter {adapter.name}", status=404) from None

    async def _models(self, url: str) -> dict[str, Any]:
        models = await self._servers.fetch(url, "/models", None, lambda reply: {m["id"]: m for m in reply["data"]})
        if self._model not in models:
            raise BackendError(
                f"{url} does not serve {self._model}, but: {', '.join(map(str, list(models)[:10]))}. Pass one of "
                "these as --model, or start the server with --served-model-name."
            )
        return models

    async def _load(self, url: str, adapter: Adapter) -> None:
        body = {"lora_name": adapter.name, "lora_path": str(adapter.folder_for(self.text))}
        try:
            await self._servers.send(url, "/load_lora_adapter", body)
        except (NotFound, RequestFault, Transient) as error:
            if isinstance(error, Transient) and not (error.status == 500 and _UNFIT_ADAPTER.search(str(error))):
                raise
            if "already been loaded" not in str(error):
                said = str(error).removesuffix(". Check --model and --server.")
                raise BackendError(
                    f"Cannot load the adapter: {said}. {self._lora_remedy()} The server must be able to read "
                    f"{adapter.folder} at that same path."
                ) from None

    async def _unload(self, url: str) -> None:
        name = self._loaded.pop(url, None)
        if name is None:
            return
        try:
            async with asyncio.timeout(UNLOAD_SECONDS):
                await self._servers.send(url, "/unload_lora_adapter", {"lora_name": name})
        except NotFound:
            pass
        except (AgentRError, Transient, TimeoutError):
            log.warning("%s did not unload the adapter %s, which is no longer used.", url, name)

    def _lora_remedy(self) -> str:
        rank = lora_rank(highest_rank(self.spec.train, self._adapter))
        return (
            f"Start the server as: VLLM_ALLOW_RUNTIME_LORA_UPDATING=True vllm serve {self._model} --enable-lora "
            f"--max-lora-rank {rank}."
        )

    async def _require_tempered(self, url: str) -> None:
        """Refuse a server that gives raw log-probabilities. With one candidate left, a processed one is 0."""
        if url in self._tempered:
            return
        probe = await self._probe(url, self._model, temperature=1.0, top_k=1)
        if max(probe.logprobs) < 0:  # the best of several, since tied tokens share the probability
            raise BackendError(
                f"{url} gives log-probabilities that ignore the temperature. Start it with "
                "--logprobs-mode processed_logprobs, or sample at temperature 1."
            )
        self._tempered.add(url)

    async def _probe(self, url: str, model: str, **changes: float) -> Generated:
        fields = {"max_tokens": PROBE_TOKENS, "seed": 0, "temperature": 0.0, "logprobs": 0, "ignore_eos": True}
        return await self._complete(url, model, probe_prompt(self.text), fields | changes)

    async def _complete(self, url: str, model: str, prompt: list[int], fields: dict[str, Any]) -> Generated:
        body = {"model": model, "prompt": prompt, **PLAIN_SAMPLING, **fields}
        return await self._servers.fetch(url, "/completions", body, partial(_generated, url, body))


def _generated(url: str, body: dict[str, Any], reply: Any) -> Generated:
    choice = reply["choices"][0]
    ids = choice.get("token_ids")
    if choice["finish_reason"] not in ("stop", "length"):
        raise ValueError("the server gave up in mid-reply")
    if ids is None:
        raise BackendError(f"{url} returns no token ids. Upgrade its vLLM, or use --backend openai.")
    if choice.get("prompt_token_ids") not in (None, body["prompt"]):
        raise BackendError(f"{url} changed the prompt's token ids, so they differ from training's. Use plain vLLM.")
    if not 0 < len(ids) <= body["max_tokens"] or not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise ValueError("not token ids")
    if body["logprobs"] is None:
        return Generated(ids)
    scores = choice["logprobs"]["token_logprobs"]
    return Generated(ids, [float(score) for _, score in zip(ids, scores, strict=True)])
