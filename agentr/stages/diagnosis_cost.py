"""What a diagnosis will cost, and the stop at its budget."""

import asyncio
import logging
from collections.abc import Sequence

from agentr.config import Budget
from agentr.diagnosis.replaying import most_requests, usual_requests
from agentr.errors import BudgetSpent
from agentr.runtime.budget import metering
from agentr.stages.diagnose import Diagnoser
from agentr.store.run import Run
from agentr.trajectory import Trajectory
from agentr.wording import amount

log = logging.getLogger(__name__)


def stated_cost(diagnoser: Diagnoser, budget: Budget) -> str:
    sentences = []
    if diagnoser.unplayed:
        sentences.append(
            f"This plays {amount(len(diagnoser.unplayed), 'task')} once, and replays each failure. One of 10 steps "
            f"takes about {usual_requests(10)} more requests, and seldom over {most_requests(10)}."
        )
    if diagnoser.unexplained:
        sentences.append(_replay_cost(diagnoser.unexplained))
    sentences.append("Tools really run again.")
    caps = (budget.tokens and f"{budget.tokens:,} tokens", budget.minutes and f"{budget.minutes:g} minutes")
    cap = " or ".join(each for each in caps if each)
    sentences.append(f"It stops after {cap}." if cap else "To cap the cost, add --set budget.tokens=N.")
    return " ".join(sentences)


def _replay_cost(failures: Sequence[Trajectory]) -> str:
    steps = [len(episode.turns) for episode in failures]
    usual, most = sum(map(usual_requests, steps)), sum(map(most_requests, steps))
    return f"Replaying {amount(len(steps), 'failure')} takes about {usual:,} requests, and seldom over {most:,}."


async def within_budget(diagnoser: Diagnoser, budget: Budget, work: Run) -> str:
    """Play and replay. Returns why the budget stopped that, if it did."""
    deadline = asyncio.timeout(budget.minutes and 60 * budget.minutes)
    try:
        with metering(budget, work):
            async with deadline:
                if diagnoser.unplayed:
                    await diagnoser.play()
                    if diagnoser.unexplained:
                        log.info("%s", _replay_cost(diagnoser.unexplained))
                await diagnoser.replay()
    except BudgetSpent as spent:
        return str(spent)
    except TimeoutError:
        if not deadline.expired():
            raise
        return f"Stopped after {budget.minutes:g} minutes, as budget.minutes says. Run the same command to carry on."
    return ""
