"""Settings: a TOML file, then `--set` overrides, then flags. docs/settings.md explains each one."""

import difflib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from agentr.errors import UsageError
from agentr.files import read_text

QUICKSTART = "quickstart"
MAX_CONFIG_BYTES = 1_000_000
MAX_CONFIG_DEPTH = 32

T = TypeVar("T")
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
TaskChoice = int | str  # how many, or a file of ids
Backend = Annotated[Literal["auto", "vllm", "vllm-server", "openai", "transformers"], AnyCase]
ArmName = Annotated[str, AnyCase, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")]  # it names a folder
Algorithm = Literal[
    "grpo", "mt-grpo", "rloo", "reinforce++", "reinforce++-baseline", "ppo", "mt-ppo", "gigpo", "tree-grpo", "starpo",
    "starpo-s",
]  # fmt: skip
ARMS = ("start", "good-only", "direct-revision", "dpo", "agent-r")


def _server_urls(urls: list[str]) -> list[str]:
    for url in urls:
        parts = urlsplit(url)
        if parts.username or parts.password or parts.query:
            raise ValueError("put the key in the variable that engine.api_key_env names, not in the URL")
        if parts.scheme not in ("http", "https") or not parts.hostname or not url.rstrip("/").endswith("/v1"):
            raise ValueError(f"{url} must look like http://HOST:PORT/v1")
    return [url.rstrip("/") for url in urls]


Servers = Annotated[list[str], OneOrMore, AfterValidator(_server_urls)]


def scheduled(values: list[T], iteration: int) -> T:
    """A schedule's value in an iteration, counted from 1. The last value holds from then on."""
    return values[min(iteration, len(values)) - 1]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class Sampling(Section):
    temperature: NonNegative = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    max_tokens: Count = 256
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMore] = []
    context: Annotated[int, Field(ge=2)] = 8192
    template: dict[str, Any] = {}
    tools: Annotated[Literal["auto", "native", "text", "verbatim"], AnyCase] = "auto"


class Engine(Section):
    device: str = "auto"
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"
    cache_gb: Positive = 2.0
    gpu_memory: Annotated[float, Field(gt=0, le=1)] = 0.85
    trust_remote_code: bool = False
    tokenizer: str | None = None
    api_key_env: str = "OPENAI_API_KEY"
    timeout: Positive = 600.0
    retries: Natural = 6
    vllm: dict[str, Any] = {}


class Pool(Section):
    max_instances: Count | None = None
    timeout: Positive = 120.0


class Search(Section):
    simulations: Count = 8
    width: Count = 4
    rollouts: Count = 8
    depth: Annotated[int, Field(ge=1, le=10_000)] = 20
    exploration: NonNegative = 0.25
    in_flight: Count = 1
    max_calls: Count | None = None
    max_tokens: Count | None = None
    new_tasks: bool = False


class Splice(Section):
    judge: Annotated[Literal["actor", "value", "end"], AnyCase] = "actor"
    alpha: Annotated[list[Share], OneOrMore, Field(min_length=1)] = [0.5, 0.7, 1.0]
    beta: Share = 0.2
    replay: Annotated[Literal["verify", "repair", "off"], AnyCase] = "verify"
    tolerance: Share = 0.01
    repair_simulations: Count = 2
    max_pairs: Natural = 32
    max_good: Natural = 8
    max_candidates: Count = 128
    reflection: Annotated[Literal["generic", "judge"], AnyCase] = "generic"
    reflections: Annotated[list[Annotated[str, Field(pattern=r"^[^\n]+$")]], OneOrMore] = []
    judge_max_tokens: Count = 256
    margin: Annotated[float, Field(gt=0, le=1)] = 0.3
    min_visits: Annotated[int, Field(ge=2)] = 4
    verdict_rows: Natural = 0
    fallback: Annotated[Literal["last", "value", "drop"], AnyCase] = "last"
    judge_model: str | None = None


class JudgeEngine(Section):
    """Where `splice.judge_model` runs."""

    backend: Backend = "auto"
    server: Servers = []
    api_key_env: str = "OPENAI_API_KEY"


class Train(Section):
    objective: Annotated[Literal["sft", "dpo"], AnyCase] = "sft"
    dpo_beta: Positive = 0.1
    epochs: Annotated[list[Count], OneOrMore, Field(min_length=1)] = [3, 1, 1]
    learning_rate: Positive = 2e-4
    warmup: Share = 0.03
    max_grad_norm: Positive = 1.0
    rank: Annotated[int, Field(ge=1, le=512)] = 16
    lora_alpha: Count | None = None
    batch_rows: Count = 64
    batch_tokens: Count = 4096
    max_length: Count = 8192
    packing: bool = True
    gradient_checkpointing: bool = True
    general_data: str | None = None
    eta: Annotated[float, Field(ge=0.001, le=1)] = 0.2
    reflection_weight: Positive = 1.0
    min_reward: float | None = None


class WarmStart(Section):
    demonstrations: Natural = 0
    data: str | None = None
    epochs: Count = 2
    batch_rows: Count = 4


class Eval(Section):
    split: Annotated[Literal["test", "validation", "train"], AnyCase] = "test"
    tasks: TaskChoice | dict[str, TaskChoice] | None = None
    max_turns: Count | None = None
    temperature: NonNegative = 0.0
    recovery: bool = True
    from_failure: bool = True
    failures: str | None = None
    search: bool = False


class Compare(Section):
    arms: Annotated[list[ArmName], OneOrMore, Field(min_length=1)] = list(ARMS)
    seeds: Count = 3
    rows: Count | None = None
    settings: dict[ArmName, dict[str, Any]] = {}


