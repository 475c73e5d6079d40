import asyncio
import random

import pytest

from agentr.config import Search
from agentr.envs.episode import Episode
from agentr.errors import BackendError, ContextOverflow, ReplayMismatch
from agentr.search.grow import grow_tree
from agentr.store.tree_checkpoint import TreeCheckpoint
from agentr.store.trees import save_tree
from tests.support import Scripted, actor_of, choosing, pool_of
from tests.worlds import Coin

PLAYER = choosing("take", "strike", "burn", "look", "jump", "wait", "")


def grow(folder, settings, *, calls=10**9, error=BackendError, kind=TreeCheckpoint, seconds=10**9):
    """The bytes of the tree, or None if the search was stopped after `calls`; and the calls made."""

    def player(request):
        if len(sampler.requests) > calls:
            raise error("stopped")
        if request.seed % 7 == 0 and len(request.messages) > 4:
            raise ContextOverflow("too long")
        return PLAYER(request)

    async def run():
        async with pool_of(Coin) as pool:
            start = await Episode.start(pool, "t", 0)
            checkpoint = kind(folder / "checkpoint.json", start.opening, seconds)
            return await grow_tree(actor_of(sampler, max_tokens=5), start, Search(**settings), 0, None, checkpoint)

    sampler = Scripted(player, jitter=True)
    try:
        save_tree(asyncio.run(run()), folder / "tree.json")
    except error:
        return None, calls
    return (folder / "tree.json").read_bytes(), len(sampler.requests)


class Killed(TreeCheckpoint):
    def stopped(self, tree, cause):
        """SIGKILL gives no notice."""


@pytest.mark.parametrize("stop", [{}, {"error": asyncio.CancelledError}, {"kind": Killed, "seconds": 0}])
@pytest.mark.parametrize(
    "settings",
    [
        {"simulations": 12, "depth": 5},
        {"simulations": 20, "depth": 4, "in_flight": 3},
        {"simulations": 200, "depth": 3},  # until it is exhausted
        {"simulations": 50, "depth": 6, "max_calls": 200},
        {"simulations": 50, "depth": 6, "max_tokens": 900, "in_flight": 2},
    ],
)
def test_a_search_that_is_stopped_again_and_again_ends_in_the_same_tree(settings, stop, tmp_path):
    settings, rng = settings | {"rollouts": 2}, random.Random(0)
    expected, calls = grow(tmp_path, settings)
    stops = 0
    while (tree := grow(tmp_path, settings, calls=rng.randrange(calls * 2 // 3), **stop)[0]) is None:
        stops += 1
        assert stops < 100, "it never gets further"
    assert tree == expected and stops > 0


def test_nothing_is_written_before_it_is_due_or_kept_of_an_unrepeatable_environment(tmp_path):
    settings = {"simulations": 6, "depth": 5}
    calls = grow(tmp_path, settings)[1]
    assert not (tmp_path / "checkpoint.json").exists()
    grow(tmp_path, settings, calls=calls - 1, error=ReplayMismatch, seconds=0)
    assert not (tmp_path / "checkpoint.json").exists()
