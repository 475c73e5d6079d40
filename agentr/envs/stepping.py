"""One call of an instance on an episode's behalf, with what it returns checked."""

from agentr.chat.grammar import Grammar
from agentr.chat.messages import Conversation
from agentr.chat.replies import Reply
from agentr.envs.contract import Played, checked_measures, checked_observation, checked_played, checked_step
from agentr.envs.instance import Instance
from agentr.envs.pool import EnvPool
from agentr.errors import EnvironmentFault, ReplayMismatch, RewardFault

ATTEMPTS = 2  # after a fault, one more try on a new instance


async def reset(pool: EnvPool, instance: Instance, task: str, seed: int) -> tuple[Conversation, Grammar]:
    """Instructions and tools are read after the reset, since they may differ by task."""
    pool.counts["env_resets"] += 1
    first = checked_observation(await instance.call("reset", task, seed), "reset")
    instance.task = (task, seed)
    grammar = pool.grammar_of(instance.env)
    return grammar.opening(pool.instructions_of(instance.env), first), grammar


async def play(pool: EnvPool, instance: Instance, reply: Reply, recorded: str) -> Played:
    pool.counts["env_steps"] += 1
    pool.counts["tool_runs"] += len(reply.calls)
    if instance.has("step_message"):
        return checked_played(await instance.call("step_message", reply, recorded))
    if instance.has("step_reply"):
        return checked_played(await instance.call("step_reply", reply.action, reply.whole, recorded))
    return Played(checked_step(await instance.call("step", reply.action)))


async def measures_of(instance: Instance) -> dict[str, float]:
    return checked_measures(await instance.call("measures")) if instance.has("measures") else {}


async def give_up_or_retry(pool: EnvPool, instance: Instance, error: BaseException, attempt: int) -> None:
    await pool.discard(instance)
    if (
        attempt == ATTEMPTS
        or not isinstance(error, EnvironmentFault)
        or isinstance(error, ReplayMismatch | RewardFault)
    ):
        raise error
    pool.counts["env_retries"] += 1


def mismatch(env: str, task: str, place: str, stored: object, replayed: object) -> ReplayMismatch:
    before, after = repr(stored), repr(replayed)
    shared = next((i for i, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), 0)
    window = slice(max(0, shared - 40), shared + 80)
    return ReplayMismatch(
        f"{env} is not repeatable: on task {task!r}, {place} gave {before[window]} and on replay {after[window]}. "
        "Draw all chance from the seed given to reset(), and sort sets before use. If it reads a clock or is given "
        "new ids, set repeatable = False on its class."
    )
