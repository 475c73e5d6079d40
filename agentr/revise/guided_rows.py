"""The rows of a tree that holds no good path. Every failed path ends as a row or under a reason in `dropped`.

A guide plays on from the first error. Where nothing can mend that error, it plays from the step before, which makes a
good row. A task gives at most `splice.max_pairs` of these rows, and each names its guide.
"""

from agentr.revise.blame import choose_cut
from agentr.revise.drops import Drop, Dropped
from agentr.revise.guidance import Guide
from agentr.revise.judges import Judge
from agentr.revise.pairs import interleave
from agentr.revise.replay import play_again
from agentr.revise.rows import losses
from agentr.revise.splicer import Splicer
from agentr.search.tree import Node
from agentr.seeds import derive_seed, shuffled


async def add_guided_rows(splicer: Splicer, guide: Guide, values: Judge) -> None:
    settings = splicer.settings
    judge_name: str = settings.judge
    if guide.source == "expert":
        judge_name = "expert"
    elif judge_name == "measured":  # with no success there is nothing to measure
        judge_name = "actor" if settings.judge_model else "value"
    leaves = interleave(shuffled(splicer.tree.leaves(), splicer.seed), lambda leaf: leaf.path()[0])
    tried: set[Node] = set()
    kept = 0
    for number, leaf in enumerate(leaves):
        with splicer.rows.counting_drops("guided_"):
            if kept == settings.max_pairs or number >= settings.max_candidates:
                raise Dropped(Drop.OVER_CAP)
            cut = await choose_cut(leaf.path(), guide.judge, values, settings, splicer.seed, must_go_on=False)
            if cut.errors[0] in tried:
                raise Dropped(Drop.SAME_CUT)
            tried.add(cut.errors[0])
            spliced = await splicer.splice_guided(leaf, cut, guide)
            if spliced:
                splicer.add_revision(spliced, judge_name)
            else:
                await _add_in_place_of(splicer, cut.errors[0], guide)
            kept += 1


async def _add_in_place_of(splicer: Splicer, error: Node, guide: Guide) -> None:
    """Let the guide show what to do instead of an error that nothing mends."""
    start, goal, context = splicer.start, splicer.goal(splicer.alpha), error.turns()[:-1]
    assert start is not None
    turns = await guide.play_on(start.at(context), goal, derive_seed(splicer.seed, "guide before", error.id))
    if not turns:
        raise Dropped(Drop.NOT_SOLVED)
    episode = start.at(context + turns)
    if not start.pool.repeatable:
        again = await play_again(start, episode.turns)
        if again is None or again.outcome < goal:
            raise Dropped(Drop.REPLAY_FAILED)
        episode = again
    splicer.add_good(
        episode.trajectory(), [False] * len(context) + losses(turns), replay="verified", guide=guide.source
    )
