"""Find out whether a task's reward is noisy, by playing stored paths again. No model is asked.

A tree keeps one outcome for each path. If that was chance, every later rollout of the path would repeat it, and a right
step could look wrong beyond all doubt.
"""

from itertools import cycle, islice

from agentr.chat.turns import Turn
from agentr.concurrency import gather
from agentr.envs.episode import Episode
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed

_FIRST_REPLAYS = 12  # if all of these agree, the reward is taken to be exact
_FEW_PATHS = 4  # so few may all have had one outcome by chance
_REPLAYS_OF_A_PATH = 7
_MOST_REPLAYS = 200


async def measure_noise(tree: Tree, start: Episode) -> None:
    """Replay a few paths. If any outcome differs, replay every path several times, now and on later calls."""
    ends = sorted((node for node in tree.nodes if node.finished), key=lambda end: -end.visits)
    mixed = len({end.turn.outcome for end in ends}) > 1
    if not (mixed or 1 < len(ends) <= _FEW_PATHS):
        return
    if not any(end.replayed for end in ends):
        await _replay(tree, start, ends[:1])
    replays = sum(len(end.replayed) for end in ends)
    if not replays:  # what the actor sees is chance too
        return
    first = list(islice(cycle(ends), replays, _FIRST_REPLAYS if mixed else len(ends)))
    await _replay(tree, start, first or [end for end in ends if not end.replayed and _has_a_rival(end)])
    if any(outcome != end.turn.outcome for end in ends for outcome in end.replayed):
        room = _MOST_REPLAYS - sum(len(end.replayed) for end in ends)
        wanted = [end for end in ends for _ in range(_REPLAYS_OF_A_PATH - len(end.replayed))]
        await _replay(tree, start, wanted[: max(0, room)])


def _has_a_rival(end: Node) -> bool:
    """Tell whether a sibling ended otherwise. One of the two will be blamed on the strength of its outcome alone."""
    assert end.parent is not None
    return any(other.finished and other.turn.outcome != end.turn.outcome for other in end.parent.children)


async def _replay(tree: Tree, start: Episode, ends: list[Node]) -> None:
    seeds = (derive_seed(tree.seed, "again", len(tree.nodes), len(end.replayed), n) for n, end in enumerate(ends))
    outcomes = await gather(_outcome(tree, start, end, seed) for end, seed in zip(ends, seeds, strict=True))
    for end, outcome in zip(ends, outcomes, strict=True):
        if outcome is not None:
            end.replayed = (*end.replayed, outcome)


async def _outcome(tree: Tree, start: Episode, end: Node, seed: int) -> float | None:
    """Play the path again, under `seed` if that opens the same. None unless the actor would have seen the same."""
    episode = await Episode.start(start.pool, start.task, seed)
    if episode.opening != tree.opening:
        episode.close()
        episode = start.at([])
    replay = await episode.replay([*start.turns, *end.turns()], same=_looks_the_same)
    return None if replay.differs or replay.diverged else episode.outcome


def _looks_the_same(stored: Turn, played: Turn) -> bool:
    return stored.done == played.done and (stored.done or stored.observation == played.observation)