class Rl(Section):
    """A setting that is None takes the algorithm's own value; see credit/algorithms.py."""

    algorithm: Annotated[Algorithm, AnyCase] = "grpo"
    steps: Count = 200
    groups: Count = 8
    group_size: Annotated[int, Field(ge=2)] = 16
    max_turns: Count | None = None
    reward: Annotated[Literal["total", "final", "outcome"], AnyCase] = "total"
    format_penalty: NonNegative | None = None
    learning_rate: Positive = 2e-5
    value_learning_rate: Positive = 5e-3
    warmup_steps: Natural = 0
    epochs: Count = 1
    minibatches: Count = 1
    clip_low: Annotated[float, Field(gt=0, lt=1)] = 0.2
    clip_high: Positive | None = None
    kl: NonNegative | None = None
    entropy: NonNegative | None = None
    estimator: Annotated[Literal["grpo", "ppo"] | None, AnyCase] = None
    divide_by_std: bool | None = None
    gamma: Share = 1.0
    gae_lambda: Share = 1.0
    turn_gamma: Share = 0.95
    turn_rewards: bool | None = None
    bi_level: bool = False
    turn_alpha: Share = 1.0
    step_weight: NonNegative = 1.0
    trees: Count = 2
    branch_rounds: Count = 1
    keep: Annotated[float, Field(gt=0, le=1)] | None = None
    keep_top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    max_logprob_gap: Positive = 0.1
    probe_every: Natural = 5
    validate_every: Natural = 10
    validation_tasks: Count = 64
    stop_on_collapse: bool = False


class Cluster(Section):
    ray: str | None = None
    workers: Count | None = None
    gpus: NonNegative | None = None
    retries: Natural = 3
    shard: str | None = None


class Settings(Section):
    model: str | None = None
    adapter: str | None = None
    backend: Backend = "auto"
    server: Servers = []
    env: Annotated[list[str], OneOrMore] = []
    envs: dict[str, dict[str, Any]] = {}
    tasks: TaskChoice | dict[str, TaskChoice] | None = None
    seed: int = 0
    concurrency: Count = 256
    iters: Natural = 3
    max_failed: Share = 0.25
    out: str | None = None
    checkpoint_seconds: NonNegative = 300.0
    track: Annotated[list[Annotated[Literal["tensorboard", "wandb"], AnyCase]], OneOrMore] = []
    sampling: Sampling = Sampling()
    engine: Engine = Engine()
    pool: Pool = Pool()
    search: Search = Search()
    splice: Splice = Splice()
    train: Train = Train()
    warm_start: WarmStart = WarmStart()
    eval: Eval = Eval()
    judge: JudgeEngine = JudgeEngine()
    compare: Compare = Compare()
    rl: Rl = Rl()
    cluster: Cluster = Cluster()

    def require_model(self) -> str:
        if not self.model:
            raise UsageError("No model is set. Pass --model with a Hub id, a folder or a server's model name.")
        return self.model


def load_settings(
    config: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    base: Mapping[str, Any] | None = None,
) -> Settings:
    """Lay a TOML file (or "quickstart") over `base`, then `overrides`, whose keys may be dotted."""
    values: dict[str, Any] = {}
    for layer in (base or {}, _read_config(config) if config is not None else {}):
        for path, value in flatten(layer):
            _assign(values, path, value)
    for key, value in (overrides or {}).items():
        for path, leaf in flatten({"": str(value) if isinstance(value, Path) else value}):
            _assign(values, (*key.split("."), *path[1:]), leaf)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise UsageError(_explain(error)) from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` strings to overrides. A value is TOML where it parses as such, `none` unsets, the rest is text."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise UsageError(f"--set {assignment}: write it as KEY=VALUE, such as search.simulations=4.")
        try:
            value = tomllib.loads(f"value = {text.lower() if text.lower() in ('true', 'false') else text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            value = None if text.lower() == "none" else text
        overrides[key] = value if isinstance(value, str | int | float | list | dict | None) else text
    return overrides


def flatten(values: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if len(path) > MAX_CONFIG_DEPTH:
        raise UsageError(f"The settings nest more than {MAX_CONFIG_DEPTH} levels deep, at {'.'.join(path[:3])}.")
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, (*path, key))
        else:
            yield (*path, key), value


def _assign(values: dict[str, Any], path: tuple[str, ...], value: Any) -> None:
    for key in path[:-1]:
        if not isinstance(values.get(key), dict):
            values[key] = {}
        values = values[key]
    values[path[-1]] = value


def _read_config(config: str | Path) -> dict[str, Any]:
    if str(config) == QUICKSTART:
        return tomllib.loads(files("agentr").joinpath("quickstart.toml").read_text())
    try:
        return tomllib.loads(read_text(Path(config), MAX_CONFIG_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"--config {config} is not valid TOML: {error}") from error


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    known = [".".join(path) for path, _ in flatten(Settings().model_dump())]
    known += ["envs", "sampling.template", "engine.vllm", "compare.settings"]
    key = ".".join(str(part) for part in problem["loc"])
    if key == "judge":  # the flag's name, and that of the section for another model
        return "Unknown setting judge. Did you mean splice.judge?"
    if problem["type"] == "extra_forbidden":
        if isinstance(problem["input"], dict) and problem["input"]:
            key = ".".join((key, *next(flatten(problem["input"]))[0]))
        same_leaf = [name for name in known if name.endswith(f".{key.lower()}")]
        nearest = same_leaf or difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)
        return f"Unknown setting {key}. Did you mean {nearest[0]}?"
    name = next((name for name in known if f"{key}.".startswith(f"{name}.")), key)
    reason = problem["msg"].removeprefix("Value error, ")
    shown = "" if name.endswith("server") else f" = {str(problem['input'])[:60]}"  # a URL may hold a key
    return f"Bad setting {name}{shown}: {reason[0].lower()}{reason[1:]}."
