import asyncio

from agentr.concurrency import PriorityGate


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
