"""The settings of the method's stages: search, splicing, training, evaluation, and the comparison with baselines."""

# ruff: noqa: RUF012  (pydantic copies a mutable default for each instance)

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError, WrapValidator

from agentr.config.fields import (
    AnyCase,
    Backend,
    Count,
    Natural,
    NoneIsAChoice,
    NoneIsEmpty,
    NonNegative,
    OneOrMore,
    Positive,
    PositiveShare,
    Section,
    Servers,
    Share,
    Tasks,
)

ARMS = ("start", "good-only", "direct-revision", "dpo", "agent-r")
ArmName = Annotated[str, AnyCase, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")]  # it names a folder


def _one_line(sentence: str) -> str:
    if not sentence or "\n" in sentence:
        raise ValueError("each sentence must be one line that is not empty")
    return sentence


def _rank(value: Any, parse: Callable[[Any], int | str]) -> int | str:
    with suppress(ValidationError):
        rank = parse(value)
        if isinstance(rank, str) or 1 <= rank <= 512:
            return rank
    raise ValueError('give a whole number from 1 to 512, or "full"')


class Search(Section):
    """Monte Carlo tree search grows one tree for each task. See [the method](method.md#search)."""

    adaptive: bool = True
    """If true, each task is played a few times, and only one with both successes and failures is searched further, by
    testing the steps that may have cost an outcome. If false, every task gets the paper's search."""
    simulations: Count = 8
    """A tree gets at most this many simulations. Each plays the task, measures one state or tests one step. In the
    paper's search, each expands one node."""
    width: Count = 4
    """A state is measured, and a step tested, with this many rollouts at a time. In the paper's search, an expansion
    samples this many candidate replies."""
    rollouts: Count = 8
    """A task is first played this many times, and at least `search.width` times. In the paper's search, this many
    rollouts play to the end from each distinct candidate."""
    depth: Annotated[int, Field(ge=1, le=10_000)] = 20
    """An episode ends after this many turns. The limit is 10,000."""
    exploration: NonNegative = 0.25
    """This is UCT's exploration constant. A higher one favours nodes with few visits."""
    in_flight: Count = 1
    """This many simulations of one tree run at once, as in WU-UCT, in the paper's search. Raise it when there are
    few trees."""
    max_calls: Count | None = None
    """The search of one task may make this many model requests. By default there is no limit."""
    max_tokens: Count | None = None
    """The search of one task may generate this many tokens. By default there is no limit."""
    new_tasks: bool = False
    """If true, each iteration takes the next `tasks` tasks instead of the same ones."""


class Splice(Section):
    """Splicing joins a bad path, a reflection and a good path into a revision. See
    [the method](method.md#pairs-and-the-cut)."""

    judge: Annotated[Literal["measured", "actor", "value", "end"], AnyCase] = "measured"
    """This decides which step is blamed. `measured` holds each step against the actor's other replies, `actor` asks the
    model, as the paper does, `value` holds a step against its best sibling, and `end` cuts at the last step."""
    alpha: Annotated[list[Share], OneOrMore, Field(min_length=1)] = [0.5, 0.7, 1.0]
    """A path is good if its outcome is at least this. A list is a schedule: it has one value for each iteration, and
    the last holds from then on."""
    beta: Share = 0.2
    """A good path and a bad one are paired only if their outcomes differ by more than this."""
    replay: Annotated[Literal["verify", "repair", "off"], AnyCase] = "verify"
    """`verify` plays each revision again, and keeps it if it still reaches the good path's outcome. `repair` also
    searches for a real recovery where that fails. `off` keeps the spliced text unchecked."""
    tolerance: Share = 0.01
    """A replay's outcome may fall short of the good path's by this much."""
    repair_simulations: Count = 2
    """One repair runs at most this many simulations."""
    max_pairs: Natural = 32
    """Each task gives at most this many revisions and corrections, and as many preference pairs. The paper has 18 to
    40."""
    max_good: Natural = 8
    """Each task gives at most this many rows of good paths, and as many of [grafts](method.md#grafts) and
    [hindsight](method.md#hindsight) together."""
    max_candidates: Count = 128
    """For each task, at most this many pairs are put before the `actor` judge, and this many cuts and grafts are
    replayed."""
    max_errors: Count = 1
    """A revision keeps up to this many errors in a row before its reflection. The paper keeps only the first."""
    drop_thoughts: Share = 0.0
    """In this share of revisions from trees, errors are [shown without their thoughts](method.md#splicing-and-replay).
    It applies only to the default reply format, `Thought: ...` and then `Action: ...`."""
    style: Annotated[Literal["auto", "turn", "inline"], AnyCase] = "auto"
    """With `turn`, a reflection is a turn of its own, as in the paper. With `inline`, it opens the next real reply, so
    an agent's loop meets nothing new. `auto` is `inline` for `--env agent` and `--env mcp`, and `turn` otherwise."""
    reflection: Annotated[Literal["generic", "judge"], AnyCase] = "generic"
    """With `generic`, a reflection is one of `splice.reflections`. With `judge`, it is the judge's stated reason."""
    reflections: Annotated[list[Annotated[str, AfterValidator(_one_line)]], OneOrMore] = []
    """These sentences, each of one line, replace the 12 built-in generic reflections."""
    judge_max_tokens: Count = 256
    """The judge's verdict is cut off after this many tokens."""
    margin: PositiveShare = 0.3
    """By the tree's values, a step is an error if its value lies this far below that of its best sibling."""
    min_visits: Annotated[int, Field(ge=2)] = 4
    """The step and its sibling each need this many rollouts before `splice.margin` is applied to them."""
    verdict_rows: Natural = 0
    """Each task gives at most this many rows that [train the actor to judge](method.md#a-judge-that-learns)."""
    fallback: Annotated[Literal["last", "value", "drop"], AnyCase] = "last"
    """Where the `actor` or `value` judge finds no error, `last` cuts at the last step, `value` first asks the tree's
    values, and `drop` leaves the pair out."""
    judge_model: str | None = None
    """This model judges in the actor's place, with no adapter. Under `measured`, a step that it calls bad counts as one
    that visibly failed."""


class JudgeEngine(Section):
    """These settings say where `splice.judge_model` runs."""

    backend: Backend = "auto"
    """The judge's model runs on this backend, which has the same choices as `backend`."""
    server: Servers = []
    """The judge's backend calls this base URL, or a list of replicas."""
    api_key_env: str | None = None
    """The key of the judge's server is read from this environment variable. The default is as for the actor."""


class Guide(Section):
    """A tree without a good path yields no rows, unless a guide [plays on from its errors](method.md#guidance)."""

    source: Annotated[Literal["none", "expert", "teacher"], AnyCase, NoneIsAChoice] = "none"
    """`expert` is the environment's `expert()`, and `teacher` is `teacher.model`. `none` is the paper's method."""


class Teacher(Section):
    """A stronger model can guide the actor, or write its warm start."""

    model: str | None = None
    """The teacher is this model: a Hub id, a folder, or a server's model name."""
    backend: Backend = "auto"
    """The teacher runs on this backend, which has the same choices as `backend`."""
    server: Servers = []
    """The teacher's backend calls this base URL, or a list of replicas."""
    api_key_env: str | None = None
    """The key of the teacher's server is read from this environment variable. The default is as for the actor."""


class Train(Section):
    """Training fits a LoRA adapter to the rows. See [the method](method.md#training)."""

    objective: Annotated[Literal["sft", "dpo"], AnyCase] = "sft"
    """`sft` is supervised fine-tuning on the samples. `dpo` trains on the preference pairs instead."""
    dpo_beta: Positive = 0.1
    """This is DPO's beta. A higher one keeps the model closer to where it started."""
    dpo_sft: NonNegative = 1.0
    """DPO also trains on the chosen reply, with this weight, since the preference alone can make it less likely."""
    epochs: Annotated[list[Count], OneOrMore, Field(min_length=1)] = [3, 1, 1]
    """Training passes over the rows this many times. A list is a schedule: it has one value for each iteration, and
    the last holds from then on."""
    learning_rate: Positive | None = None
    """AdamW's learning rate rises to this peak, and then falls along a cosine. The default follows the model's width:
    7e-4 for 135M, 3e-4 for 1.7B, and 2e-4 from 8B on. With `train.rank = "full"`, it is the paper's 2e-5."""
    warmup: Share = 0.03
    """The learning rate rises during this share of the steps."""
    max_grad_norm: Positive = 1.0
    """The gradient is clipped to this norm."""
    rank: Annotated[int | Literal["full"], AnyCase, WrapValidator(_rank)] = 16
    """A new adapter has this rank, which is at most 512. With `full`, there is no adapter, and
    [all weights are trained](scaling.md#training-all-weights)."""
    load_in_4bit: bool = False
    """If true, the frozen model is [held in 4 bits](scaling.md#one-gpu) while its adapter is trained. It
    needs the `4bit` extra. With that extra, a GPU does so unasked where a row of `train.max_length` would not fit."""
    target_modules: Annotated[list[str], OneOrMore] = []
    """A new adapter covers only the layers whose names end in one of these, such as `q_proj` and `v_proj`. By default
    it covers the [language model's linear layers](scaling.md#adapters)."""
    lora_alpha: Count | None = None
    """A new adapter's output is scaled by this number over its rank. The default is twice the rank."""
    batch_rows: Count | None = None
    """One optimiser step trains on this many rows. By default it takes whole tasks: one if there are up to 64, two up
    to 256, and so on by the square root."""
    batch_tokens: Count = 4096
    """One forward and backward pass takes up to this many tokens. It sets the memory that training needs, and does
    not change the gradient."""
    max_length: Count = 8192
    """A row of more tokens than this is dropped and counted. Rows are never cut."""
    packing: bool = True
    """If true, a prefix that several rows share is computed once."""
    gradient_checkpointing: bool | None = None
    """If true, activations are computed again in the backward pass, which takes less memory and more time. By default
    that is done only where a pass of `train.batch_tokens` would need more than half of the free memory."""
    earlier_rows: Natural = 64
    """Up to this many good rows of the warm start and of earlier iterations are trained again with an iteration's own,
    so that a small round does not erase what they taught."""
    general_data: str | None = None
    """General chat rows from this [file or Hub dataset](data.md#training-files) are mixed with the agent's rows."""
    eta: Annotated[float, Field(ge=0.001, le=1)] = 0.2
    """With `train.general_data`, this share of the mix is agent rows: 0.2 means 20% agent and 80% general."""
    reflection_weight: Positive = 1.0
    """A reflection's tokens have this weight in the loss, where other tokens have 1."""
    min_reward: float | None = None
    """A row whose `reward` is below this, or that has `success: false`, is left out and counted. By default a reward
    of 0 or less is left out. A negative value also keeps the rows that have `success: false`."""


class WarmStart(Section):
    """A model that cannot yet play an environment can be trained on demonstrations before the first search."""

    demonstrations: Natural = 0
    """This many training tasks of each environment are demonstrated."""
    source: Annotated[Literal["environment", "teacher"], AnyCase] = "environment"
    """With `environment`, its `demonstration()` is trained. With `teacher`, `teacher.model` plays the tasks, and the
    episodes that reach the first `splice.alpha` are trained."""
    data: str | None = None
    """The demonstrations in this file are trained, except [those of held-out tasks](runs.md#splits)."""
    epochs: Count = 2
    """The warm start passes over its rows this many times."""
    batch_rows: Count | None = None
    """One optimiser step of the warm start trains on this many rows. By default it takes whole tasks, by the rule
    under `train.batch_rows`, whatever that is set to."""
    learning_rate: Positive | None = None
    """The warm start's learning rate peaks here, so that the iterations can have a lower one. The default is
    `train.learning_rate`."""


# The setting's name is also that of a deprecated method of pydantic's, which nothing here calls.
warnings.filterwarnings("ignore", 'Field name "validate" in "Eval"')


class Eval(Section):
    """Evaluation plays held-out tasks. [Evaluating](diagnosing.md#measures) defines its measures."""

    split: Annotated[Literal["test", "validation", "train"], AnyCase] = "test"
    """The tasks come from this split: `test`, `validation` or `train`. Tune on `validation`. An environment without
    that split gives up a tenth of its training tasks for it."""
    tasks: Tasks = None
    """This chooses the tasks in the same forms as `tasks`, and they are the same for every seed. By default all are
    used. `agentr eval --tasks` sets it."""
    max_turns: Count | None = None
    """An episode ends after this many turns. The default is the environment's own limit, or 100 if it has none."""
    temperature: NonNegative | None = None
    """Replies are sampled at this temperature. By default they are greedy, but a model that reasons is sampled as its
    own `generation_config` says, from a fixed seed."""
    recovery: bool = True
    """If true, each task is also played after two planted wrong steps. For your own agent, recovery is measured on
    the episodes of `from_failure` instead."""
    from_failure: bool = True
    """If true, the actor also plays on from the starting actor's real failures."""
    failures: str | None = None
    """Those failures are read from this `failures.json`, so that several models get the same prefixes. By default a
    run uses its own."""
    search: bool = False
    """If true, each task is also searched with the `search.*` settings, and that result is reported separately."""
    validate: bool = True  # type: ignore[assignment]
    """If true, `self-train` also scores each iteration on validation tasks, which are never trained on, and starts the
    next one from [the best adapter](runs.md#the-best-adapter) so far."""
    validation_tasks: Count = 32
    """That validation plays at most this many tasks of each environment."""


class Compare(Section):
    """`agentr compare` runs the method and [its baselines](diagnosing.md#comparing-with-baselines), each as an arm."""

    arms: Annotated[list[ArmName], OneOrMore, Field(min_length=1)] = list(ARMS)
    """These arms are run. There are also `paper`, `guided` and `imitation`. `--arms A,B` sets it."""
    equal: Annotated[Literal["rows", "tokens"], AnyCase] = "rows"
    """Every arm trains on as many `rows` as `agent-r`, or on as many trained `tokens`. `imitation` always does the
    latter."""
    seeds: Count = 3
    """Each arm is run with this many seeds, counting up from `seed`."""
    rows: Count | None = None
    """Every arm trains on this many rows in an epoch. The default is as many as `agent-r` has."""
    settings: Annotated[dict[ArmName, dict[str, Any]], NoneIsEmpty] = {}
    """The table `compare.settings.ARM` holds [that arm's own settings](diagnosing.md#arms-of-your-own)."""
