"""One call of an instance on an episode's behalf, with what it returns checked."""

from os.path import commonprefix

from agentr.chat.failures import hints_at_failure
from agentr.chat.grammar import Grammar
from agentr.chat.messages import Conversation
from agentr.chat.replies import Reply
from agentr.chat.turns import Turn
from agentr.envs.contract import (
    Environment,
    Hooks,
    Played,
    checked_measures,
    checked_observation,
    checked_played,
    checked_step,
)
from agentr.envs.instance import Instance
from agentr.envs.pool import EnvPool
from agentr.envs.traits import grammar_of, instructions_of
from agentr.errors import EnvironmentFault, ReplayMismatch, RewardFault

ATTEMPTS = 2  # after a fault, one more try on a new instance


async def reset(pool: EnvPool, instance: Instance, task: str, seed: int) -> tuple[Conversation, Grammar]:
    """Reset the instance, and then read its instructions and grammar, which may differ by task."""
    pool.counts["env_resets"] += 1
    first = checked_observation(await instance.call(Environment.reset, task, seed), "reset")
    instance.task = (task, seed)
    grammar = grammar_of(pool.name, instance.env, pool.traits.reflection_action)
    return grammar.opening(instructions_of(pool.name, instance.env), first), grammar


async def play(pool: EnvPool, instance: Instance, reply: Reply, recorded: str) -> Played:
    pool.counts["env_steps"] += 1
    pool.counts["tool_runs"] += len(reply.calls)
    if instance.has(Hooks.step_message):
        return checked_played(await instance.call(Hooks.step_message, reply, recorded))
    action = reply.action or ""
    if instance.has(Hooks.step_reply):
        return checked_played(await instance.call(Hooks.step_reply, action, reply.whole, recorded))
    return Played(checked_step(await instance.call(Environment.step, action)))


def turn_of(grammar: Grammar, reply: Reply, played: Played, outcome: float, *, reflection: bool = False) -> Turn:
    action = reply.action
    return Turn(
        reply.text,
        action,
        *played.step,
        reflection=reflection,
        outcome=outcome,
        from_tool=action is not None and not reply.calls and grammar.calls_tool(action),
        recorded=played.recorded,
        reasoning=reply.reasoning,
        calls=reply.calls,
        results=played.results,
        prompt=played.prompt,
        usage=reply.usage,
        reason=played.reason,
    )


def went_wrong(pool: EnvPool, turn: Turn) -> bool:
    """Whether a step failed, to compare two plays. An agent's program seldom says so but by a result's wording."""
    if not turn.valid or not pool.spec.traits.starts_programs:
        return not turn.valid
    return any(map(hints_at_failure, turn.results or (turn.observation,)))


async def measures_of(instance: Instance) -> dict[str, float]:
    return checked_measures(await instance.call(Hooks.measures)) if instance.has(Hooks.measures) else {}


async def give_up_or_retry(pool: EnvPool, instance: Instance, error: BaseException, attempt: int) -> None:
    """Discard the instance, and raise `error` unless another attempt may help."""
    await pool.discard(instance)
    may_pass = isinstance(error, EnvironmentFault) and not isinstance(error, ReplayMismatch | RewardFault)
    if attempt == ATTEMPTS or not may_pass:
        raise error
    pool.counts["env_retries"] += 1


def first_difference(stored: object, replayed: object) -> str:
    """Quote both values around the place where they first differ."""
    before, after = repr(stored), repr(replayed)
    shared = len(commonprefix([before, after]))  # noqa: RUF071  (these are no paths)
    window = slice(max(0, shared - 40), shared + 80)
    return f"{before[window]} and on replay {after[window]}"


def mismatch(env: str, task: str, place: str, stored: object, replayed: object) -> ReplayMismatch:
    return ReplayMismatch(
        f"{env} is not repeatable: on task {task!r}, {place} gave {first_difference(stored, replayed)}. "
        "Draw all chance from the seed given to reset(), and sort sets before use. If it reads a clock or is given "
        "new ids, set repeatable = False on its class."
    )
