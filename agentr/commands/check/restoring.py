"""Search returns to earlier states. Does an episode that goes on from there end as the unbroken one did?"""

import json
from collections.abc import Sequence

from agentr.chat.turns import Turn
from agentr.commands.check.findings import Findings
from agentr.commands.check.transcripts import Script
from agentr.config import Settings
from agentr.envs.contract import Hooks
from agentr.envs.episode import Episode
from agentr.envs.plays import Diverged
from agentr.envs.pool import EnvPool
from agentr.envs.tools import ToolEnv
from agentr.envs.tools.grammar import read_action
from agentr.errors import ReplayMismatch

_STATE_CHANGING_TOOL = (
    "Mark only tools that read. For one that changes anything, remove the mark, and set repeatable = False on the "
    "environment or define snapshot() and restore()."
)


async def check_restoring(pool: EnvPool, scripts: Sequence[Script], findings: Findings) -> None:
    check, marked, earned, ended = f"{pool.name} replay", set[str](), False, False
    for script in scripts:
        whole = await Episode.start(pool, script.task, script.seed)
        try:
            for action in script.actions:
                if (await whole.act(action)).done:
                    break
        finally:
            whole.close()
        tools = _tools_not_run(pool, whole.turns)
        marked, earned, ended = marked | tools, earned or whole.outcome > 0, ended or whole.done
        if not (whole.turns and (tools or pool.offers(Hooks.snapshot) or not pool.repeatable)):
            continue
        if not (found := await _difference(whole)):
            continue
        if pool.offers(Hooks.snapshot):
            remedy = "Let snapshot() return all that step() changes, and let restore() set all of it."
            findings.problem(check, f"After restore(), {found}.", remedy)
        elif tools:
            problem = f"A replay does not run {_listed(tools)}, which is marked repeatable=False. After one, {found}."
            findings.problem(check, problem, _STATE_CHANGING_TOOL)
        else:
            findings.notes.append(f"After a replay of {pool.name}, {found}. Such noise blurs the search's values.")
        return
    if marked and not earned and not pool.offers(Hooks.snapshot):
        findings.notes.append(
            f"No episode that was tried earned a reward, so it is unknown whether the reward needs {_listed(marked)} "
            "to run, which a replay does not do. Add demonstration(), or pass --model."
        )
    if not (ended or pool.repeatable):
        findings.notes.append(f"No episode of {pool.name} that was tried came to its end, so no reward was checked.")


def note_side_effects(pool: EnvPool, settings: Settings, findings: Findings) -> None:
    search = settings.search
    episodes = search.simulations * search.width * search.rollouts
    how = "from a snapshot" if pool.offers(Hooks.snapshot) else "from the start"
    findings.notes.append(
        f"Search repeats the side effects of {pool.name}'s tools. For each task it plays up to {episodes:,} episodes "
        f"{how}, each of up to {search.depth} turns, and splicing plays one more for each row that it tries. Use test "
        "data, of which each episode has its own."
    )


async def _difference(whole: Episode) -> str | None:
    turns, place = whole.turns, f"on task {whole.task!r}"
    for kept in sorted({len(turns) - 1, len(turns) // 2}, reverse=True):
        episode = whole.at(turns[:kept])
        try:
            for number, turn in enumerate(turns[kept:], kept + 1):
                again = await episode.take(turn.as_reply(), turn.recorded, stored_observation=turn.observation)
                if again.outcome != turn.outcome:
                    return f"{place}, step {number} has the outcome {again.outcome:g} in place of {turn.outcome:g}"
                same_words = again.observation == turn.observation or not whole.pool.repeatable
                if not same_words or (again.done, again.valid) != (turn.done, turn.valid):
                    return f"{place}, step {number} gives {again.observation[:80]!r}, not {turn.observation[:80]!r}"
        except (ReplayMismatch, Diverged):
            return f"{place}, the steps before step {kept + 1} no longer give what they gave"
        finally:
            episode.close()
    return None


def _tools_not_run(pool: EnvPool, turns: Sequence[Turn]) -> set[str]:
    """Those whose results a replay takes from the record."""
    names: set[str] = set()
    for turn in turns if issubclass(pool.spec.cls, ToolEnv) else ():
        if turn.recorded and isinstance(calls := read_action(turn.action or "")[1], list):
            records = json.loads(turn.recorded) if len(calls) > 1 else [turn.recorded]
            names.update(call.name for call, record in zip(calls, records, strict=False) if record)
    return names


def _listed(tools: set[str]) -> str:
    return f"the tool {' or '.join(sorted(tools))}"
