"""vLLM's async engine in this process: adapters are swapped in on a GPU, and merged on a CPU.

The engine starts on the first request, with its prefix cache on, and runs up to `concurrency` sequences, or 1,024 at
most. It loads only safetensors, and no image tower. `max_lora_rank` is rounded up from the ranks in use, and a wider
adapter restarts the engine. `engine.vllm` may not hold `model`, `tokenizer` or `trust_remote_code`, which have their
own settings. With `enable_lora = false` there, adapters are merged on a GPU too.
"""

import asyncio
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import torch

from agentr.concurrency import in_passing_thread
from agentr.config import ModelSpec
from agentr.errors import AgentRError, BackendError, RequestFault, UsageError
from agentr.model.loading import choose_dtype, save_merged
from agentr.model.memory import free_bytes, free_memory, spare_share, trainer_on_gpu
from agentr.model.sizes import empty_model, weight_bytes
from agentr.model.source import MODEL_CONFIG, MODEL_WEIGHTS, check_same_shape
from agentr.samplers.base import Completion, Generated, Once, Request
from agentr.samplers.tokens import TokenSampler
from agentr.samplers.vllm.adapter import PROBE_TOKENS, Adapter, highest_rank, lora_rank, probe_prompt, read_adapter
from agentr.samplers.vllm.process import EngineProcess, engine_arguments, load_platform

log = logging.getLogger(__name__)

# Engine arguments that the trainer must share, and the settings that give them to both.
SHARED_ARGUMENTS = {
    "model": "--model",
    "tokenizer": "engine.tokenizer",
    "trust_remote_code": "engine.trust_remote_code",
}
MOST_SEQUENCES, BATCHED_TOKENS = 1024, 8192  # those of `vllm serve` on an H100
_PINNED_FACTOR = 2  # a sleeping engine pins its weights in blocks that torch rounds up to powers of two


