"""The rows of a tree that holds no good path. Every failed path ends as a row or under a reason in `dropped`.

A guide plays on from the first error. Where nothing can mend that error, it plays from the step before, and where there
is no error, from the end. Both make a good row.

An expert then labels the states that the actor visited, as in DAgger: each distinct step off its plan gives a
correction of one reply. A task gives at most `splice.max_pairs` of all these rows, and each names its guide.
"""

from agentr.envs.plays import Diverged
from agentr.revise.blame import choose_cut, find_error
from agentr.revise.drops import Drop, Dropped
from agentr.revise.guidance import ExpertJudge, Guide
from agentr.revise.judges import Judge
from agentr.revise.pairs import interleave
from agentr.revise.replay import play_again
from agentr.revise.rows import losses, training_rows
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
                await _add_guides_play(splicer, leaf, guide)
                kept += 1
                continue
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
    if isinstance(guide.judge, ExpertJudge):
        await _add_labels(splicer, guide.judge, leaves[: settings.max_candidates], settings.max_pairs - kept)


async def _only_ran_out_of_turns(leaf: Node, judge: Judge) -> bool:
    """Only an expert can tell that a path holds no error, so that a cut would blame a sound step."""
    return isinstance(judge, ExpertJudge) and leaf.ending is Ending.TURNS and not await find_error(leaf.path(), judge)


async def _add_labels(splicer: Splicer, expert: ExpertJudge, leaves: list[Node], room: int) -> None:
    """Correct each error once. Without this, the actor would learn the way back from an error, and still make it."""
    labelled: set[tuple[str | None, str]] = set()
    for leaf in leaves:
        for step in leaf.path():
            said = (step.turn.action, step.turn.observation)
            if room <= 0:
                return
            if said in labelled or step.turn.reflection:
                continue
            if (await expert.against_plan(step)).label == "bad":
                labelled.add(said)
                with splicer.rows.counting_drops("guided_label_"):
                    await _add_label(splicer, expert, step, leaf)
                    room -= 1


async def _add_label(splicer: Splicer, expert: ExpertJudge, error: Node, bad: Node) -> None:
    """Train the expert's first reply in the error's place, if its whole plan succeeds from there."""
    assert splicer.start is not None and error.parent is not None
    episode, fork = splicer.start.at(error.parent.turns()), error.parent.depth
    try:
        for reply in await expert.plan(error.parent) or ():
            if (await episode.take(reply)).done:
                break
    except Diverged:
        raise Dropped(Drop.REPLAY_FAILED) from None
    finally:
        episode.close()
    if len(episode.turns) == fork or episode.outcome < splicer.goal(splicer.alpha):
        raise Dropped(Drop.NOT_SOLVED)
    opening, turns = episode.as_played()
    rows = training_rows(opening, turns[: fork + 1], [False] * fork + losses(turns[fork : fork + 1]))
    if not rows:
        raise Dropped(Drop.WITHOUT_LOSS)
    failure = {"bad_node": bad.id, "bad_reward": bad.turn.outcome, "judge": "expert", "replay": "verified"}
    splicer.add("correction", rows[0], fork=fork, good_reward=episode.outcome, guide="expert", **failure)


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
