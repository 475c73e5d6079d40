import asyncio
import gc

import pytest

from agentr.concurrency import PriorityGate, for_each, gather


def test_the_lowest_rank_enters_first():
    async def run():
        gate, order = PriorityGate(1), []

        async def visit(rank):
            await gate.enter(rank)
            order.append(rank)
            await asyncio.sleep(0)
            gate.leave()

        await asyncio.gather(*map(visit, [5, 3, 9, 1]))
        return order

    assert asyncio.run(run()) == [5, 1, 3, 9]


def test_the_last_tasks_of_a_stage_share_a_rank_and_the_next_stage_comes_after():
    gate = PriorityGate(8)
    gate.expect(10)
    first = [gate.next_rank() for _ in range(10)]
    assert first[:6] == sorted(set(first[:6])) and len(set(first[5:])) == 1
    gate.expect(3)
    second = {gate.next_rank() for _ in range(3)}
    assert len(second) == 1 and min(second) > first[-1]


def test_a_cancelled_gather_lets_every_task_clear_up():
    cleared = []

    async def work(seconds):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(seconds)
            cleared.append(seconds)

    async def run():
        task = asyncio.create_task(gather([work(0), gather([work(0.01), work(0.02)])]))
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(run())
    assert cleared == [0, 0.01, 0.02]


@pytest.mark.parametrize(("given", "raised"), [(700, True), (0, False), (50_000, False)])
def test_a_stage_collects_garbage_less_often_and_leaves_the_users_setting_even_if_it_fails(given, raised):
    before, seen = gc.get_threshold(), []

    async def work(item):
        seen.append(gc.get_threshold()[0])
        raise KeyError(item)

    gc.set_threshold(given, 10, 10)
    try:
        with pytest.raises(KeyError):
            asyncio.run(for_each([1], work, seen.append, 1))
        assert gc.get_threshold() == (given, 10, 10)
    finally:
        gc.set_threshold(*before)
    assert seen[0] > given if raised else seen == [given]