class VllmSampler(TokenSampler):
    def __init__(self, spec: ModelSpec, today: date) -> None:
        super().__init__(spec, today)
        for key, setting in SHARED_ARGUMENTS.items():
            if key in spec.engine.vllm:
                raise UsageError(f"engine.vllm.{key} would reach vLLM alone. Set {setting} instead.")
        self._ready = Once(self._prepare)
        self._numbers = itertools.count(1)  # for requests and adapters: vLLM never reads a known LoRA id again
        self._wanted: Adapter | None = None
        self._engine: EngineProcess | None = None
        self._arguments: dict[str, Any] = {}  # of the running engine
        self._serving: Adapter | None = None
        self._lora: Any = None
        self._beside_trainer = False  # the running engine has left room for one
        self._before_sleep: Generated | None = None  # set while the engine sleeps

    async def use(self, adapter: Path | None) -> None:
        await self._ready.reset()
        self._wanted = await asyncio.to_thread(read_adapter, adapter)

    async def sample(self, request: Request) -> Completion:
        await self._ready()
        return await super().sample(request)

    async def generate(self, prompt: list[int], request: Request, max_tokens: int) -> Generated:
        constraint = {}
        if request.schema:
            from vllm.sampling_params import StructuredOutputsParams

            constraint["structured_outputs"] = StructuredOutputsParams(json=request.schema)
        return await self._generate(
            prompt,
            self._lora,
            max_tokens=max_tokens,
            seed=request.seed,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            stop=list(request.stop),
            stop_token_ids=sorted(self.text.stop_ids),
            detokenize=bool(request.stop),
            skip_special_tokens=False,
            logprobs=0 if request.logprobs else None,
            **constraint,
        )

    async def release(self) -> None:
        await self._ready.reset()
        if self._engine is None or self._before_sleep is not None:
            return
        if not self._arguments["enable_sleep_mode"] or self._llm.errored:
            await self._stop()
            return
        with _step("go to sleep"):
            before = await self._probe(self._lora)
            await self._llm.sleep(level=1)  # level 2 would drop the weights
        self._before_sleep = before

    async def close(self) -> None:
        await self._ready.reset()
        await self._stop()

    @property
    def _llm(self) -> Any:
        if self._engine is None:
            raise BackendError("vLLM was stopped while a request was in flight.")
        return self._engine.llm

    async def _prepare(self) -> None:
        try:
            if self._engine is not None and not self._can_serve(self._wanted):
                await self._stop()
            if self._engine is None:
                await self._start(self._wanted)
            if self._before_sleep is not None:
                await self._wake(self._before_sleep)
            if self._serving != self._wanted:
                await self._swap(self._wanted)
        except BaseException:
            await self._stop()
            raise

    def _can_serve(self, adapter: Adapter | None) -> bool:
        if self._llm.errored or (trainer_on_gpu() and not self._beside_trainer):  # its share is fixed at its start
            return False
        if not self._arguments["enable_lora"]:
            return adapter == self._serving
        return adapter is None or (not adapter.whole and adapter.rank <= self._arguments["max_lora_rank"])

    async def _start(self, adapter: Adapter | None) -> None:
        arguments = self._arguments = self._choose_arguments(await asyncio.to_thread(load_platform), adapter)
        engine_arguments(arguments)  # refuse a bad key before the slow work
        engine = self._engine = EngineProcess()
        self._beside_trainer = trainer_on_gpu()
        if adapter is not None and adapter.whole:
            check_same_shape(self.spec.engine, arguments["model"], adapter.folder)
            for name in (MODEL_CONFIG, MODEL_WEIGHTS):  # vLLM would read the training state beside them as weights
                (engine.scratch / name).symlink_to(adapter.folder / name)
            arguments["model"], self._serving = str(engine.scratch), adapter
        elif adapter is not None and not arguments["enable_lora"]:
            # Merging refuses an adapter whose weights do not all find their place, so it needs no probe.
            await engine.run(partial(in_passing_thread, partial(self._merge, adapter, engine.scratch)))
            arguments["model"], self._serving = str(engine.scratch), adapter
        free_memory()
        await engine.start(arguments)
        self.text = replace(self.text, context=min(self.text.context, engine.llm.model_config.max_model_len))
        cached = engine.llm.vllm_config.cache_config.kv_cache_size_tokens
        if cached:
            log.info("vLLM's cache holds %s tokens, which all requests in flight share.", f"{cached:,}")

    def _merge(self, adapter: Adapter, folder: Path) -> None:
        engine, arguments = self.spec.engine, self._arguments
        if arguments["dtype"] == "auto":  # on a GPU, where vLLM would round float32 weights again
            engine = engine.model_copy(update={"dtype": "bfloat16"})
        elif arguments["dtype"] == "float32":
            engine = engine.model_copy(update={"dtype": "float32"})
        if save_merged(arguments["model"], engine, adapter.folder, folder) == torch.float32:
            arguments["dtype"] = engine.vllm.get("dtype", "float32")

    def _choose_arguments(self, platform: Any, adapter: Adapter | None) -> dict[str, Any]:
        engine, model = self.spec.engine, self.spec.require_model()
        arguments = {
            "model": model,
            "tokenizer": engine.tokenizer or model,
            "trust_remote_code": engine.trust_remote_code,
            "load_format": "safetensors",
            # For a Mistral repository vLLM would choose Mistral's own formats, and not the model that is trained.
            "config_format": "hf",
            "tokenizer_mode": "hf",
            "language_model_only": True,  # image towers would only take memory
            # Started as a library, vLLM runs 128 sequences and 2,048 tokens a step, whatever the hardware.
            "max_num_seqs": min(self.spec.concurrency, MOST_SEQUENCES),
            "max_num_batched_tokens": BATCHED_TOKENS,
            "dtype": engine.dtype,
            "max_model_len": self.text.context,
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",
            "enable_prefix_caching": True,
            "enable_lora": not platform.is_cpu(),  # the CPU's LoRA kernels are several times slower than merging
            "enable_sleep_mode": platform.is_sleep_mode_available() and self._host_has_room(),
            "disable_log_stats": True,
            "use_tqdm_on_load": False,
        }
        if platform.is_cpu():
            arguments["dtype"] = str(choose_dtype(engine, torch.device("cpu"))).removeprefix("torch.")
            arguments["kv_cache_memory_bytes"] = int(engine.cache_gb * 2**30)
            arguments["enforce_eager"] = True
            # On a CPU, a seeded request whose prompt is split across steps kills the engine.
            arguments |= {"enable_chunked_prefill": False, "max_num_batched_tokens": max(self.text.context, 4096)}
            arguments["enable_prefix_caching"] = not self.text.recurrent  # caching a state needs split prompts
        else:
            arguments["gpu_memory_utilization"] = self._gpu_share()
            if self.text.recurrent:  # with whole graphs, vLLM refuses to start unless every sequence has a state block
                arguments["compilation_config"] = {"cudagraph_mode": "PIECEWISE"}
        arguments |= engine.vllm
        if adapter is not None and adapter.whole:
            arguments["enable_lora"] = False
        if arguments["enable_lora"]:
            asked = arguments.get("max_lora_rank", 1)
            if not isinstance(asked, int):
                raise UsageError(f"Bad setting engine.vllm.max_lora_rank = {asked}: it must be a whole number.")
            arguments["max_lora_rank"] = lora_rank(max(asked, highest_rank(self.spec.train, adapter)))
        return arguments

    def _host_has_room(self) -> bool:
        """Say whether the weights can wait in host memory during training. If not, the engine is stopped instead."""
        pinned = _PINNED_FACTOR * weight_bytes(empty_model(self.spec, torch.bfloat16))
        return pinned < free_bytes(torch.device("cpu"))

    def _gpu_share(self) -> float:
        most, spare = self.spec.engine.gpu_memory, round(spare_share(), 2)
        if spare >= most or "gpu_memory_utilization" in self.spec.engine.vllm:
            return most
        if spare <= 0:
            raise BackendError(
                "The trainer and other programs leave vLLM no room on the GPU. Lower train.batch_tokens, set "
                "train.gradient_checkpointing=true, or give the trainer another GPU with engine.device=cuda:1."
            )
        log.info("vLLM takes %.2f of the GPU's memory, since the trainer or other programs need the rest.", spare)
        return spare

    async def _wake(self, before: Generated) -> None:
        free_memory()  # what the trainer left in torch's cache
        with _step("wake up"):
            if await self._llm.wake_up() is False:  # a request would wait for ever
                raise RuntimeError("it is still asleep")
            after = await self._probe(self._lora)
        self._before_sleep = None
        if after.ids != before.ids:
            raise BackendError(
                "vLLM answers a fixed probe differently after sleeping, so its weights may be damaged. Run again "
                "with --set engine.vllm.enable_sleep_mode=false, which restarts it after each training."
            )

    async def _swap(self, adapter: Adapter | None) -> None:
        from vllm.lora.request import LoRARequest

        if self._lora is not None:
            with _step("unload an adapter"):
                await self._llm.remove_lora(self._lora.lora_int_id)
        self._lora = self._serving = None
        if adapter is None:
            return
        folder = await asyncio.to_thread(adapter.folder_for, self.text)
        lora = LoRARequest(adapter.name, next(self._numbers), str(folder))
        with _step(f"load the adapter {adapter.folder}"):
            await self._llm.add_lora(lora)  # loaded by a request instead, a bad adapter would kill the engine
            adapter.require_effect(await self._probe(None), await self._probe(lora))
        self._lora, self._serving = lora, adapter

    async def _stop(self) -> None:
        engine, self._engine = self._engine, None
        self._lora = self._serving = self._before_sleep = None
        if engine is not None:
            await engine.stop()

    async def _probe(self, lora: Any) -> Generated:
        prompt = probe_prompt(self.text)
        return await self._generate(prompt, lora, max_tokens=PROBE_TOKENS, temperature=0.0, logprobs=0, ignore_eos=True)

    async def _generate(self, prompt: list[int], lora: Any, **fields: Any) -> Generated:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        llm = self._llm
        try:
            params = SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY, **fields)
            stream = llm.generate({"prompt_token_ids": prompt}, params, str(next(self._numbers)), lora_request=lora)
            results = [result async for result in stream]
        except Exception as error:
            if llm.errored:
                raise BackendError(
                    "vLLM's engine died; its log is above. If memory ran out, lower engine.gpu_memory or "
                    "--concurrency. The same command resumes the run."
                ) from error
            raise RequestFault(f"vLLM failed a request: {error.__cause__ or error}") from error
        output = results[-1].outputs[0]
        if output.finish_reason not in ("stop", "length"):
            raise RequestFault(f"vLLM ended a request early: {output.finish_reason}.")
        ids = list(output.token_ids)
        if fields["logprobs"] is None:
            return Generated(ids)
        return Generated(ids, [step[token].logprob for token, step in zip(ids, output.logprobs, strict=True)])


@contextmanager
def _step(what: str) -> Iterator[None]:
    """Say which step failed, since errors from the engine's process arrive as plain exceptions."""
    try:
        yield
    except Exception as error:
        if isinstance(error, AgentRError) and not isinstance(error, RequestFault):
            raise
        raise BackendError(f"vLLM could not {what}: {str(error)[:500]}") from error
