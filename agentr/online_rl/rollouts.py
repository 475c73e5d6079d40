"""A group of rollouts of one task, with the ids that were really sampled.

- Only sampled ids are trained, as they were sampled. Observations, and an end-of-turn token that the template adds
  after a stop string, get no loss and discount nothing. A refused turn is trained like any other.
- That holds for native tool calls too: a call is trained as it was sampled, however the template writes it in later
  prompts.
- Turns share a sequence while each prompt extends the last. A prompt that your agent rewrites starts another, and a
  group's sequences are packed into one prefix tree.
- Log-probabilities are taken at `sampling.temperature`. `sampling.top_p` must be 1.
- `logprob_gap` is the mean absolute difference between the sampler's and the trainer's. Above `rl.max_logprob_gap` the
  run stops before that update.
- A rollout that overflows the context or `train.max_length`, hits a fault, is left alone in its group, or is filtered
  out is counted in `dropped`, and never scored as 0.

The rollouts of a group share the task, and each has its own environment seed.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agentr.chat.messages import Conversation
from agentr.chat.replies import NOTHING
from agentr.chat.turns import Turn
from agentr.concurrency import gather
from agentr.config import Settings
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.online_rl.credit.algorithms import Trajectory, method_of
from agentr.rollout import play_out
from agentr.runtime.environments import turn_limit
from agentr.runtime.policy import Policy
from agentr.samplers.base import Completion
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed, rng_for
from agentr.types import Ending, Task


@dataclass(frozen=True)
class Rollout:
    samples: list[Completion]  # one for each turn
    trajectory: Trajectory
    outcome: float
    measures: dict[str, float]
    done: bool = True  # False if the turn cap ended it

    @property
    def reward(self) -> float:
        return sum(self.trajectory.rewards)


@dataclass(frozen=True)
class Group:
    task: Task
    rollouts: list[Rollout]
    after_mistake: bool = False


class _Play(NamedTuple):
    start: Episode
    episode: Episode
    samples: list[Completion]
    ending: Ending
    closing: float  # the reward for running out of turns


def _idle_turns(turns: Sequence[Turn]) -> list[bool]:
    """Those without an action. A reflection that no action follows is one, or stalling would dodge the penalty."""
    acted = [turn.reaches_environment and turn.action != NOTHING for turn in turns] + [False]
    return [not acted[index + turn.reflection] for index, turn in enumerate(turns)]


class GroupSampler:
    """Every rollout is a path in a tree. Only Tree-GRPO has fewer trees than rollouts, and so branches.

    With `mistake`, each rollout goes on from that episode. Its turns are neither trained nor rewarded, and as in
    evaluation they do not count towards the turn cap.
    """

    def __init__(
        self,
        policy: Policy,
        pool: EnvPool,
        settings: Settings,
        task: Task,
        seed: int,
        counts: Counter[str],
        mistake: Episode | None = None,
    ) -> None:
        self._policy = policy
        self._pool = pool
        self._rl = settings.rl
        self._method = method_of(self._rl)
        self._task = task
        self._seed = seed
        self._counts = counts
        self._mistake = mistake
        self._given = list(mistake.turns) if mistake else []
        self._max_turns = self._rl.max_turns or turn_limit(pool, settings.eval)
        self._samples: dict[Node, Completion] = {}
        self._starts: dict[Node, Episode] = {}  # for each node, the start whose noise it was played under

    async def sample(self) -> Group:
        rl = self._rl
        count = rl.trees if self._method.estimator == "tree-grpo" else rl.group_size
        trees = [Tree(*self._task, self._seed, Conversation(())) for _ in range(count)]
        rounds = [range(count), *(range(count + n, rl.group_size, rl.branch_rounds) for n in range(rl.branch_rounds))]
        rollouts = []
        for numbers in rounds:
            # Chosen before any of them is played, so that timing changes nothing.
            forks = [(number, number % count, self._fork(trees[number % count], number)) for number in numbers]
            played = await gather(self._play(number, node) for number, _, node in forks)
            for (_, index, node), (start, episode, samples, ending, closing) in zip(forks, played, strict=True):
                if ending is Ending.CONTEXT:
                    self._counts["context_overflow"] += 1  # it has no outcome, and 0 would be a false one
                    continue
                for turn, sample in zip(episode.turns[len(self._given) + node.depth :], samples, strict=True):
                    node = trees[index].add(node, turn)
                    self._samples[node], self._starts[node] = sample, start
                rollouts.append(self._rollout(node.path(), episode, closing, index))
        return Group(self._task, rollouts, bool(self._given))

    def _fork(self, tree: Tree, number: int) -> Node:
        inner = [node for node in tree.nodes if node.children]
        return rng_for(self._seed, "fork", number).choice(inner) if inner else tree.root

    async def _play(self, number: int, node: Node) -> _Play:
        start = self._starts.get(node, self._mistake)
        if start is None:
            start = episode = await Episode.start(self._pool, self._task.id, derive_seed(self._seed, "noise", number))
        else:
            episode = start.at([*self._given, *node.turns()])
        actor = self._policy.actor(self._task)
        actor.sampled = []
        try:
            ending = await play_out(actor, episode, self._max_turns - node.depth, derive_seed(self._seed, number))
            closing = 0.0 if ending is Ending.CONTEXT else await episode.out_of_turns()
        finally:
            episode.close()
        return _Play(start, episode, actor.sampled, ending, closing)

    def _rollout(self, path: Sequence[Node], episode: Episode, closing: float, tree: int) -> Rollout:
        turns, samples = episode.turns[len(self._given) :], [self._samples[node] for node in path]
        rewards = [turn.reward for turn in turns]
        if self._rl.reward == "total":
            rewards[-1] += closing
        else:
            final = rewards[-1] if episode.done else closing
            rewards = [0.0] * (len(turns) - 1) + [episode.outcome if self._rl.reward == "outcome" else final]
        penalty = self._method.format_penalty
        rewards = [reward - penalty * idle for reward, idle in zip(rewards, _idle_turns(turns), strict=True)]
        states = [episode.first, *(turn.observation for turn in episode.turns[:-1])][len(self._given) :]
        trajectory = Trajectory(rewards, [len(sample.token_ids) for sample in samples], states, tree)
        return Rollout(samples, trajectory, episode.outcome, dict(episode.measures), episode.done)
