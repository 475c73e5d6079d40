"""The rows of a tree that holds no good path. Every failed path ends as a row or under a reason in `dropped`.

Each guide finds the first error in its own way:

- For `expert`, it is a refused step, or one that the environment's `expert()` would not take and that leaves it no less
  to do. Then the expert plays, and is asked again after each step, for up to 200 turns.
- For `teacher`, it is what `--judge` finds. Then `teacher.model` gets two tries, each with the turn limit of
  evaluation.

The row is a revision like any other, and is kept only if its replay reaches alpha. Where nothing can mend the error,
the guide plays from the step before it, and that makes a good row. A task gives at most `splice.max_pairs` guided rows.
Each names its guide in `guide`, and `splice` counts them apart as `guided_revision` and `guided_good`. No guide ever
acts in evaluation.
"""

from collections import Counter
from functools import partial

from agentr.chat.messages import Conversation
from agentr.config import Splice
from agentr.envs.episode import Episode
from agentr.revise.evidence import Evidence
from agentr.revise.guidance import Guide
from agentr.revise.pairs import interleave
from agentr.revise.reflections import reflection_for
from agentr.revise.replay import after_reflection, play_again, verify
from agentr.revise.samples import Sample
from agentr.revise.splice import Cut, Revision, bad_context, choose_cut, losses, revision_rows, training_rows
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed, shuffled


class GuidedSplicer:
    def __init__(
        self, tree: Tree, settings: Splice, iteration: int, guide: Guide, start: Episode, goal: float, seed: int
    ) -> None:
        self.dropped: Counter[str] = Counter()
        self._tree = tree
        self._later: list[Sample] = []  # a play's replies to later prompts, where an agent's program changed its prompt
        self._settings = settings
        self._guide = guide
        self._start = start
        self._goal = goal
        self._seed = seed
        self._sample = partial(
            Sample,
            env=tree.env,
            task=tree.task,
            seed=tree.seed,
            iteration=iteration,
            replay="verified",
            guide=guide.source,
        )

    async def run(self) -> list[Sample]:
        settings, evidence = self._settings, Evidence(self._settings)
        leaves = shuffled((node for node in self._tree.nodes[1:] if not node.children), self._seed)
        leaves = interleave(leaves, lambda leaf: leaf.path()[0])
        rows: dict[Conversation, Sample] = {}
        tried: set[Node] = set()
        for number, leaf in enumerate(leaves):
            if len(rows) == settings.max_pairs or number == settings.max_candidates:
                self.dropped["guided_over_cap"] += len(leaves) - number
                break
            cut = await choose_cut(leaf.path(), self._guide.judge, evidence, settings, self._seed, must_go_on=False)
            if isinstance(cut, str) or cut.errors[0] in tried:
                self.dropped[f"guided_{cut if isinstance(cut, str) else 'same_cut'}"] += 1
                continue
            tried.add(cut.errors[0])
            row = await self._revision(cut, leaf)
            if row is None:
                row = await self._in_place_of(cut.errors[0])
            if isinstance(row, str) or rows.setdefault(row.conversation, row) is not row:
                self.dropped[f"guided_{row if isinstance(row, str) else 'duplicate'}"] += 1
        return list(({row.conversation: row for row in self._later} | rows).values())

    async def _revision(self, cut: Cut, leaf: Node) -> Sample | str | None:
        """None if the guide finds no way on after the error."""
        if cut.node.turn.done:
            return None
        reflection = reflection_for(self._tree, self._settings, cut.reason, self._seed, cut.node.id)
        revision = Revision(bad_context(cut, self._tree, self._settings, self._seed), reflection, [])
        episode = await after_reflection(self._start, revision)
        recovery = await self._guide.play_on(episode, self._goal, derive_seed(self._seed, "guide", cut.node.id))
        if not recovery:
            return None
        if cut.node.turn.valid and recovery[0].action == cut.node.turn.action:
            return "repeats_the_error"
        real = await verify(self._start, revision._replace(recovery=recovery), self._goal)
        rows = revision_rows(self._tree.opening, real.revision) if real else []
        if real is None or not rows:
            return "replay_failed"
        self._later += (self._sample("good", conversation=row, good_reward=real.outcome) for row in rows[1:])
        return self._sample(
            "revision",
            conversation=rows[0],
            fork=cut.errors[0].depth - 1,
            cut=cut.node.depth,
            cut_found=cut.found,
            good_reward=real.outcome,
            bad_reward=leaf.turn.outcome,
            judge="expert" if self._guide.source == "expert" else self._settings.judge,
            bad_node=leaf.id,
        )

    async def _in_place_of(self, error: Node) -> Sample | str:
        """Nothing mends this error, so the guide shows what to do instead."""
        context = error.turns()[:-1]
        seed = derive_seed(self._seed, "guide before", error.id)
        turns = await self._guide.play_on(self._start.at(context), self._goal, seed)
        if not turns or not any(losses(turns)):
            return "not_solved"
        opening, played = self._tree.opening, context + turns
        if not self._start.pool.repeatable:
            episode = await play_again(self._start, played)
            if episode is None or episode.outcome < self._goal:
                return "replay_failed"
            opening, played = episode.as_played()
        rows = training_rows(opening, played, [False] * len(context) + losses(turns))
        first, *later = (self._sample("good", conversation=row, good_reward=played[-1].outcome) for row in rows)
        self._later += later
        return first
