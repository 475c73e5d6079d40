"""The whole of the settings, with the sections that say where models and environments run."""

# ruff: noqa: RUF012  (pydantic copies a mutable default for each instance)

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from agentr.config.fields import (
    AnyCase,
    Backend,
    Count,
    Natural,
    NoneIsEmpty,
    NonNegative,
    OneOrMore,
    Positive,
    PositiveShare,
    Section,
    Servers,
    Share,
    Table,
    Tasks,
)
from agentr.config.method import Compare, Eval, Guide, JudgeEngine, Search, Splice, Teacher, Train, WarmStart
from agentr.config.rl import Rl
from agentr.errors import UsageError

_VerbatimIsText = BeforeValidator(lambda value: "text" if value == "verbatim" else value)


class Sampling(Section):
    """These settings shape the actor's prompts and replies."""

    temperature: NonNegative = 1.0
    """Replies are sampled at this temperature in search and in online RL. Evaluation uses `eval.temperature`."""
    top_p: PositiveShare = 1.0
    """Each token is drawn from the likeliest tokens that together hold this probability. Online RL needs 1."""
    max_tokens: Count = 256
    """A reply is cut off after this many tokens."""
    reasoning_max_tokens: Count = 4096
    """A reply or a verdict that holds [reasoning](models.md#reasoning) may take this many tokens instead, where its
    own limit is left at 256."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMore] = []
    """Any of these strings ends a reply, and stays in it."""
    context: Annotated[int, Field(ge=2)] = 8192
    """A prompt and its reply may hold this many tokens together, and never more than the model's window. The `openai`
    backend leaves this limit to the server."""
    template: Table = {}
    """This table holds arguments of the chat template, such as `enable_thinking = false`."""
    tools: Annotated[Literal["auto", "native", "text"], _VerbatimIsText, AnyCase] = "auto"
    """With `native`, [tools](tools.md) go to the server's `tools` field or to the model's chat template. With `text`,
    they are listed in the instructions, and calls are read from the reply's text. `auto` is `native` where the server
    or template takes tools and `text` otherwise, and says which it chose. `verbatim` is read as `text`."""


class Engine(Section):
    """These settings say how a model is loaded, or how its server is called. See [Backends](backends.md)."""

    device: str = "auto"
    """The model runs on this PyTorch device. `auto` chooses CUDA, else MPS, else the CPU."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"
    """The model computes in this type. `auto` is `bfloat16` where the hardware computes in it, and `float32`
    otherwise. Training never uses `float16`."""
    int8: bool = False
    """If true, the `transformers` backend on a CPU gives the actor [8-bit weights](performance.md#8-bit-weights),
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
    api_key_env: str = "OPENAI_API_KEY"
    """The server's key is read from the environment variable of this name."""
    timeout: Positive = 600.0
    """A server has this many seconds to answer a request."""
    retries: Natural = 6
    """After a failure that may pass, such as a timeout or HTTP 429, a request gets this many further rounds."""
    vllm: Table = {}
    """This table holds vLLM's own [engine arguments](backends.md#engine-arguments)."""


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


class Cluster(Section):
    """Search can be spread over a Ray cluster or a job array. See [Scaling](scaling.md)."""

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


class ModelSpec(Section):
    """One model and how it runs. The actor, the judge and the teacher are each opened from one."""

    model: str | None = None
    backend: Backend = "auto"
    server: Servers = []
    engine: Engine = Engine()
    sampling: Sampling = Sampling()
    concurrency: Count = 256
    train: Train = Train()  # how its adapters are trained, which an engine must leave room for
    shard: str | None = None  # set where other processes share its servers

    def require_model(self) -> str:
        if not self.model:
            raise UsageError("No model is set. Pass --model with a Hub id, a folder or a server's model name.")
        return self.model


class EnvironmentsSpec(Section):
    """A run's environments, and how their tasks are chosen and worked on. Each field is the setting of its name."""

    env: list[str]
    envs: dict[str, dict[str, Any]]
    pool: Pool
    tasks: Tasks
    eval: Eval
    seed: int
    concurrency: Count
    max_failed: Share
    new_tasks: bool
    key_variables: list[str]  # these hold the models' keys, and are kept from a user's program
    actor: ModelSpec  # its base model grades by a rubric, unless there is a judge
    judge: ModelSpec | None
    judge_max_tokens: Count


