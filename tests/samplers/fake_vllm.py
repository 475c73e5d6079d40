"""vLLM's caches and their traps, as an engine on a GPU and as a server. A reply tells which weights made it."""

import json
import sys
from datetime import date
from pathlib import Path
from types import SimpleNamespace as Namespace

import numpy
from aiohttp import web
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from agentr.chat.messages import Message
from agentr.samplers.base import Request
from tests.samplers.fake_server import FakeServer, error

TODAY = date(2026, 1, 1)
WORDS = ["base", "one", "two", "three", "garbage", "?", "<s>", "<end>"]
BOS, END = WORDS.index("<s>"), WORDS.index("<end>")


def ask(text="hello", **changes):
    return Request(**{"messages": [Message("user", text)], "seed": 5, "max_tokens": 4} | changes)


def make_model(folder):
    """A tokenizer and a template that both add a BOS. There are no weights."""
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="<end>")
    tokenizer.chat_template = "<s>{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 512}))
    return str(folder)


def make_adapter(folder, word, rank=8, prefix="base_model.model", **config):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 16, **config})
    )
    weights = {f"{prefix}.q_proj.lora_B.weight": numpy.full((1, 1), WORDS.index(word), numpy.float32)}
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


def read_weights(folder, max_rank):
    if json.loads((Path(folder) / "adapter_config.json").read_text())["r"] > max_rank:
        raise ValueError("LoRA rank is greater than max_lora_rank")
    weights = load_file(Path(folder) / "adapter_model.safetensors")
    return int(weights.get("base_model.model.q_proj.lora_B.weight", numpy.zeros(1)).item())  # strays are skipped


class FakeEngine:
    """Caches weights by id, and KV by name and path."""

    def __init__(self, arguments):
        self.arguments = arguments
        self.model_config = Namespace(max_model_len=arguments["max_model_len"])
        self.vllm_config = Namespace(cache_config=Namespace(kv_cache_size_tokens=12_345))
        self.weights, self.kv, self.requests, self.sleeps = {}, {}, [], []
        self.asleep = self.damaged = self.errored = self.gone = False

    async def add_lora(self, lora):
        assert self.arguments["enable_lora"] and not self.asleep and lora.lora_int_id >= 1
        if lora.lora_int_id not in self.weights:
            self.weights[lora.lora_int_id] = read_weights(lora.lora_path, self.arguments["max_lora_rank"])

    async def remove_lora(self, number):
        del self.weights[number]

    async def generate(self, prompt, params, request_id, *, lora_request):
        assert not (self.asleep or self.gone or self.errored)
        self.requests.append((prompt["prompt_token_ids"], params))
        token = 0
        if lora := lora_request:
            token = self.kv.setdefault((lora.lora_name, lora.lora_path), self.weights[lora.lora_int_id])
        ids = [WORDS.index("garbage") if self.damaged else token, END]
        scores = [{END - 1: Namespace(logprob=-9.0), chosen: Namespace(logprob=-0.5)} for chosen in ids]
        yield Namespace(outputs=[Namespace(token_ids=ids, logprobs=scores, finish_reason="stop")])

    async def sleep(self, level):
        assert self.arguments["enable_sleep_mode"]
        self.sleeps.append(level)
        self.asleep, self.damaged = True, level > 1

    async def wake_up(self):
        self.asleep = False

    def shutdown(self):
        self.gone = True


def install(monkeypatch, *, cpu=False, host_gib=64):
    """Stand in for the `vllm` package. Returns the list of the engines started."""
    started = []

    def start(arguments):
        assert all(engine.gone for engine in started), "two engines on one GPU"
        if arguments.get("gpu_memory_utilization") == 1:
            started.append(Namespace(gone=True))
            raise RuntimeError("Engine core initialization failed")
        started.append(FakeEngine(arguments))
        return started[-1]

    def arguments(**values):
        if "nonsense" in values:
            raise TypeError("unexpected keyword argument 'nonsense'")
        return values

    def lora(name, number, path):
        return Namespace(lora_name=name, lora_int_id=number, lora_path=path)

    platform = Namespace(device_type="any", is_cpu=lambda: cpu, is_sleep_mode_available=lambda: not cpu)
    modules = {
        "vllm": Namespace(AsyncEngineArgs=arguments),
        "vllm.platforms": Namespace(current_platform=platform),
        "vllm.lora.request": Namespace(LoRARequest=lora),
        "vllm.sampling_params": Namespace(
            SamplingParams=dict, StructuredOutputsParams=dict, RequestOutputKind=Namespace(FINAL_ONLY=2)
        ),
        "vllm.v1.engine.async_llm": Namespace(AsyncLLM=Namespace(from_engine_args=start)),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("agentr.samplers.vllm.engine.free_bytes", lambda device: host_gib * 2**30)
    return started


class FakeVllmServer(FakeServer):
    def __init__(self, model, *, window=512, loads=True, processed=False, **overrides):
        super().__init__()
        self.model, self.window, self.loads, self.processed = model, window, loads, processed
        self.overrides = overrides  # of each choice's fields
        self.adapters, self.kv, self.load_calls = {}, {}, 0

    @property
    def sampled(self):
        return [body for body in self.bodies if not body.get("ignore_eos")]

    def routes(self):
        routes = [web.get("/v1/models", self.list_models), web.post("/v1/completions", self.complete)]
        if self.loads:
            routes += [web.post("/v1/load_lora_adapter", self.load), web.post("/v1/unload_lora_adapter", self.unload)]
        return routes

    async def list_models(self, _):
        cards = [{"id": self.model, "max_model_len": self.window}, *({"id": name} for name in self.adapters)]
        return web.json_response({"data": cards})

    async def load(self, request):
        body = await request.json()
        if not body["lora_name"] or body["lora_name"] in self.adapters:
            return error(400, "has already been loaded" if body["lora_name"] else "must be provided")
        self.load_calls += 1
        try:
            self.adapters[body["lora_name"]] = read_weights(body["lora_path"], 16)
        except ValueError as problem:
            return error(500, str(problem))
        return web.Response(text="Success")

    async def unload(self, request):
        known = self.adapters.pop((await request.json())["lora_name"], None) is not None
        return web.Response(text="Success") if known else error(404)

    async def complete(self, request):
        body = await request.json()
        name = body["model"]
        if name != self.model and name not in self.adapters:
            return error(404, f"The model `{name}` does not exist.")
        self.bodies.append(body)
        score = 0.0 if self.processed and body["top_k"] == 1 else -0.5
        choice = {
            "token_ids": [self.kv.setdefault(name, self.adapters.get(name, 0)), END],
            "prompt_token_ids": body["prompt"],
            "logprobs": None if body["logprobs"] is None else {"token_logprobs": [score, score]},
            "finish_reason": "stop",
        }
        return web.json_response({"choices": [choice | self.overrides]})
