"""The rows of one tree under measured blame.

Each path's first harmful or wasted step gives a revision, or a correction where there is no way back from it. Every
failed or erring path ends as one of these rows, or under a reason in `dropped`.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from agentr.concurrency import gather
from agentr.revise.blame import Cut, find_error, through_later_errors
from agentr.revise.drops import Drop, Dropped
from agentr.revise.judges import RefusalJudge
from agentr.revise.measured import MeasuredJudge
from agentr.revise.pairs import ROUNDING, Pair, good_leaves, interleave
from agentr.revise.replay import Repair, reaches
from agentr.revise.rows import losses
from agentr.revise.splicer import Spliced, Splicer
from agentr.revise.workers import Workers
from agentr.search.tree import Node
from agentr.types import Ending

_PATHS_TRIED = 8  # for one better reply, since checking a path may replay it


class MeasuredRows:
    def __init__(self, splicer: Splicer, judge: MeasuredJudge, repair: Repair | None) -> None:
        self._splicer = splicer
        self._judge = judge
        self._repair = repair
        self._workers = Workers(splicer.tree, splicer.start)
        # To replay a path without one of its steps. An agent's program would only lose its place in the turns.
        start = splicer.start
        self._skippable = start if start and not start.pool.spec.traits.starts_programs else None
        self._untrained_steps: dict[Node, set[Node]] = {}  # by good path, since finding them replays it

    async def add(self) -> None:
        settings, rows = self._splicer.settings, self._splicer.rows
        errors = await self._first_errors()
        kept = tried = 0
        while size := min(settings.max_pairs - kept, settings.max_candidates - tried, len(errors) - tried):
            wave, tried = errors[tried : tried + size], tried + size
            revisions = await gather(self._revision(cut, bad) for cut, bad in wave)
            for (cut, bad), revision in zip(wave, revisions, strict=True):
                with rows.counting_drops():
                    await self._keep(cut, bad, revision)
                    kept += 1
        rows.dropped[Drop.OVER_CAP] += len(errors) - tried
        await self._add_good_paths()

    async def _first_errors(self) -> list[tuple[Cut, Node]]:
        """Return each first error with the worst path through it, in the order in which a cap takes them."""
        tree, rows, judge = self._splicer.tree, self._splicer.rows, self._judge
        if not judge.successes:
            return []
        failed = judge.successes[0].turn.outcome - self._splicer.settings.beta - ROUNDING
        found: dict[Node, tuple[Cut, Node]] = {}
        for end in sorted((node for node in tree.nodes if node.finished), key=lambda end: end.turn.outcome):
            cuts = await self._cuts(end)
            if not cuts and end.turn.outcome < failed:
                rows.counts["pairs"] += 1
                rows.dropped[Drop.NO_ERROR_FOUND] += 1
            for cut in cuts:
                rows.counts["pairs"] += 1
                rows.dropped[Drop.SAME_CUT] += cut.node in found
                found.setdefault(cut.node, (cut, end))
        # Different errors come before repeats of one, and early and late forks take turns.
        ranked = sorted(found, key=lambda step: (self._branch_of(step).depth, -step.draws))
        ranked = interleave(ranked, lambda step: (step.turn.action, step.turn.observation))
        ranked = interleave(ranked, lambda step: self._branch_of(step).depth)
        # A step that met the turn cap did harm only because earlier ones had used up the turns.
        return [found[step] for step in sorted(ranked, key=lambda step: step.ending is Ending.TURNS)]

    async def _cuts(self, end: Node) -> list[Cut]:
        """Return a path's first error. If that only wasted a turn, it must not hide the one that cost the outcome."""
        judge, path = self._judge, end.path()
        harmful = (step for step in path if (blame := judge.blame(step)) and blame.ground == "harmful")
        found = [await find_error(path, judge), await find_error(harmful, judge)]
        return [cut._replace(blame=judge.blame(cut.node)) for cut in dict.fromkeys(found) if cut]

    def _branch_of(self, error: Node) -> Node:
        """Return the error, or else the step at which its path left the last state that led to a success."""
        return next(step for step in error.lineage() if step.parent in self._judge.solvable)

    async def _untrained(self, success: Node) -> set[Node]:
        if success not in self._untrained_steps:
            doubted = self._judge.untrained(success)
            needed = {step for step in success.path() if step in doubted and await self._is_needed_here(step, success)}
            self._untrained_steps[success] = (doubted - needed) | await self._workers.idle_steps(success)
        return self._untrained_steps[success]

    async def _is_needed_here(self, step: Node, success: Node) -> bool:
        """Clear a step that the path cannot do without."""
        if self._skippable is None:
            return False
        return self._judge.is_doubted_from_afar(step) and not await self._needs_no(step, success)

    async def _cleanest(self, successes: Iterable[Node], depth: int) -> list[Node]:
        """Rank good paths by their outcome, and then by how few of their steps below `depth` may not be trained.

        A tie goes to the shorter, and then to the actor's usual way: training a rare quirk would make it a habit.
        """
        ranks = {}
        for end in successes:
            untrained = sum(step.depth > depth for step in self._judge.untrained(end))
            ranks[end] = (-end.turn.outcome, untrained, end.depth, -end.visits)
        return sorted(ranks, key=ranks.__getitem__)

    def _best_through(self, step: Node, state: Node) -> list[Node]:
        """Return the good paths through `step` that did as well as any from `state`."""
        return [end for end in self._judge.solvable.get(step, ()) if self._judge.is_best_from(state, end)]

    async def _better(self, error: Node, bad: Node) -> Pair | None:
        """Pair an error with a reply that led to success. Its kind is the one that does best across tasks."""
        judge, branch = self._judge, self._branch_of(error)
        assert branch.parent is not None
        others = judge.estimates.others(branch)
        others.sort(key=lambda step: (not judge.helps(step), -judge.estimates.chance[step], -step.draws))
        for other in others:
            through = (
                end for end in self._best_through(other, branch.parent) if not _repeats(end, error, branch.depth)
            )
            for end in (await self._cleanest(through, branch.depth - 1))[:_PATHS_TRIED]:
                if other.turn.valid and not other.turn.reflection and other not in await self._untrained(end):
                    return Pair(bad, end, branch, other)
        return None

    async def _revision(self, cut: Cut, bad: Node) -> Spliced | None:
        """Find a way back from the error: a sibling's branch, or a repair, or else the actor's own recovery."""
        splicer, error = self._splicer, cut.node
        if error.turn.done:
            return None
        pair = await self._better(error, bad)
        if pair:
            most = splicer.settings.max_errors
            longer = await through_later_errors(cut, bad.path(), RefusalJudge(), most, splicer.seed)
            taken = self._taken_already(pair, error)
            untrained = await self._untrained(pair.good)
            if pair.good_start in taken:
                with suppress(Dropped):
                    return await self._masking(taken, await splicer.splice(pair, longer, None, untrained, taken))
            with suppress(Dropped):
                return await self._masking(taken, await splicer.splice(pair, longer, self._repair, untrained))
        own = await self._cleanest(self._best_through(error, error), error.depth)
        if own and (pair or await self._needs_no(error, own[0])):
            with suppress(Dropped):
                better = pair.good_start if pair else None
                return await splicer.splice_own(own[0], cut, bad, better, await self._untrained(own[0]))
        return None

    def _taken_already(self, pair: Pair, error: Node) -> set[Node]:
        """Return the good branch's steps that the bad path also took, between the fork and its error."""
        actions = {step.turn.action for step in error.path()[pair.fork : -1] if not self._judge.failed(step)}
        return {step for step in pair.good.path()[pair.fork : -1] if step.turn.action in actions}

    async def _masking(self, taken: set[Node], spliced: Spliced) -> Spliced:
        """Leave a step that was taken already untrained, unless the recovery fails without taking it again."""
        revision, idle = spliced.revision, set(taken)
        goal, recovery = self._splicer.goal(revision.outcome), revision.recovery
        for place, step in enumerate(revision.sources[: len(recovery)]):
            if self._skippable and step in taken:
                before = self._skippable.at([*revision.context, *recovery[:place]])
                if not await reaches(before, recovery[place + 1 :], goal):
                    idle.remove(step)
        return spliced._replace(untrained={*spliced.untrained, *idle})

    async def _needs_no(self, error: Node, success: Node) -> bool:
        """Tell whether a good path replays without one of its steps."""
        start, turns = self._splicer.start, success.turns()
        if start is None or not error.turn.valid:
            return not error.turn.valid
        goal = self._splicer.goal(success.turn.outcome)
        return await reaches(start.at(turns[: error.depth - 1]), turns[error.depth :], goal)

    async def _keep(self, cut: Cut, bad: Node, revision: Spliced | None) -> None:
        splicer, pair = self._splicer, await self._better(cut.node, bad)
        beside = pair if pair and pair.bad_start is cut.node else None  # a reply at the error's own state
        if beside:
            with splicer.rows.counting_drops("preference_"):
                await splicer.add_preference(beside)
        if revision:
            splicer.add_revision(revision, "measured")
        elif beside:
            await splicer.add_correction(beside, cut, await self._losses(beside.good))
        else:
            raise Dropped(Drop.REPLAY_FAILED if pair and not cut.node.turn.done else Drop.NO_BETTER_REPLY)

    async def _losses(self, success: Node) -> Sequence[bool]:
        path, untrained = success.path(), await self._untrained(success)
        errors = {index for index, step in enumerate(path) if self._judge.blame(step)}
        return [
            loss and step not in untrained for step, loss in zip(path, losses(success.turns(), errors), strict=True)
        ]

    async def _add_good_paths(self) -> None:
        tree = self._splicer.tree
        good, best = good_leaves(tree, self._splicer.alpha), self._best_through(tree.root, tree.root)
        self._splicer.rows.dropped[f"good_{Drop.BELOW_BEST}"] += len(good) - len(best)
        await self._splicer.add_good_paths(await self._cleanest(best, 0), self._losses)


def _repeats(success: Node, error: Node, depth: int) -> bool:
    """Tell whether a good path makes the same error below `depth`, and so does not do without it."""
    same = (error.turn.action, error.turn.observation)
    return any((turn.action, turn.observation) == same for turn in success.turns()[depth:])