class SearchSpec(Section):
    """How trees are grown, and where."""

    search: Search
    cluster: Cluster
    budget: Budget
    checkpoint_seconds: NonNegative


class TrainSpec(Section):
    """How an adapter is trained."""

    train: Train
    seed: int
    checkpoint_seconds: NonNegative


class WarmStartSpec(Section):
    """Where demonstrations come from, and how they are trained."""

    warm_start: WarmStart
    training: TrainSpec
    teacher: ModelSpec | None
    alpha: float  # the outcome that a teacher's episode must reach


class SpliceSpec(Section):
    """The `splice` section, with the models and the searches that it may call on."""

    splice: Splice
    judge: ModelSpec | None  # set where another model than the actor gives the verdicts
    guide: Guide
    teacher: ModelSpec | None
    repair: Search
    eval: Eval  # a teacher has the turn limit of evaluation

    @property
    def asks_actor(self) -> bool:
        return (self.splice.judge == "actor" and self.judge is None) or self.splice.replay == "repair"


class Settings(Section):
    """These keys belong to no section, so in a file they come before the first `[section]` line."""

    model: str | None = None
    """The actor is this model: a Hub id, a folder, or a server's model name."""
    adapter: str | None = None
    """The actor starts from the LoRA adapter in this folder. A run's folder stands for its newest adapter."""
    backend: Backend = "auto"
    """Replies are generated by this [backend](backends.md): `vllm`, `vllm-server`, `openai` or `transformers`. `auto`
    is `vllm` where vLLM is installed and has a GPU, and `transformers` otherwise."""
    server: Servers = []
    """The `vllm-server` and `openai` backends call this base URL, such as `http://127.0.0.1:8000/v1`, or a list of
    replicas. It may have any path, but no user, password or query."""
    env: Annotated[list[str], OneOrMore] = []
    """The actor plays this environment, or a list of them. Each is a built-in name or
    [your own environment](own-env.md)."""
    envs: Annotated[dict[str, dict[str, Any]], NoneIsEmpty] = {}
    """`envs.NAME.KEY` is passed as a keyword argument to the class of the environment NAME."""
    tasks: Tasks = None
    """This chooses the training tasks. It is a number of tasks for each environment, a file of task ids, or a table
    that gives one of those for each environment's name. By default all tasks are used."""
    seed: int = 0
    """Every other seed is hashed from this one and from the place where it is used."""
    concurrency: Count = 256
    """At most this many model requests are in flight, and at most this many tasks are open at once."""
    iters: Natural = 3
    """`self-train` runs this many iterations of search, splicing, training and evaluation."""
    max_failed: Share = 0.25
    """A run stops if more than this share of a stage's tasks fail. With fewer failures it goes on, and exits with
    status 1."""
    out: str | None = None
    """The run is stored in this folder. The default is `runs/NAME`, where NAME comes from the environments or is
    `quickstart`, with `-seedN` unless the seed is 0. `compare` adds `-compare` to the name, and `rl` adds its
    algorithm."""
    checkpoint_seconds: NonNegative = 300.0
    """A tree or a training that takes long is stored each time that this many seconds have passed."""
    track: Annotated[list[Annotated[Literal["tensorboard", "wandb"], AnyCase]], OneOrMore] = []
    """Every metric also goes to `tensorboard` (in `RUN/tensorboard`), to `wandb`, or to both. Install the package
    yourself. W&B is not given the command line, which may hold a key, and has been tested offline only."""

    sampling: Sampling = Field(default=Sampling(), title="Sampling")
    engine: Engine = Field(default=Engine(), title="The engine")
    pool: Pool = Field(default=Pool(), title="Environment pools")
    search: Search = Field(default=Search(), title="Search")
    splice: Splice = Field(default=Splice(), title="Splicing")
    judge: JudgeEngine = Field(default=JudgeEngine(), title="Another model as the judge")
    guide: Guide = Field(default=Guide(), title="Guidance")
    teacher: Teacher = Field(default=Teacher(), title="The teacher")
    train: Train = Field(default=Train(), title="Training")
    warm_start: WarmStart = Field(default=WarmStart(), title="The warm start")
    eval: Eval = Field(default=Eval(), title="Evaluation")
    compare: Compare = Field(default=Compare(), title="Comparing")
    rl: Rl = Field(default=Rl(), title="Online RL")
    budget: Budget = Field(default=Budget(), title="The budget")
    cluster: Cluster = Field(default=Cluster(), title="Many machines")

    @model_validator(mode="before")
    @classmethod
    def _rates_for_all_weights(cls, values: Any) -> Any:
        """A LoRA adapter's learning rates would ruin a model whose every weight moves."""
        train = values.get("train") if isinstance(values, dict) else None
        if not isinstance(train, dict) or str(train.get("rank")).lower() != "full":
            return values
        values = values | {"train": {"learning_rate": 2e-5} | train}
        rl = values.get("rl", {})
        return values | {"rl": {"learning_rate": 1e-6} | rl} if isinstance(rl, dict) else values

    @property
    def actor(self) -> ModelSpec:
        """The model that plays and is trained."""
        shared = {name: getattr(self, name) for name in ModelSpec.model_fields.keys() - {"shard"}}
        return ModelSpec(**shared, shard=self.cluster.shard)

    @property
    def judge_spec(self) -> ModelSpec | None:
        """The model that `splice.judge_model` names."""
        return self._other_model(self.splice.judge_model, self.judge)

    @property
    def teacher_spec(self) -> ModelSpec | None:
        """The model that `teacher.model` names."""
        return self._other_model(self.teacher.model, self.teacher)

    @property
    def splice_spec(self) -> SpliceSpec:
        has_rubric = any(options.get("rubric") for options in self.envs.values())
        judge = None if has_rubric and self.splice.judge != "actor" else self.judge_spec  # or else it only grades
        repair = self.search.model_copy(update={"simulations": self.splice.repair_simulations})
        teacher = self.teacher_spec
        return SpliceSpec(
            splice=self.splice, judge=judge, guide=self.guide, teacher=teacher, repair=repair, eval=self.eval
        )

    def _other_model(self, model: str | None, where: JudgeEngine | Teacher) -> ModelSpec | None:
        """Run `model` as the actor runs, without the settings that describe the actor's own model."""
        if not model:
            return None
        engine = self.engine.model_copy(update={"api_key_env": where.api_key_env, "tokenizer": None, "int8": False})
        tools = "auto" if self.sampling.tools == "native" else self.sampling.tools
        sampling = self.sampling.model_copy(update={"template": {}, "tools": tools})
        place = {"model": model, "backend": where.backend, "server": where.server}
        return self.actor.model_copy(update={**place, "engine": engine, "sampling": sampling})

    @property
    def environments(self) -> EnvironmentsSpec:
        """All that opening the environments and choosing their tasks depends on."""
        shared = ("env", "envs", "pool", "tasks", "eval", "seed", "concurrency", "max_failed")
        return EnvironmentsSpec.model_construct(
            **{name: getattr(self, name) for name in shared},
            new_tasks=self.search.new_tasks,
            key_variables=[section.api_key_env for section in (self.engine, self.judge, self.teacher)],
            actor=self.actor,
            judge=self.judge_spec,
            judge_max_tokens=self.splice.judge_max_tokens,
        )

    @property
    def search_spec(self) -> SearchSpec:
        return SearchSpec(**{name: getattr(self, name) for name in SearchSpec.model_fields})

    @property
    def train_spec(self) -> TrainSpec:
        return TrainSpec(train=self.train, seed=self.seed, checkpoint_seconds=self.checkpoint_seconds)

    @property
    def warm_start_spec(self) -> WarmStartSpec:
        """The warm start is supervised training on demonstrations alone, with a schedule of its own."""
        warm = self.warm_start
        rate = warm.learning_rate or self.train.learning_rate
        schedule = {"epochs": [warm.epochs], "batch_rows": warm.batch_rows, "learning_rate": rate}
        train = self.train.model_copy(update={"objective": "sft", "general_data": None, **schedule})
        training = TrainSpec(train=train, seed=self.seed, checkpoint_seconds=self.checkpoint_seconds)
        return WarmStartSpec(warm_start=warm, training=training, teacher=self.teacher_spec, alpha=self.splice.alpha[0])

    def require_model(self) -> str:
        return self.actor.require_model()
