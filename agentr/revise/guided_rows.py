"""The rows of a tree that holds no good path. Every failed path ends as a row or under a reason in `dropped`.

A guide plays on from the first error. Where nothing can mend that error, it plays from the step before, which makes a
good row. An expert then plays the whole task, since a revision teaches the way back from an error and not how to avoid
it. A task gives at most `splice.max_pairs` of these rows, and each names its guide.
"""

from agentr.revise.blame import choose_cut, find_error
from agentr.revise.drops import Drop, Dropped
from agentr.revise.guidance import ExpertJudge, Guide
from agentr.revise.judges import Judge
from agentr.revise.pairs import interleave
from agentr.revise.replay import play_again
from agentr.revise.rows import losses
from agentr.revise.splicer import Splicer
from agentr.search.tree import Node
from agentr.seeds import derive_seed, shuffled
from agentr.types import Ending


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
            if await _only_ran_out_of_turns(leaf, guide.judge):
                raise Dropped(Drop.NO_ERROR_FOUND)
            cut = await choose_cut(leaf.path(), guide.judge, values, settings, splicer.seed, must_go_on=False)
            if cut.errors[0] in tried:
                raise Dropped(Drop.SAME_CUT)
            tried.add(cut.errors[0])
            spliced = await splicer.splice_guided(leaf, cut, guide)
            if spliced:
                splicer.add_revision(spliced, judge_name)
            else:
                await _add_guides_play(splicer, cut.errors[0].parent or splicer.tree.root, guide)
            kept += 1
    if guide.source == "expert" and kept < settings.max_pairs:
        with splicer.rows.counting_drops("guided_whole_"):
            await _add_guides_play(splicer, splicer.tree.root, guide)


async def _only_ran_out_of_turns(leaf: Node, judge: Judge) -> bool:
    """Only an expert can tell that a path holds no error, so that a cut would blame a sound step."""
    return isinstance(judge, ExpertJudge) and leaf.ending is Ending.TURNS and not await find_error(leaf.path(), judge)


async def _add_guides_play(splicer: Splicer, state: Node, guide: Guide) -> None:
    """Let the guide show how to finish after `state`, with no reflection."""
    start, goal, context = splicer.start, splicer.goal(splicer.alpha), state.turns()
    assert start is not None
    turns = await guide.play_on(start.at(context), goal, derive_seed(splicer.seed, "guide after", state.id))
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
