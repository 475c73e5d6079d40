"""The sections that say how and where models and environments run."""

# ruff: noqa: RUF012  (pydantic copies a mutable default for each instance)

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from agentr.config.fields import (
    AnyCase,
    Count,
    Natural,
    NonNegative,
    OneOrMore,
    Positive,
    PositiveShare,
    Section,
    Table,
)

DEFAULT_REPLY_TOKENS = 256
_VerbatimIsText = BeforeValidator(lambda value: "text" if value == "verbatim" else value)


class Sampling(Section):
    """These settings shape the actor's prompts and replies."""

    temperature: NonNegative = 1.0
    """Replies are sampled at this temperature in search and in online RL. Evaluation uses `eval.temperature`."""
    top_p: PositiveShare = 1.0
    """Each token is drawn from the likeliest tokens that together hold this probability. Online RL needs 1."""
    max_tokens: Count | None = None
    """A reply is cut off after this many tokens. By default that is 256, but [your own agent](own-agent.md)'s calls
    set their own limit."""
    reasoning_max_tokens: Count = 4096
    """A reply or a verdict that holds [reasoning](scaling.md#reasoning) may take this many tokens instead, where its
    own limit is left at its default."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMore] = []
    """Any of these strings ends a reply, and stays in it."""
    context: Annotated[int, Field(ge=2)] = 8192
    """A prompt and its reply may hold this many tokens together, and never more than the model's window. The `openai`
    backend leaves this limit to the server."""
    template: Table = {}
    """This table holds arguments of the chat template, such as `enable_thinking = false`."""
    tools: Annotated[Literal["auto", "native", "text"], _VerbatimIsText, AnyCase] = "auto"
    """With `native`, [tools](own-env.md#tools) go to the server's `tools` field or to the model's chat template.
    With `text`, they are listed in the instructions, and calls are read from the reply's text. `auto` is `native`
    where the server or template takes tools and `text` otherwise, and says which it chose. `verbatim` is read as
    `text`."""

    @property
    def reply_tokens(self) -> int:
        """The limit of a reply to an environment."""
        return self.max_tokens or DEFAULT_REPLY_TOKENS


class Engine(Section):
    """These settings say how a model is loaded, or how its server is called. See [Backends](scaling.md#backends)."""

    device: str = "auto"
    """The model runs on this PyTorch device. `auto` chooses CUDA, else MPS, else the CPU."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"
    """The model computes in this type. `auto` is `bfloat16` where the hardware computes in it, and `float32`
    otherwise. Training never uses `float16`."""
    int8: bool = False
    """If true, the `transformers` backend on a CPU gives the actor [8-bit weights](results.md#8-bit-weights),
    in search and in evaluation. Training is unchanged, and `rl` refuses it."""
    kernels: Annotated[Literal["auto", "off"], AnyCase] = "auto"
    """With `auto`, a CPU runs Agent-R's own kernels where they pass a check against transformers. `off` gives plain
    PyTorch and transformers."""
    cache_gb: Positive = 2.0
    """The prefix cache of the `transformers` backend, and of `vllm` on a CPU, may take this many gigabytes."""
    gpu_memory: PositiveShare = 0.85
    """The `vllm` backend takes at most this share of a GPU's memory. It takes less where other programs, or the
    trainer in `rl`, need the room."""
    trust_remote_code: bool = False
    """If true, code that comes with a model is run when the model loads."""
    tokenizer: str | None = None
    """Set this to a tokenizer's Hub id or folder where a server's model name is neither. By default the tokenizer is
    loaded from `model`."""
    api_key_env: str | None = None
    """The server's key is read from the environment variable of this name. By default `OPENAI_API_KEY` goes to OpenAI's
    own address or the one in `OPENAI_BASE_URL`, and any other server gets [no key](scaling.md#keys)."""
    timeout: Positive = 600.0
    """A server has this many seconds to answer a request."""
    retries: Natural = 6
    """After a failure that may pass, such as a timeout or HTTP 429, a request gets this many further rounds."""
    vllm: Table = {}
    """This table holds vLLM's own [engine arguments](scaling.md#backends)."""


class Pool(Section):
    """Each environment has a pool of instances, so that many episodes can be played at once."""

    max_instances: Count | None = None
    """Each environment has at most this many live instances. The default is 256, or 8,192 for an environment with
    `blocking = False`."""
    timeout: Positive = 120.0
    """One call of an environment may take this many seconds."""


class Budget(Section):
    """A [budget](runs.md#a-budget) bounds what a run may spend."""

    tokens: Count | None = None
    """A run stops with status 1 once its prompts and replies have used this many tokens, and resumes under a higher
    number. By default there is no limit."""
    minutes: Positive | None = None
    """`self-train` times a pilot, and takes as many tasks, iterations and simulations as fit into this many minutes.
    `--minutes` sets it."""


class Cluster(Section):
    """Search can be spread over a Ray cluster or a job array. See [Scaling](scaling.md#several-gpus)."""

    ray: str | None = None
    """Search runs on the Ray cluster at this address, which is `HOST:PORT`, `auto` or `local`. `--ray` sets it."""
    workers: Count | None = None
    """This many Ray workers search. By default there are as many as the GPUs hold, or one for each node where there
    are no GPUs."""
    gpus: NonNegative | None = None
    """Each worker reserves this many GPUs. The default is what its engine needs."""
    retries: Natural = 3
    """A lost worker is run again this many times before the run stops."""
    shard: str | None = None
    """With `I/N`, `build-trees` searches only the Ith of N shares of the tasks. `--shard` sets it."""
