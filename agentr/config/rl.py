"""The settings of online RL. One that is None takes the algorithm's own value; see online_rl/credit/algorithms.py."""

from typing import Annotated, Literal

from pydantic import Field

from agentr.config.fields import AnyCase, Count, Natural, NonNegative, Positive, PositiveShare, Section, Share

Algorithm = Literal[
    "grpo", "mt-grpo", "rloo", "reinforce++", "reinforce++-baseline", "ppo", "mt-ppo", "gigpo", "tree-grpo", "starpo",
    "starpo-s",
]  # fmt: skip


class Rl(Section):
    """`agentr rl` runs [online RL](rl.md). It also uses `rank`, `lora_alpha`, `max_grad_norm`, `batch_tokens`,
    `max_length`, `packing` and `gradient_checkpointing` from the `train` section."""

    algorithm: Annotated[Algorithm, AnyCase] = "grpo"
    """This [algorithm](rl.md#algorithms) turns rewards into advantages, and chooses some of the defaults below."""
    steps: Count = 200
    """The run has this many steps. Each samples rollouts and then updates the adapter."""
    groups: Count = 8
    """A step samples this many tasks. The rollouts of one task are a group."""
    group_size: Annotated[int, Field(ge=2)] = 16
    """A group has this many rollouts."""
    max_turns: Count | None = None
    """A rollout ends after this many turns of its own. The default is the same as in evaluation."""
    after_mistake: Share = 0.25
    """This share of the groups [starts after a mistake](rl.md#keeping-recovery), so that recovery is rewarded. The
    mistakes come from the environment's `wrong_actions()`, and from the trees of the run that `adapter` names."""
    reward: Annotated[Literal["total", "final", "outcome"], AnyCase] = "total"
    """With `total`, every turn's reward counts. With `final`, only that of the turn that ends the episode counts. With
    `outcome`, the reward is the episode's outcome, from 0 to 1."""
    format_penalty: NonNegative | None = None
    """This is taken off the reward for each reply without an action, and for each reflection that no action follows.
    The default is 0, or 0.1 for `starpo` and `starpo-s`."""
    learning_rate: Positive = 2e-5
    """The adapter is trained at this learning rate. With `train.rank = "full"`, the default is 1e-6."""
    value_learning_rate: Positive = 5e-3
    """The critic is trained at this learning rate."""
    warmup_steps: Natural = 5
    """The learning rate rises during this many steps, and then stays constant."""
    epochs: Count = 1
    """A step passes over its rollouts this many times."""
    minibatches: Count = 1
    """Each pass makes this many updates."""
    clip_low: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The ratio of a token's new probability to its old one is clipped at 1 minus this."""
    clip_high: Positive | None = None
    """That ratio is also clipped at 1 plus this. The default is 0.2, or 0.28 for `starpo-s`."""
    kl: NonNegative | None = None
    """The KL term has this weight in the loss. The default is 0, or 0.001 for `starpo`."""
    entropy: NonNegative | None = None
    """The entropy bonus has this weight. The default is 0, or 0.001 for `starpo` and `starpo-s`."""
    estimator: Annotated[Literal["grpo", "ppo"] | None, AnyCase] = None
    """`starpo` and `starpo-s` estimate advantages by `grpo` or by `ppo`. The default is `grpo` for the first and `ppo`
    for the second. Other algorithms refuse this setting."""
    divide_by_std: bool | None = None
    """If true, a reward's difference from its group's mean is divided by the group's standard deviation. The default
    is true, except for `gigpo`."""
    gamma: Share = 1.0
    """Rewards are discounted by this factor from one sampled token to the next."""
    gae_lambda: Share = 1.0
    """This is the lambda of generalised advantage estimation (GAE). A lower one relies more on the critic."""
    turn_gamma: Share = 0.95
    """Bi-level GAE and GiGPO discount rewards by this factor from one turn to the next."""
    turn_rewards: bool | None = None
    """If true, `ppo` and `reinforce++` put each reward on its own turn, instead of their sum on the last token. The
    default is false, except for `reinforce++` and `mt-ppo`."""
    bi_level: bool = False
    """If true, GAE runs over the turns first and then inside each turn. It needs an algorithm with a critic."""
    turn_alpha: Share = 1.0
    """MT-GRPO discounts the rewards of later turns by this factor."""
    step_weight: NonNegative = 1.0
    """GiGPO gives a step's own advantage this weight, beside that of the episode."""
    trees: Count = 2
    """Tree-GRPO grows this many trees in a group. It must be less than `rl.group_size`."""
    branch_rounds: Count = 1
    """Tree-GRPO grows the branches of those trees in this many rounds."""
    keep: PositiveShare | None = None
    """Only this share of the groups is trained: those whose rewards spread most, and at least one. The default is 1,
    or 0.25 for `starpo-s`."""
    keep_top_p: PositiveShare | None = None
    """In place of `rl.keep`, this trains the fewest groups that hold this share of all the spread, which may be no
    group at all."""
    max_logprob_gap: Positive = 0.1
    """The run stops before an update if the sampler's and the trainer's log-probabilities differ by more than this on
    average."""
    probe_every: Natural = 5
    """[`input_dependence`](rl.md#the-echo-trap) is measured once in this many steps. 0 turns that off."""
    validate_every: Natural = 10
    """The actor is scored on validation tasks before the first step, once in this many steps, and after the last. 0
    turns that off."""
    validation_tasks: Count = 64
    """A validation plays this many tasks of each environment."""
    stop_on_collapse: bool = False
    """If true, the run stops at [signs that the policy has collapsed](rl.md#the-echo-trap), instead of only warning."""
