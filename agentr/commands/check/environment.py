"""Is an environment repeatable, are its rewards in range, and are its test tasks really held out?

These checks need no model:

- Episodes are played twice, interleaved in pairs, and in new processes that hash strings differently. Use of the global
  random generator is named. With snapshots or an unrepeatable tool, an episode that is returned to must end as the
  unbroken one did.
- A `reply_grammar` must read back the demonstrations and wrong actions that it has written.
- Every outcome must lie in its range.
- No id may be in both splits, and no test task may open and play like a training task. It compares as many as it can in
  5 s for each split, and says how many.

The actions tried come from the pilot trees, `demonstration()`, `wrong_actions()` and the instructions. A fault that
none of them reaches is not found.
"""

import random
import re
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from agentr.chat.grammar import DEFAULT_GRAMMAR, Grammar, read_reply, write_reply
from agentr.chat.messages import Call
from agentr.commands.check.findings import Findings
from agentr.commands.check.restoring import check_restoring, note_side_effects
from agentr.commands.check.transcripts import (
    Answers,
    Script,
    first_difference,
    opening_text,
    record,
    record_elsewhere,
)
from agentr.config import EnvironmentsSpec, Search
from agentr.envs.contract import Hooks
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.tools.grammar import ToolGrammar, answer_action, call_action
from agentr.errors import EnvironmentFault, ReplayMismatch, RewardFault
from agentr.seeds import derive_seed, digest, rng_for, shuffled
from agentr.wording import amount

_TASKS_TRIED = 3
_STEPS_TRIED = 12
_HASH_SEEDS = (1, 2, 3)
_SECONDS_FOR_A_CHECK = 5.0
_PLAIN_VALUES = {"integer": 1, "number": 1, "boolean": False, "array": [], "object": {}}
_OUR_OWN = ("agentr.envs.builtin.", "agentr.envs.adapters.")
OWN_GENERATOR = "Make a generator of your own in reset(), self.rng = random.Random(seed), and draw from it alone."


def report_fault(findings: Findings, name: str, fault: EnvironmentFault) -> None:
    if isinstance(fault, RewardFault):
        findings.problem(f"{name} rewards", str(fault), "Set reward_range = (low, high), or define outcome().")
    elif isinstance(fault, ReplayMismatch):
        findings.problem(f"{name} replay", str(fault), OWN_GENERATOR)
    else:
        findings.problem(f"{name} faults", str(fault), "Answer a bad action with an observation, never an exception.")


def _guessed_actions(text: str) -> list[str]:
    """Find the actions that the instructions list or quote, for an environment that offers none."""
    listed = re.findall(r"(?:actions?|commands?)[^:\n]{0,20}:([^.\n]+)", text, re.IGNORECASE)
    pieces = [piece for line in listed for piece in re.split(r",|;|\bor\b", line)]
    pieces += re.findall(r"[`\"]([^`\"\n]{1,40})[`\"]", text)
    actions = [piece.strip(" `'\"") for piece in pieces]
    return list(filter(None, actions)) or ["look"]


def _guessed_calls(grammar: Grammar) -> list[str]:
    """Write a call of each tool, with a plain value for each required argument."""
    if not isinstance(grammar, ToolGrammar):
        return []
    calls = []
    for tool in (schema["function"] for schema in grammar.schemas):
        parameters = tool["parameters"]
        fields = {name: parameters.get("properties", {}).get(name) for name in parameters.get("required", [])}
        values = {name: _plain_value(field) for name, field in fields.items()}
        calls.append(call_action(Call(tool["name"], values)))
    return calls


