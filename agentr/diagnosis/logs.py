"""Findings for episodes that cannot be replayed. None is confirmed.

A failure is held against the successes of its task. They differ in much that does not matter, so a difference counts
only if successes seldom differ from each other in that tool. Without a success, a visible error is all there is.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from agentr.diagnosis.actions import ANSWER, Action, Keywords, actions_of, without_prose
from agentr.diagnosis.findings import Case, out_of_turns, plain_case, said
from agentr.diagnosis.kinds import argument_kind, differing_arguments, error_kind, has_failed, tool_of
from agentr.store.diagnosis import Cause
from agentr.trajectory import Trajectory
from agentr.types import Ending, Task

_MOST_SUCCESSES = 8  # of one task, that a failure is held against
_FEW_PAIRS = 2
_TELLING = 2.0  # how much more often failures than successes must show something
_ONLY_READS = re.compile(
    r"(get|list|search|find|read|look|view|show|fetch|query|describe|inspect|examine|think|calculate|inventory|ls|cat)"
    r"(?![a-z])"
)


class Step(NamedTuple):
    number: int
    action: Action


class Log:
    """An episode, with the calls of it that went through, by tool."""

    def __init__(self, episode: Trajectory) -> None:
        self.episode = episode
        self.calls: dict[str, list[Step]] = defaultdict(list)
        self.errors = {number: error_kind(turn) for number, turn in enumerate(episode.turns, 1) if has_failed(turn)}
        for number, turn in enumerate(episode.turns, 1):
            for action in actions_of(turn) if number not in self.errors else ():
                if action.tool != ANSWER:
                    self.calls[action.tool].append(Step(number, without_prose(action)))
        self.calls = dict(self.calls)

    def lacking_in(self, other: "Log", tool: str) -> list[Step]:
        theirs = [step.action for step in other.calls.get(tool, ())]
        return [step for step in self.calls.get(tool, ()) if step.action not in theirs]

    def differences(self, other: "Log") -> set[str]:
        tools = self.calls.keys() | other.calls.keys()
        return {tool for tool in tools if self.lacking_in(other, tool) or other.lacking_in(self, tool)}

    def only_spells_otherwise(self, other: "Log", tool: str) -> bool:
        """Tell whether the calls of a tool agree in every argument that both episodes give."""
        ours, theirs = self.lacking_in(other, tool), other.lacking_in(self, tool)
        if len(ours) != len(theirs):
            return False
        pairs = ((one.action, two.action) for one, two in zip(ours, theirs, strict=True))
        return not any(
            one.words != two.words or differing_arguments(one, two) & one.arguments.keys() & two.arguments.keys()
            for one, two in pairs
        )

    def unmended_errors(self) -> list[int]:
        """List the failed steps after which their tool never worked."""
        if not self.errors:
            return []
        last = {tool_of(turn): number for number, turn in enumerate(self.episode.turns, 1) if number not in self.errors}
        return [number for number in self.errors if last.get(tool_of(self.episode.turns[number - 1]), 0) < number]


def logged_cases(episodes: Sequence[Trajectory]) -> list[Case]:
    """Make a finding for each failure. An episode without a reward counts as one if an error in it was never mended."""
    reader = _Reader(episodes)
    failures = (
        log for log in reader.logs if log.episode.failed or (log.episode.outcome is None and log.unmended_errors())
    )
    return list(map(reader.case, failures))


class _Reader:
    def __init__(self, episodes: Sequence[Trajectory]) -> None:
        self.logs = list(map(Log, episodes))
        self._keywords = Keywords((episode.task, episode.turns) for episode in episodes)
        self._successes: dict[Task, list[Log]] = defaultdict(list)
        self._episodes: Counter[bool] = Counter()  # these two are by whether the episode failed
        self._errors: Counter[tuple[bool, str]] = Counter()
        for log in self.logs:
            solved = log.episode.outcome == 1
            self._episodes[not solved] += 1
            self._errors.update((not solved, kind) for kind in set(log.errors.values()))
            if solved and len(self._successes[log.episode.task]) < _MOST_SUCCESSES:
                self._successes[log.episode.task].append(log)
        self._shared: Counter[str] = Counter()  # pairs of successes of one task that use a tool
        self._varied: Counter[str] = Counter()  # and that differ in it
        for one, other in (pair for own in self._successes.values() for pair in pairwise(own)):
            self._shared.update(one.calls.keys() | other.calls.keys())
            self._varied.update(one.differences(other))

    def case(self, log: Log) -> Case:
        episode, successes = log.episode, self._successes.get(log.episode.task, [])
        parted = self._parting(log, successes)
        if parted:
            return parted
        error = next(self._telling_errors(log), None)
        if error:
            detail = episode.turns[error - 1].observation.strip()[:200]
            return _at_step(plain_case(episode, Cause.STEP, log.errors[error], detail), error)
        if episode.ending is Ending.TURNS:
            return plain_case(episode, Cause.TURN_LIMIT, *out_of_turns(episode.turns))
        if successes:
            detail = "It differs from a success only in what it says or looks up."
            case = plain_case(episode, Cause.UNCLEAR, "acts as a success does, but says something else", detail)
            return case._replace(better=successes[0].episode)
        acts = [(steps[-1].number, tool) for tool, steps in log.calls.items() if self._matters(tool)]
        last = f"Its last act is {max(acts)[1]}." if acts else "It only talks or reads."
        detail = f"There is no success to compare it with, and no telling error. {last}"
        return plain_case(episode, Cause.NEVER_SOLVED, "never solved in the logs", detail)

    def _telling_errors(self, log: Log) -> Iterator[int]:
        """Yield the errors that were never mended, unless successes have them about as often."""
        for number in log.unmended_errors():
            failing, solved = (
                self._errors[failed, log.errors[number]] / max(1, self._episodes[failed]) for failed in (True, False)
            )
            if failing > _TELLING * solved:
                yield number

    def _matters(self, tool: str) -> bool:
        """Tell whether a tool may decide an outcome: it does more than read, and successes seldom differ in it."""
        return not _ONLY_READS.match(tool) and self._varied[tool] < self._shared[tool] / _TELLING + _FEW_PAIRS

    def _parting(self, log: Log, successes: Sequence[Log]) -> Case | None:
        if not successes:
            return None
        tools = set.intersection(*(log.differences(success) for success in successes))
        nearest = min(successes, key=lambda success: len(log.differences(success)))
        telling = list(filter(self._matters, tools))
        # An argument that only one side gives is often optional, so any other difference comes first.
        telling = [tool for tool in telling if not log.only_spells_otherwise(nearest, tool)] or telling
        cases = [self._difference(log, nearest, tool) for tool in sorted(telling)]
        if not cases:
            return None if any(self._telling_errors(log)) else self._first_fork(log, nearest)
        # A call that was made comes before one that is missing, which it may have displaced.
        return min(cases, key=lambda case: case.finding.step or len(log.episode.turns) + 1)

    def _difference(self, log: Log, success: Log, tool: str) -> Case:
        ours, theirs = log.lacking_in(success, tool), success.lacking_in(log, tool)
        if ours and theirs:
            own = ours[0]
            other = min(theirs, key=lambda step: len(differing_arguments(own.action, step.action)))
            kind = argument_kind(own.action, [other.action], self._keywords)
            detail = f"A success of this task calls {tool} with other arguments."
            return _parted(log, success, kind, detail, own.number, other.number)
        if ours:
            detail = f"No success of this task makes this call of {tool}."
            return _parted(log, success, f"calls {tool} where no success does", detail, ours[0].number, None)
        tried = next((number for number in log.errors if tool_of(log.episode.turns[number - 1]) == tool), None)
        if tried:
            detail = f"It failed, and a success of this task gets {tool} through."
            return _parted(log, success, log.errors[tried], detail, tried, theirs[0].number)
        kind = f"leaves out a call of {tool}" if tool in log.calls else f"never calls {tool}"
        return _parted(log, success, kind, f"A success of this task calls {tool}.", None, theirs[0].number)

    def _first_fork(self, log: Log, success: Log) -> Case | None:
        """Find the reply at which two episodes part, if they saw the same until then."""
        if log.episode.opening != success.episode.opening:
            return None
        for number, (own, other) in enumerate(zip(log.episode.turns, success.episode.turns, strict=False), 1):
            if own.action != other.action:
                ours, theirs = actions_of(own)[0], actions_of(other)[0]
                kind = f"{tool_of(own)} instead of {tool_of(other)}"
                if ours.tool == theirs.tool:
                    kind = argument_kind(ours, [theirs], self._keywords)
                return _parted(log, success, kind, "Here it first parts from a success of this task.", number, number)
            if own.observation != other.observation:
                break
        return None


def _parted(log: Log, success: Log, kind: str, detail: str, step: int | None, better_step: int | None) -> Case:
    case = plain_case(log.episode, Cause.STEP if step else Cause.UNCLEAR, kind, detail)
    better = said(success.episode.turns[better_step - 1]) if better_step else None
    case = case._replace(finding=replace(case.finding, better=better, better_step=better_step), better=success.episode)
    return _at_step(case, step) if step else case


def _at_step(case: Case, step: int) -> Case:
    assert case.episode is not None
    return case._replace(finding=replace(case.finding, step=step, action=said(case.episode.turns[step - 1])))
