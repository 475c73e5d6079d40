"""Search only where that pays: play a task a few times, and then test the steps that may have cost an outcome.

Each function here decides from the tree alone, so a search goes on from a checkpoint as it would have unbroken.
"""

from collections.abc import Iterator
from operator import itemgetter

from agentr.config import Search
from agentr.search.estimates import LEAST_DROP, Estimates, compare_rollouts, confirms, reward_noise
from agentr.search.mcts import back_up, uct
from agentr.search.reward_noise import measure_noise
from agentr.search.rollouts import Frontier, Rollouts
from agentr.search.suspects import Suspect, Suspects
from agentr.search.tree import Comparison, Node, Tree

PLAYS_OF_A_FAILING_TASK = 3  # times the first plays: a habitual error leaves few successes
_ENOUGH_ERRORS = 3
_MOST_ROLLOUTS = 20  # on each side of a trial
_DRAWS_FOR_ANOTHER_REPLY = 48  # if so many in a row repeat the step, the actor has no other reply there
_HOPELESS = 0.5  # standard errors for each look after the first: a trial that falls behind this ends


async def simulate(rollouts: Rollouts, *, guided: bool = False) -> bool:
    """Spend one simulation where it tells most. False if there is nothing left to learn from this task.

    If the run is `guided`, a task that the first plays do not solve is left to its guide.
    """
    tree, settings = rollouts.tree, rollouts.settings
    if tree.root.ending or tree.simulations >= settings.simulations:
        return False
    estimates = Estimates(tree)
    best, worst = estimates.best.get(tree.root, 0.0), estimates.worst.get(tree.root, 0.0)
    if best - worst >= LEAST_DROP:
        suspect = _select(tree, estimates, settings.exploration)
        if suspect:
            await examine(rollouts, suspect)
        return suspect is not None
    if worst > 1 - LEAST_DROP or tree.simulations >= (1 if guided else PLAYS_OF_A_FAILING_TASK):
        return False
    await play_from(rollouts, tree.root, first_plays(settings))
    return True


def first_plays(settings: Search) -> int:
    return max(settings.rollouts, settings.width)


async def examine(rollouts: Rollouts, suspect: Suspect) -> None:
    """Test the suspected step, or measure the node that narrows the search for it."""
    if suspect.narrowed:
        suspect.node.trial = await _trial(rollouts, suspect.node)
    else:
        await play_from(rollouts, suspect.node, rollouts.settings.width)


async def play_from(rollouts: Rollouts, node: Node, count: int) -> None:
    with rollouts.simulation():
        ends = await rollouts.roll_out([rollouts.at(node, count)])
        await measure_noise(rollouts.tree, rollouts.start)
        back_up(ends)


def _select(tree: Tree, estimates: Estimates, exploration: float) -> Suspect | None:
    """Choose what to examine. Unexplained failures come first, then the likeliest error, then UCT's choice."""
    if sum(confirms(node.trial) for node in tree.nodes) >= _ENOUGH_ERRORS:
        return None
    ranked, suspects = [], Suspects(tree, estimates)
    for end in _failures(tree, estimates, exploration):
        suspect, explained = _worth_examining(suspects.on(end)), suspects.is_explained(end)
        if suspect and (suspect.narrowed or not explained):  # an earlier step may have been harmful too
            ranked.append(((explained, -suspect.likelihood), suspect))
    return min(ranked, key=itemgetter(0))[1] if ranked else None


def _failures(tree: Tree, estimates: Estimates, exploration: float) -> Iterator[Node]:
    """Yield the last step of each failed path, in the order in which a walk by UCT meets them."""
    waiting = [tree.root]
    while waiting:
        node = waiting.pop()
        scores = {step: uct(step.value, step.visits, node.visits, exploration) for step in estimates.steps_from(node)}
        waiting += sorted(scores, key=lambda step: (scores[step], -step.id))
        if node.finished and estimates.chance[node] <= estimates.best[tree.root] - LEAST_DROP:
            yield node


def _worth_examining(suspect: Suspect | None) -> Suspect | None:
    """A refused step is never trained, and is blamed without a trial."""
    if suspect and suspect.narrowed and not suspect.node.turn.valid:
        return None
    return suspect


async def _trial(rollouts: Rollouts, step: Node) -> Comparison:
    """Hold a step against the actor's other replies, on new rollouts alone, until the answer is clear."""
    size, ends = rollouts.settings.width, list[Frontier]()
    trial = Comparison(0.0, 0.0, 0, 0.0)
    with rollouts.simulation():
        for look in range(max(1, _MOST_ROLLOUTS // size)):
            others = await _draw_others(rollouts, step, size)
            if not others:
                break
            ends += await rollouts.roll_out([*others, rollouts.at(step, size)])
            await measure_noise(rollouts.tree, rollouts.start)
            played = [end.node for end in ends for _ in range(end.rollouts)]
            after = [end for end in played if step in end.lineage()]
            before = [end for end in played if step not in end.lineage()]
            if not (before and after):
                break
            trial = compare_rollouts(before, after, reward_noise(rollouts.tree))
            both_failed = not look and not (trial.before or trial.after)  # which says nothing yet
            if confirms(trial) or (trial.z <= _HOPELESS * look and not both_failed):
                break
        back_up(ends)
    return trial


async def _draw_others(rollouts: Rollouts, step: Node, wanted: int) -> list[Frontier]:
    """Draw replies at the step's state until `wanted` of them differ from it."""
    assert step.parent is not None
    found: dict[Node, int] = {}
    repeats = 0
    while sum(found.values()) < wanted and repeats < _DRAWS_FOR_ANOTHER_REPLY:
        count = max(wanted - sum(found.values()), min(repeats, 2 * wanted))
        drawn = await rollouts.advance([rollouts.at(step.parent, count)])
        if not drawn:
            break
        others = [frontier for frontier in drawn if frontier.node is not step]
        repeats = 0 if others else repeats + count
        for frontier in drawn:
            frontier.episode.close()
        for frontier in others:
            found[frontier.node] = found.get(frontier.node, 0) + frontier.rollouts
    return [rollouts.at(node, count) for node, count in found.items()]
