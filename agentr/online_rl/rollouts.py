"""A group of rollouts of one task, with the ids that were really sampled.

- Only sampled ids are trained, as they were sampled. Observations, and an end-of-turn token that the template adds
  after a stop string, get no loss and discount nothing. A refused turn is trained like any other.
- That holds for native tool calls too: a call is trained as it was sampled, however the template writes it in later
  prompts.
- Turns share a sequence while each prompt extends the last. A prompt that your agent rewrites starts another, and a
  group's sequences are packed into one prefix tree.
- Where your agent's call has a schema or forces a tool, the free reply is trained. If it breaks those rules, the agent
  gets one that is decoded again under them. That counts in `replies_mended`, and costs `rl.format_penalty`.
- A prompt that is too long is reported to your agent, which may trim it and go on. That turn has no tokens to train.
- Log-probabilities are taken at `sampling.temperature`. `sampling.top_p` must be 1.
- `logprob_gap` is the mean absolute difference between the sampler's and the trainer's. Above `rl.max_logprob_gap` the
  run stops before that update.
- A rollout that overflows the context or `train.max_length`, hits a fault, is left alone in its group, or is filtered
  out is counted in `dropped`, and never scored as 0.

The rollouts of a group share the task, and each has its own environment seed.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from agentr.chat.messages import Conversation
from agentr.chat.replies import NOTHING, OVERFLOW
from agentr.chat.turns import Turn
from agentr.concurrency import gather
from agentr.config import Rl
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.online_rl.credit.algorithms import TurnRewards, method_of
from agentr.rollout import play_out
from agentr.runtime.policy import Policy
from agentr.samplers.base import Completion
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed, rng_for
from agentr.trajectory import Start, Trajectory
from agentr.types import Ending, Task


@dataclass(frozen=True)
class Rollout:
    trajectory: Trajectory
    samples: list[Completion]  # one for each of the actor's own replies
    earned: TurnRewards

    @property
    def reward(self) -> float:
        return sum(self.earned.rewards)


Group = list[Rollout]  # of one task


class Mistake(NamedTuple):
    """A closed episode that has just gone wrong, for a group to go on from."""

    episode: Episode
    start: Start


class _Branch(NamedTuple):
    """The play from one node of a tree to the episode's end."""

    origin: Episode  # the start whose noise it was played under
    episode: Episode
    samples: list[Completion]
    ending: Ending
    closing_reward: float = 0.0  # for running out of turns


def _idle_turns(turns: Sequence[Turn]) -> list[bool]:
    """Mark those without an action. A reflection that no action follows is one, or stalling would dodge the penalty."""
    acted = [turn.reaches_environment and turn.action != NOTHING for turn in turns] + [False]
    return [not acted[index + turn.reflection] for index, turn in enumerate(turns)]


@dataclass
class GroupSampler:
    """Plays one group. Every rollout is a path in a tree, and only Tree-GRPO has fewer trees than rollouts.

    With `mistake`, each rollout goes on from that episode. Its turns are neither trained nor rewarded, and as in
    evaluation they do not count towards `max_turns`.
    """

    policy: Policy
    pool: EnvPool
    task: Task
    rl: Rl
    max_turns: int
    seed: int
    dropped: Counter[str]
    mistake: Mistake | None = None

    def __post_init__(self) -> None:
        self._method = method_of(self.rl)
        self._given: list[Turn] = []
        self._start = Start.PLAIN
        if self.mistake:
            self._given, self._start = list(self.mistake.episode.turns), self.mistake.start
        self._samples: dict[Node, Completion] = {}
        self._origins: dict[Node, Episode] = {}

    async def sample(self) -> Group:
        rl = self.rl
        count = rl.trees if self._method.estimator == "tree-grpo" else rl.group_size
        trees = [Tree(*self.task, self.seed, Conversation(())) for _ in range(count)]
        rounds = [range(count), *(range(count + n, rl.group_size, rl.branch_rounds) for n in range(rl.branch_rounds))]
        rollouts = []
        for numbers in rounds:
            # Chosen before any of them is played, so that timing changes nothing.
            forks = {number: self._fork(trees[number % count], number) for number in numbers}
            branches = await gather(self._play(number, fork) for number, fork in forks.items())
            for number, branch in zip(numbers, branches, strict=True):
                if branch.ending is Ending.CONTEXT or not branch.samples:
                    self.dropped["context_overflow"] += 1  # it has no outcome, and 0 would be a false one
                    continue
                leaf = self._graft(trees[number % count], forks[number], branch)
                rollouts.append(self._rollout(leaf, branch, tree=number % count))
        return rollouts

    def _fork(self, tree: Tree, number: int) -> Node:
        inner = [node for node in tree.nodes if node.children]
        return rng_for(self.seed, "fork", number).choice(inner or [tree.root])

    async def _play(self, number: int, fork: Node) -> _Branch:
        origin = self.mistake.episode if self.mistake else self._origins.get(fork)
        if origin is None:
            origin = episode = await Episode.start(self.pool, self.task.id, derive_seed(self.seed, "noise", number))
        else:
            episode = origin.at([*self._given, *fork.turns()])
        actor = self.policy.actor(self.task)
        actor.sampled = []
        with closing(episode):
            ending = await play_out(actor, episode, self.max_turns - fork.depth, derive_seed(self.seed, number))
            if ending is Ending.CONTEXT:
                return _Branch(origin, episode, actor.sampled, ending)
            return _Branch(origin, episode, actor.sampled, ending, await episode.out_of_turns())

    def _graft(self, tree: Tree, fork: Node, branch: _Branch) -> Node:
        """Add the branch's new turns below `fork`, and return the last of them."""
        node, replies = fork, []
        for turn in branch.episode.turns[len(self._given) + fork.depth :]:
            node = tree.add(node, turn)
            self._origins[node] = branch.origin
            if turn.action != OVERFLOW:
                replies.append(node)
        self._samples.update(zip(replies, branch.samples, strict=True))
        return node

    def _rollout(self, leaf: Node, branch: _Branch, tree: int) -> Rollout:
        episode, given = branch.episode, len(self._given)
        path = leaf.path()
        replied = [index for index, node in enumerate(path) if node in self._samples]
        samples = [self._samples[path[index]] for index in replied]
        lengths = [len(sample.token_ids) for sample in samples]
        states = [episode.first, *(turn.observation for turn in episode.turns[:-1])]
        of_turns, idle = self._rewards(branch), _idle_turns(episode.turns[given:])
        # What an overflow's turn earned goes to the reply before it, or else to the first.
        rewards = [sum(of_turns[start:end]) for start, end in pairwise([0, *replied[1:], len(path)])]
        for number, index in enumerate(replied):
            rewards[number] -= self._method.format_penalty * (idle[index] or samples[number].mended)
        earned = TurnRewards(rewards, lengths, [states[given + index] for index in replied], tree)
        return Rollout(episode.trajectory(branch.ending, self._start, given), samples, earned)

    def _rewards(self, branch: _Branch) -> list[float]:
        """Reward each of the actor's own turns, as `rl.reward` says."""
        episode = branch.episode
        turns = episode.turns[len(self._given) :]
        rewards = [0.0] * len(turns)
        if self.rl.reward == "total":
            rewards = [turn.reward for turn in turns]
            rewards[-1] += branch.closing_reward
        elif self.rl.reward == "outcome":
            rewards[-1] = episode.outcome
        elif episode.done:
            rewards[-1] = turns[-1].reward
        else:
            rewards[-1] = branch.closing_reward
        return rewards
