"""Monte Carlo tree search: select by UCT, expand, roll out to the end, back up.

A tree's rollouts advance one turn at a time, and the tree changes only between turns, in a fixed order. So it
depends on the seeds alone, never on timing.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Protocol

from agentr import activity
from agentr.chat.replies import Reply
from agentr.chat.turns import Turn
from agentr.concurrency import gather
from agentr.config import Search
from agentr.envs.episode import Episode
from agentr.envs.plays import Diverged
from agentr.rollout import Actor, ending_of
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed
from agentr.types import Ending


@dataclass(slots=True)
class _Front:
    """Draws to be made at one node: the candidates of an expansion, or one for each rollout that is there."""

    node: Node
    episode: Episode
    draws: int
    expanding: bool = False


@dataclass(slots=True)
class _Branch:
    """The draws at a front that chose one action."""

    reply: Reply
    draws: int
    episode: Episode
    known: Node | None
    lost: bool = False  # an environment that is not repeatable did not return to its state


class Checkpoint(Protocol):
    """Keeps an unfinished tree. It is only ever given one as it stood between two simulations."""

    def load(self) -> Tree | None: ...

    def save_if_due(self, tree: Tree) -> None: ...

    def stopped(self, tree: Tree, cause: BaseException) -> None: ...


async def grow_tree(
    actor: Actor,
    start: Episode,
    settings: Search,
    seed: int,
    enough: float | None = None,
    checkpoint: Checkpoint | None = None,
) -> Tree:
    """Search on from `start`, which may be in mid-episode: the turn cap counts from there.

    With `enough`, stop as soon as a simulation has reached that outcome. A search that goes on from its
    `checkpoint` ends in the same tree as an unbroken one.
    """
    start.close()
    search = _Search(actor, start, settings, seed)
    if checkpoint and (tree := checkpoint.load()):
        search.resume(tree)
    return await search.run(enough, checkpoint)


def uct(value: float, visits: int, parent_visits: int, exploration: float) -> float:
    if visits == 0:
        return math.inf
    return value + exploration * math.sqrt(math.log(max(parent_visits, 1)) / visits)


def back_up(leaf: Node, rollouts: int) -> None:
    for node in leaf.lineage():
        node.visits += rollouts
        node.total += rollouts * leaf.turn.outcome


class _Search:
    def __init__(self, actor: Actor, start: Episode, settings: Search, seed: int) -> None:
        self.actor = actor
        self.start = start
        self.settings = settings
        self.seed = seed
        self.tree = Tree(start.pool.name, start.task, start.seed, start.opening, start.pool.reflection_action)
        self.tree.reflection_form = start.reflection_form
        self.tree.inline_reflections = bool(getattr(start.pool.spec.cls, "inline_reflections", False))
        self.exhausted: set[Node] = set()
        self.counts: Counter[str] = Counter()
        self.overflowed: list[Node] = []  # in the simulations under way

    def resume(self, tree: Tree) -> None:
        self.tree, self.counts = tree, Counter(tree.counts)
        for node in reversed(tree.nodes):
            if node.expanded and not any(self._is_open(child, self.exhausted) for child in node.children):
                self.exhausted.add(node)

    async def run(self, enough: float | None, checkpoint: Checkpoint | None) -> Tree:
        self._count()
        while self.tree.root not in self.exhausted and self._affordable() > 0:
            left = self.settings.simulations - self.counts["simulations"]
            if not (chosen := self._select_many(min(left, self.settings.in_flight))):
                break
            size = len(self.tree.nodes)
            if checkpoint and self.counts["simulations"]:
                checkpoint.save_if_due(self.tree)
            try:
                with activity.part(len(chosen) / self.settings.simulations):
                    await self._simulate(chosen)
            except BaseException as cause:
                if checkpoint and self.counts["simulations"]:
                    self._undo(chosen, size)
                    checkpoint.stopped(self.tree, cause)
                raise
            self.counts["simulations"] += len(chosen)
            self._count()
            for node in chosen:
                self._close_upwards(node, self.exhausted)
            if enough is not None and self.tree.best_outcome >= enough:
                break
        return self.tree

    def _count(self) -> None:
        self.tree.tool_protocol = self.actor.tool_protocol or self.tree.tool_protocol
        self.tree.counts = dict(sorted((self.counts + self.actor.counts + self.start.counts).items()))

    def _undo(self, chosen: list[Node], size: int) -> None:
        """Take back unfinished simulations. They have backed nothing up yet."""
        self.tree.truncate(size)
        for node in chosen:
            node.expanded = False
        for node in self.overflowed:
            node.ending = None

    def _is_open(self, node: Node, busy: set[Node]) -> bool:
        return node.ending is None and node not in self.exhausted and node not in busy

    def _close_upwards(self, node: Node, closed: set[Node]) -> None:
        """Close every node on the way to the root that has no open child left."""
        for ancestor in node.lineage():
            if ancestor not in closed and any(self._is_open(child, closed) for child in ancestor.children):
                return
            closed.add(ancestor)

    def _select_many(self, count: int) -> list[Node]:
        """Nodes to expand at once. As in WU-UCT, rollouts under way count as visits but leave values alone."""
        chosen: list[Node] = []
        busy: set[Node] = set()
        under_way: Counter[Node] = Counter()
        while len(chosen) < count and self._is_open(self.tree.root, busy):
            chosen.append(node := self._select(busy, under_way))
            busy.add(node)
            self._close_upwards(node, busy)
            under_way.update(dict.fromkeys(node.lineage(), self.settings.width * self.settings.rollouts))
        return chosen

    def _select(self, busy: set[Node], under_way: Counter[Node]) -> Node:
        node = self.tree.root
        while node.expanded:
            visits = node.visits + under_way[node]
            scores = {
                child: uct(child.value, child.visits + under_way[child], visits, self.settings.exploration)
                for child in node.children
                if self._is_open(child, busy)
            }
            node = max(scores, key=lambda child: (scores[child], child.turn.valid))  # ties abound before a first win
        return node

    async def _simulate(self, chosen: list[Node]) -> None:
        fronts, self.overflowed = [], []
        ends: list[tuple[Node, int]] = []
        for node in chosen:
            node.expanded = True
            fronts.append(_Front(node, self.start.at(self.start.turns + node.turns()), self.settings.width, True))
        while fronts := self._within_budget(fronts):
            results = await gather(self._advance(front) for front in fronts)
            fronts = [
                following
                for front, branches in zip(fronts, results, strict=True)
                for following in self._attach(front, branches, ends)
            ]
            activity.advance(1 / self.settings.depth)
        for leaf, rollouts in ends:
            back_up(leaf, rollouts)

    async def _advance(self, front: _Front) -> list[_Branch]:
        """Draw replies, merge them by action, and play each new action. The tree is only read."""
        episode, node = front.episode, front.node
        history = episode.conversation
        place = (self.seed, self.counts["simulations"], node.id)
        seeds = (derive_seed(*place, number) for number in range(front.draws))
        replies = await gather(self.actor.propose(history, seed, episode.grammar) for seed in seeds)
        known = {self._key(child.turn): child for child in node.children}
        branches: dict[str | None, _Branch] = {}
        for reply in filter(None, replies):
            key = self._key(reply)
            if key not in branches:  # the first plays on in the live episode, and the others replay
                branches[key] = _Branch(reply, 0, episode.at(episode.turns) if branches else episode, known.get(key))
            branches[key].draws += 1
        for branch in branches.values():
            if branch.known:
                branch.episode.turns.append(branch.known.turn)
        await gather(self._play(branch) for branch in branches.values() if not branch.known)
        return list(branches.values())

    async def _play(self, branch: _Branch) -> None:
        try:
            await branch.episode.take(branch.reply)
        except Diverged:  # its rollouts have no outcome, and 0 would be a false one
            branch.lost = True

    def _key(self, step: Reply | Turn) -> str | None:
        return self.tree.reflection_action if self.start.is_reflection(step.action) else step.action

    def _attach(self, front: _Front, branches: list[_Branch], ends: list[tuple[Node, int]]) -> list[_Front]:
        if not branches:
            front.episode.close()
            if not front.node.children:
                front.node.ending = Ending.CONTEXT
                self.overflowed.append(front.node)
        following = []
        for branch in branches:
            if branch.lost:
                self.counts["rollouts_diverged"] += branch.draws
                continue
            child = branch.known
            if child is None:
                child = self.tree.add(front.node, branch.episode.turns[-1])
                child.ending = ending_of(child.turn.done, child.depth, self.settings.depth)
            rollouts = self.settings.rollouts if front.expanding else branch.draws
            if child.ending is None:
                following.append(_Front(child, branch.episode, rollouts))
                continue
            branch.episode.close()
            if child.finished:
                ends.append((child, rollouts))
        return following

    def _affordable(self) -> float:
        """How many more requests the task's budget allows, each taken at its longest."""
        calls, tokens = self.settings.max_calls, self.settings.max_tokens
        used = {key: self.counts[key] + self.actor.counts[key] for key in ("model_calls", "completion_tokens")}
        return min(
            math.inf if calls is None else calls - used["model_calls"],
            math.inf if tokens is None else (tokens - used["completion_tokens"]) // self.actor.sampling.max_tokens,
        )

    def _within_budget(self, fronts: list[_Front]) -> list[_Front]:
        """Near the end of the budget, keep only as many rollouts as can still reach the turn cap."""
        left = self._affordable()
        if left == math.inf or not fronts:
            return fronts
        turns_left = self.settings.depth - min(front.node.depth for front in fronts)
        allowed = int(min(left, max(1, left // turns_left)))
        for front in fronts:
            kept = min(front.draws, allowed)
            self.counts["rollouts_over_budget"] += front.draws - kept
            front.draws, allowed = kept, allowed - kept
            if not kept:
                front.episode.close()
        return [front for front in fronts if front.draws]
