"""Search returns to earlier states. Does an episode that goes on from there end as the unbroken one did?"""

import json
from collections.abc import Sequence
from contextlib import closing

from agentr.chat.turns import Turn
from agentr.commands.check.findings import Findings
from agentr.commands.check.transcripts import Script
from agentr.config import Search
from agentr.envs.contract import Hooks
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.tools import ToolEnv
from agentr.envs.tools.grammar import read_action
from agentr.errors import ReplayMismatch

_STATE_CHANGING_TOOL = (
    "Mark only tools that read. For one that changes anything, remove the mark, and set repeatable = False on the "
    "environment or define snapshot() and restore()."
)


async def check_restoring(pool: EnvPool, scripts: Sequence[Script], findings: Findings) -> None:
    """Play each script whole, go back into it, and report the first that then ends otherwise."""
    check, snapshots = f"{pool.name} replay", pool.offers(Hooks.snapshot)
    marked: set[str] = set()
    earned = ended = False
    for script in scripts:
        with closing(await Episode.start(pool, script.task, script.seed)) as whole:
            for action in script.actions:
                if (await whole.act(action)).done:
                    break
        tools = _tools_not_run(pool, whole.turns)
        marked |= tools
        earned |= whole.outcome > 0
        ended |= whole.done
        if pool.repeatable and not (tools or snapshots):
            continue
        found = await _difference(whole)
        if not found:
            continue
        if snapshots:
            remedy = "Let snapshot() return all that step() changes, and let restore() set all of it."
            findings.problem(check, f"After restore(), {found}.", remedy)
        elif tools:
            problem = f"A replay does not run {_listed(tools)}, which is marked repeatable=False. After one, {found}."
            findings.problem(check, problem, _STATE_CHANGING_TOOL)
        else:
            findings.notes.append(f"After a replay of {pool.name}, {found}. Such noise blurs the search's values.")
        return
    if marked and not earned and not snapshots:
        findings.notes.append(
            f"No episode that was tried earned a reward, so it is unknown whether the reward needs {_listed(marked)} "
            "to run, which a replay does not do. Add demonstration(), or pass --model."
        )
    if not (ended or pool.repeatable):
        findings.notes.append(f"No episode of {pool.name} that was tried came to its end, so no reward was checked.")


def note_side_effects(pool: EnvPool, search: Search, findings: Findings) -> None:
    episodes = search.simulations * search.width * search.rollouts
    how = "from a snapshot" if pool.offers(Hooks.snapshot) else "from the start"
    findings.notes.append(
        f"Search repeats the side effects of {pool.name}'s tools. For each task it plays up to {episodes:,} episodes "
        f"{how}, each of up to {search.depth} turns, and splicing plays one more for each row that it tries. Use test "
        "data, of which each episode has its own."
    )


async def _difference(whole: Episode) -> str | None:
    """Go back to the last step and to the middle, play on as before, and describe the first difference."""
    turns, place = whole.turns, f"on task {whole.task!r}"

    def same(stored: Turn, played: Turn) -> bool:
        same_words = played.observation == stored.observation or not whole.pool.repeatable
        return same_words and (played.outcome, played.done, played.valid) == (stored.outcome, stored.done, stored.valid)

    if not turns:
        return None
    for kept in sorted({len(turns) - 1, len(turns) // 2}, reverse=True):
        lost = f"{place}, the steps before step {kept + 1} no longer give what they gave"
        try:
            replay = await whole.at(turns[:kept]).replay(turns[kept:], same=same)
        except ReplayMismatch:
            return lost
        if replay.diverged:
            return lost
        if replay.differs:
            number = kept + len(replay.turns)
            stored, played = turns[number - 1], replay.turns[-1]
            if played.outcome != stored.outcome:
                return f"{place}, step {number} has the outcome {played.outcome:g} in place of {stored.outcome:g}"
            return f"{place}, step {number} gives {played.observation[:80]!r}, not {stored.observation[:80]!r}"
    return None


def _tools_not_run(pool: EnvPool, turns: Sequence[Turn]) -> set[str]:
    """Name the tools whose results a replay takes from the record."""
    names: set[str] = set()
    if not issubclass(pool.spec.cls, ToolEnv):
        return names
    for turn in turns:
        _, calls = read_action(turn.action or "")
        if turn.recorded and isinstance(calls, list):
            records = json.loads(turn.recorded) if len(calls) > 1 else [turn.recorded]
            names.update(call.name for call, record in zip(calls, records, strict=False) if record)
    return names


def _listed(tools: set[str]) -> str:
    return f"the tool {' or '.join(sorted(tools))}"
