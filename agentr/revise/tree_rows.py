"""All the rows of one searched tree. Every pair ends as a revision or under a reason in `dropped`."""

from agentr.concurrency import gather
from agentr.envs.contract import Hooks
from agentr.revise.blame import Cut, choose_cut
from agentr.revise.cut_queue import CutQueue, PairCut
from agentr.revise.drops import Drop, Dropped
from agentr.revise.evidence import ValueJudge
from agentr.revise.grafts import add_grafts
from agentr.revise.guidance import Guide
from agentr.revise.guided_rows import add_guided_rows
from agentr.revise.hindsight import add_hindsight_rows
from agentr.revise.judges import Judge
from agentr.revise.measured import MeasuredJudge
from agentr.revise.measured_rows import MeasuredRows
from agentr.revise.pairs import Pair, find_pairs, good_leaves
from agentr.revise.patterns import Patterns
from agentr.revise.replay import Repair
from agentr.revise.rows import losses
from agentr.revise.splicer import Spliced, Splicer, TreeRows
from agentr.revise.verdict_rows import labelled_steps, verdict_row
from agentr.search.tree import Node


async def tree_rows(
    splicer: Splicer,
    judge: Judge,
    *,
    repair: Repair | None = None,
    guide: Guide | None = None,
    patterns: Patterns | None = None,
) -> TreeRows:
    """Make the revisions, good rows, verdict rows and preference pairs of the splicer's tree."""
    tree, rows = splicer.tree, splicer.rows
    values = ValueJudge(tree, splicer.settings)
    rows.counts["unfinished_paths"] = sum(not (node.children or node.finished) for node in tree.nodes)
    if isinstance(judge, MeasuredJudge):
        await MeasuredRows(splicer, judge, repair).add()
        splicer.blamed.update(filter(judge.is_doubtful, tree.nodes[1:] if splicer.settings.verdict_rows else ()))
        if splicer.start and splicer.start.pool.offers(Hooks.reached_tasks):
            if patterns:
                await add_grafts(splicer, splicer.start, patterns)
            await add_hindsight_rows(splicer, splicer.start)
    else:
        await _add_judged_rows(splicer, judge, values, repair)
    await _add_verdicts(splicer)
    if guide and not good_leaves(tree, splicer.alpha):
        await add_guided_rows(splicer, guide, values)
    return rows


async def _add_judged_rows(splicer: Splicer, judge: Judge, values: ValueJudge, repair: Repair | None) -> None:
    """Follow the paper: pair each bad path with a good one, and let the judge read the steps after the fork."""

    async def loss_of(end: Node) -> list[bool]:
        return _path_losses(splicer, end.path(), values)

    pairs = find_pairs(splicer.tree, splicer.alpha, splicer.settings.beta, splicer.seed)
    splicer.rows.counts["pairs"] = len(pairs)
    revisions = await _revisions(splicer, pairs, judge, values, repair)
    splicer.blamed.update(error for spliced in revisions for error in spliced.cut.errors)
    splicer.blamed.update(node for node in splicer.tree.nodes if node.turn.valid and values.failed(node))
    for spliced in revisions:
        with splicer.rows.counting_drops():
            splicer.add_revision(spliced, splicer.settings.judge)
    await splicer.add_good_paths(good_leaves(splicer.tree, splicer.alpha), loss_of)
    await _add_preferences(splicer, pairs, values)


async def _revisions(
    splicer: Splicer, pairs: list[Pair], judge: Judge, values: Judge, repair: Repair | None
) -> list[Spliced]:
    """Judge and replay by turns, so that a cut that fails its replay leaves its place to another."""

    async def cut_of(pair: Pair) -> Cut:
        branch, replays = pair.bad.path()[pair.fork :], splicer.start is not None
        return await choose_cut(branch, judge, values, splicer.settings, splicer.seed, must_go_on=replays)

    async def revise(chosen: PairCut) -> Spliced | None:
        with splicer.rows.counting_drops():
            return await splicer.splice(chosen.pair, chosen.cut, repair)
        return None

    queue = CutQueue(pairs, cut_of, splicer.settings, splicer.rows.dropped)
    revisions: list[Spliced] = []
    while wave := await queue.take([spliced.cut for spliced in revisions]):
        revisions += filter(None, await gather(map(revise, wave)))
    splicer.rows.dropped[Drop.OVER_CAP] += queue.left
    return revisions


def _path_losses(splicer: Splicer, path: list[Node], values: ValueJudge) -> list[bool]:
    errors = {index for index, node in enumerate(path) if node in splicer.blamed or values.against(node)}
    deserved = losses([node.turn for node in path], errors)
    return [loss and node not in splicer.blamed for node, loss in zip(path, deserved, strict=True)]


async def _add_verdicts(splicer: Splicer) -> None:
    steps = labelled_steps(splicer.tree, splicer.settings, splicer.alpha, splicer.iteration, splicer.blamed)
    for node, verdict in steps:
        with splicer.rows.counting_drops("verdict_"):
            splicer.add("verdict", verdict_row(await splicer.real_path(node), verdict))


async def _add_preferences(splicer: Splicer, pairs: list[Pair], values: ValueJudge) -> None:
    """Add one for each two siblings, where the chosen step deserves loss and did better on average."""
    for pair in {(pair.good_start, pair.bad_start): pair for pair in pairs}.values():
        chosen, rejected = pair.good_start, pair.bad_start
        better = chosen.value > rejected.value or not rejected.turn.valid
        with splicer.rows.counting_drops("preference_"):
            if not (better and _path_losses(splicer, chosen.path(), values)[-1]):
                raise Dropped(Drop.UNCLEAR)
            await splicer.add_preference(pair)
