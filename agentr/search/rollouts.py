"""Play episodes on from nodes of a tree, and add their steps to it.

All rollouts advance one turn at a time, and the tree changes only between turns, in a fixed order. So it depends on the
seeds alone, never on timing.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from agentr import activity
from agentr.chat.replies import Reply
from agentr.concurrency import gather
from agentr.config import Search
from agentr.envs.episode import Episode
from agentr.envs.plays import Diverged
from agentr.rollout import Actor, ending_of, lost_to_overflow
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed
from agentr.types import Ending


@dataclass(slots=True)
class Frontier:
    """Rollouts that have reached one node."""

    node: Node
    episode: Episode
    rollouts: int


@dataclass(slots=True, eq=False)
class _Branch:
    """The replies at a frontier that chose one action."""

    reply: Reply
    episode: Episode
    known: Node | None  # the child that took this action before
    draws: int = 0
    diverged: bool = False  # an environment that is not repeatable did not return to its state


class Rollouts:
    """Grows `tree` from `start`, which may be in mid-episode: the turn cap counts from there."""

    def __init__(self, tree: Tree, actor: Actor, start: Episode, settings: Search, seed: int) -> None:
        self.tree = tree
        self.settings = settings
        self.counts = Counter(tree.counts)
        self._actor = actor
        self.start = start
        self._seed = seed
        self._overflowed: list[Node] = []  # these three are of the simulation under way
        self._requests: Counter[Node] = Counter()
        self._draws: Counter[Node] = Counter()
        self._tally()

    @contextmanager
    def simulation(self, count: int = 1) -> Iterator[None]:
        """Count the block's work as `count` simulations, or take all of it back if the block fails."""
        replayed = [node.replayed for node in self.tree.nodes]
        self._overflowed, self._requests, self._draws = [], Counter(), Counter()
        try:
            with activity.part(count / self.settings.simulations):
                yield
        except BaseException:
            self.tree.truncate(len(replayed))
            for node, outcomes in zip(self.tree.nodes, replayed, strict=True):
                node.replayed = outcomes
            for node in self._overflowed:
                node.ending = None
            raise
        for node, draws in self._draws.items():
            node.draws += draws
        self.counts["simulations"] += count
        self._tally()

    def _tally(self) -> None:
        self.tree.tool_protocol = self._actor.tool_protocol or self.tree.tool_protocol
        self.tree.counts = dict(sorted((self.counts + self._actor.counts + self.start.counts).items()))

    def at(self, node: Node, rollouts: int) -> Frontier:
        return Frontier(node, self.start.at(self.start.turns + node.turns()), rollouts)

    async def expand(self, nodes: Sequence[Node]) -> list[Frontier]:
        """Draw `search.width` replies at each node, and give each distinct one `search.rollouts` rollouts."""
        children = await self.advance([self.at(node, self.settings.width) for node in nodes])
        for child in children:
            child.rollouts = self.settings.rollouts
        return children

    async def roll_out(self, frontiers: list[Frontier]) -> list[Frontier]:
        """Play on to the end, and return the rollouts that ended with an outcome."""
        ends = []
        while frontiers:
            ends += [frontier for frontier in frontiers if frontier.node.finished]
            frontiers = await self.advance([frontier for frontier in frontiers if frontier.node.ending is None])
        return ends

    async def advance(self, frontiers: list[Frontier]) -> list[Frontier]:
        """Take one turn in every rollout."""
        frontiers = self._within_budget(frontiers)
        if not frontiers:
            return []
        drawn = await gather(map(self._draw, frontiers))
        activity.advance(1 / self.settings.depth)
        return [child for pair in zip(frontiers, drawn, strict=True) for child in self._attach(*pair)]

    async def _draw(self, frontier: Frontier) -> list[_Branch]:
        """Draw replies, merge them by action, and play each new action. The tree is only read."""
        episode, node = frontier.episode, frontier.node
        place = (self._seed, self.counts["simulations"], node.id)
        first = self._requests[node]
        self._requests[node] += frontier.rollouts
        seeds = [derive_seed(*place, number) for number in range(first, self._requests[node])]
        while True:
            history = episode.conversation
            replies = await gather(self._actor.propose(history, seed, episode.grammar) for seed in seeds)
            if any(replies) or node.children or not (node.parent and episode.cut_last_results()):
                break
            self._actor.counts["context_overflows"] -= len(seeds)
        known = {self._key(child.turn.action): child for child in node.children}
        branches: dict[str | None, _Branch] = {}
        for reply in filter(None, replies):
            key = self._key(reply.action)
            if key not in branches:  # the first plays on in the live episode, and the others replay
                branches[key] = _Branch(reply, episode.at(episode.turns) if branches else episode, known.get(key))
            branches[key].draws += 1
        for branch in branches.values():
            if branch.known:
                branch.episode.turns.append(branch.known.turn)
        await gather(self._play(branch) for branch in branches.values() if not branch.known)
        lost = [each for each in branches.values() if not each.diverged and lost_to_overflow(each.episode.turns[-1])]
        for branch in lost:
            branch.episode.close()
            self._actor.counts["context_overflows"] += branch.draws
        return [branch for branch in branches.values() if branch not in lost]

    async def _play(self, branch: _Branch) -> None:
        try:
            await branch.episode.take(branch.reply)
        except Diverged:  # its rollouts have no outcome, and 0 would be a false one
            branch.diverged = True

    def _key(self, action: str | None) -> str | None:
        return self.tree.reflection_action if self.start.is_reflection(action) else action

    def _as_shown(self, frontier: Frontier, branches: list[_Branch]) -> list[_Branch]:
        """Store a node's results as they were cut for its replies. All of its children must have seen one cut."""
        node = frontier.node
        shown = frontier.episode.turns[len(self.start.turns) + node.depth - 1] if node.parent else node.turn
        if shown.observation == node.turn.observation:
            return branches
        if not node.children:
            node.turn = shown
            return branches
        for branch in branches:
            branch.episode.close()
            self._actor.counts["context_overflows"] += branch.draws
        return []

    def _attach(self, frontier: Frontier, branches: list[_Branch]) -> list[Frontier]:
        branches = self._as_shown(frontier, branches)
        if not branches:
            frontier.episode.close()
            if not frontier.node.children:
                frontier.node.ending = Ending.CONTEXT
                self._overflowed.append(frontier.node)
        children = []
        for branch in branches:
            if branch.diverged:
                self.counts["rollouts_diverged"] += branch.draws
                continue
            child = branch.known
            if child is None:
                child = self.tree.add(frontier.node, branch.episode.turns[-1])
                child.ending = ending_of(child.turn.done, child.depth, self.settings.depth)
            self._draws[child] += branch.draws
            if child.ending:
                branch.episode.close()
            children.append(Frontier(child, branch.episode, branch.draws))
        return children

    def requests_left(self) -> float:
        """Count the requests that the task's budget still allows, each taken at its longest."""
        calls, tokens = self.settings.max_calls, self.settings.max_tokens
        left = math.inf
        if calls is not None:
            left = calls - self._used("model_calls")
        if tokens is not None:
            left = min(left, (tokens - self._used("completion_tokens")) // self._actor.sampling.reply_tokens)
        return left

    def _used(self, name: str) -> int:
        return self.counts[name] + self._actor.counts[name]

    def _within_budget(self, frontiers: list[Frontier]) -> list[Frontier]:
        """Near the end of the budget, keep only as many rollouts as can still reach the turn cap."""
        left = self.requests_left()
        if left == math.inf or not frontiers:
            return frontiers
        turns_left = self.settings.depth - min(frontier.node.depth for frontier in frontiers)
        allowed = int(min(left, max(1, left // turns_left)))
        for frontier in frontiers:
            kept = min(frontier.rollouts, allowed)
            self.counts["rollouts_over_budget"] += frontier.rollouts - kept
            frontier.rollouts = kept
            allowed -= kept
            if not kept:
                frontier.episode.close()
        return [frontier for frontier in frontiers if frontier.rollouts]