def _plain_value(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return "test"
    return (schema.get("enum") or [_PLAIN_VALUES.get(str(schema.get("type")), "test")])[0]


def _global_generators() -> list[object]:
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is None:
        return [random.getstate()]
    _, keys, position, *_ = numpy_random.get_state()
    return [random.getstate(), keys.tobytes(), position]


class EnvironmentCheck:
    """`played` are scripts from the pilot trees, if there were any."""

    def __init__(
        self, pool: EnvPool, spec: EnvironmentsSpec, search: Search, findings: Findings, played: Sequence[Script]
    ) -> None:
        self.pool = pool
        self.name = pool.name
        self.spec = spec
        self.search = search
        self.findings = findings
        self.scripts = list(played)
        self._actions_read_back = 0

    async def run(self) -> None:
        train, test = await self.pool.tasks("train"), await self.pool.tasks("test")
        for split, tasks in (("train", train), ("test", test)):
            if not tasks:
                self.findings.problem(f"{self.name} splits", f"It has no {split} tasks.", "Return some from tasks().")
        for check in (self._repeatability, self._overlap):
            try:
                await check(train, test)
            except EnvironmentFault as fault:
                report_fault(self.findings, self.name, fault)
        count = self._actions_read_back
        if count:
            self.findings.pass_unless_failed(f"{self.name} grammar", f"{count} actions are written and read back")

    async def _scripts_for(self, task: str) -> list[Script]:
        episode = await Episode.start(self.pool, task, derive_seed("check", task))
        episode.close()
        solution = await episode.solution() if self.pool.offers(Hooks.demonstration) else []
        wrong = await episode.wrong_actions() if self.pool.offers(Hooks.wrong_actions) else []
        # Real tools have real effects, so they get no arguments that we made up.
        spares_tools = not self.pool.repeatable and isinstance(episode.grammar, ToolGrammar)
        known = solution + wrong
        if spares_tools and not known:
            known = [answer_action("Done.")]
        known = known or _guessed_calls(episode.grammar) or _guessed_actions(opening_text(episode))
        if episode.grammar is not DEFAULT_GRAMMAR:
            self._check_grammar(episode.grammar, solution + wrong)
        mixed = rng_for("check", task).choices(known, k=_STEPS_TRIED)
        in_order = solution or (known * _STEPS_TRIED)[: max(len(known), _STEPS_TRIED)]
        scripts = [Script(task, episode.seed, in_order)]
        if self.pool.repeatable:
            scripts.append(Script(task, episode.seed, mixed))
        return scripts

    def _check_grammar(self, grammar: Grammar, actions: list[str]) -> None:
        check = f"{self.name} grammar"
        for action in actions:
            written = write_reply(grammar, action).whole
            reply = read_reply(grammar, written)
            # An action may have several spellings, but a demonstration must be a reply that could have been sampled.
            same = reply.action == action or isinstance(grammar, ToolGrammar)
            if reply.empty or reply.trimmed or not same:
                problem = f"The action {action[:80]!r} is written as {written[:80]!r}, and read as {reply.action!r}."
                self.findings.problem(check, problem, "Make parse() find the action that write() was given.")
                return
        self._actions_read_back += len(actions)

    async def _repeatability(self, train: list[str], test: list[str]) -> None:
        findings, check = self.findings, f"{self.name} replay"
        for task in shuffled(train + test, "check")[:_TASKS_TRIED]:
            self.scripts += await self._scripts_for(task)
        if not self.scripts:
            return
        if not self.pool.repeatable:
            note_side_effects(self.pool, self.search, findings)
            await check_restoring(self.pool, self.scripts, findings)
            findings.pass_unless_failed(check, f"{len(self.scripts)} episodes were played, and then gone back into")
            return
        self.scripts = [script._replace(recorded=[]) for script in self.scripts]
        if self.pool.offers(Hooks.step_reply):  # an unrepeatable tool runs here, and may draw on what it likes
            for script in self.scripts:
                await record(self.pool, script)
        before = _global_generators()
        first = [(await record(self.pool, script))[0] for script in self.scripts]
        uses_global = _global_generators() != before
        again = [(await record(self.pool, script))[0] for script in self.scripts]
        if not uses_global:  # one that reseeds it alike each time leaves it where it was
            random.random()
            before = _global_generators()
            await record(self.pool, self.scripts[-1])
            uses_global = _global_generators() != before
        steps = sum(len(answers) - 1 for answers in first)
        findings.pass_unless_failed(f"{self.name} rewards", f"in range over {amount(steps, 'step')}")
        repeated, mixed = first_difference(self.scripts, first, again), await self._interleaved(first)
        if uses_global and (repeated or mixed or not self.pool.spec.cls.__module__.startswith(_OUR_OWN)):
            problem = "It uses the global random generator, which episodes in flight would share."
            if repeated or mixed:
                problem = f"It uses the global random generator: {repeated or mixed}."
            findings.problem(check, problem, OWN_GENERATOR)
        elif repeated:
            remedy = (
                "Let reset() clear all state, and draw chance from its seed alone: no clock, no unseeded generator."
            )
            if isinstance(self.pool.grammar, ToolGrammar):
                remedy += " Mark a tool that only reads such things: Tool(function, repeatable=False)."
            remedy += " If that cannot be done, set repeatable = False on the class."
            findings.problem(check, f"The same episode, played twice, differs: {repeated}.", remedy)
        elif mixed:
            remedy = "Keep all state on self, set in reset(): none on the class, in a module or in a shared file."
            findings.problem(check, f"Two interleaved episodes affect each other: {mixed}.", remedy)
        else:
            await self._other_processes(first)
        if not findings.failed(check):
            await check_restoring(self.pool, self.scripts, findings)
        findings.pass_unless_failed(
            check, f"{len(first)} episodes are the same again, interleaved and in a new process"
        )

    async def _interleaved(self, alone: list[Answers]) -> str | None:
        for index, script in enumerate(self.scripts):
            pair = [script, self.scripts[index - 2]]
            found = first_difference(pair, [alone[index], alone[index - 2]], await record(self.pool, *pair))
            if found:
                return found
        return None

    async def _other_processes(self, ours: list[Answers]) -> None:
        started = time.monotonic()
        for hash_seed in _HASH_SEEDS:
            theirs = await record_elsewhere(self.spec, self.name, self.scripts, hash_seed)
            found = first_difference(self.scripts, ours, theirs)
            if found:
                cause, remedy = "Something that it draws or reads when it starts", OWN_GENERATOR
                if theirs == await record_elsewhere(self.spec, self.name, self.scripts, hash_seed):
                    cause = "It iterates over a set, or calls hash(), whose order"
                    remedy = "Use sorted(...) on sets, and no hash()."
                self.findings.problem(f"{self.name} replay", f"{cause} differs in a second process: {found}.", remedy)
            if found or time.monotonic() - started > _SECONDS_FOR_A_CHECK:
                return

    async def _openings(self, tasks: list[str]) -> dict[str, list[str]]:
        """Group tasks by their first observation, for as many as the time allows."""
        found: dict[str, list[str]] = defaultdict(list)
        deadline = time.monotonic() + _SECONDS_FOR_A_CHECK
        for task in shuffled(tasks, "check"):
            found[digest(await record(self.pool, Script(task, 0, [])))].append(task)
            if time.monotonic() > deadline:
                break
        return found

    async def _overlap(self, train: list[str], test: list[str]) -> None:
        findings, check = self.findings, f"{self.name} splits"
        remedy = "Remove the overlap from one split, or the score will not be held out."
        both = sorted(set(train) & set(test))
        if both:
            findings.problem(check, f"{len(both)} task ids are in both train and test, such as {both[0]!r}.", remedy)
            return
        known, held_out = await self._openings(train), await self._openings(test)
        compared = [sum(map(len, openings.values())) for openings in (known, held_out)]
        deadline = time.monotonic() + _SECONDS_FOR_A_CHECK
        for opening in (opening for opening in held_out if opening in known):
            twin, task = known[opening][0], held_out[opening][0]
            if len(known[opening]) > max(2, compared[0] / 2) and not self.pool.offers(Hooks.demonstration):
                findings.notes.append(f"Most {self.name} tasks open alike, so their content was not compared.")
                return
            if time.monotonic() > deadline:
                findings.notes.append(f"Some {self.name} test tasks open like training tasks; not all were compared.")
                break
            # Alike at the start is not yet the same task: the two must also answer the same actions alike.
            scripts = await self._scripts_for(task)
            plays = [await record(self.pool, *(s._replace(task=name) for s in scripts)) for name in (task, twin)]
            if plays[0] == plays[1]:
                problem = f"The same task is in both splits: test task {task!r} plays just like train task {twin!r}."
                findings.problem(check, problem, remedy)
                break
        detail = (
            f"no task is in both ({compared[0]} of {len(train)} train and {compared[1]} of {len(test)} test compared)"
        )
        findings.pass_unless_failed(check, detail)
