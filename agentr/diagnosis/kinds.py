"""Name the kind of a mistake from its evidence: the tool, what differs from the better replies, and the error.

A name holds no value of a task, so that one kind of mistake has one name in all tasks.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from agentr.chat.calls import json_or_text
from agentr.chat.failures import hints_at_failure
from agentr.chat.turns import Turn
from agentr.diagnosis.actions import (
    ANSWER,
    NO_ACTION,
    UNREADABLE,
    Action,
    Keywords,
    actions_of,
    gist,
    is_prose,
    sql_clause,
)
from agentr.revise.failed_steps import reads_as_failed

_ERROR_WORDS = 6
_ARGUMENTS_NAMED = 3
_UNITS = (100, 1000)
_QUOTED = re.compile(r"""(?<!\w)(?:"[^"]*"|'[^']*'|`[^`]*`)""")
_LABEL = re.compile(r"\A\W*(?:observation\W+)?(?:error\W+)?", re.IGNORECASE)
_UNPLAYABLE = {NO_ACTION: "replies with no action", UNREADABLE: "writes a call that cannot be read"}


def has_failed(turn: Turn) -> bool:
    """A log's turns are marked as it is imported, since what a person answers may also read like an error."""
    return not turn.valid or (turn.answers is None and not turn.done and reads_as_failed(turn))


def label(tool: str) -> str:
    return "a reply in words" if tool == ANSWER else tool


def tool_of(turn: Turn) -> str:
    return " + ".join(dict.fromkeys(label(action.tool) for action in actions_of(turn)))


def error_kind(turn: Turn) -> str:
    """Name a failed step by its tool and the opening words of its error, less the values in them."""
    actions = actions_of(turn)
    if actions[0].tool in _UNPLAYABLE:
        return _UNPLAYABLE[actions[0].tool]
    results = turn.results or [answer.content for answer in turn.answers or ()] or [turn.observation]
    place = next((index for index, result in enumerate(results) if hints_at_failure(result)), 0)
    action = actions[min(place, len(actions) - 1)]
    values = {word.lower() for value in (*action.arguments.values(), *action.words) for word in str(value).split()[:50]}
    words = (word.strip(".,:;()[]{}") for word in _QUOTED.sub(" ", _message(results[place])).split())
    kept = [word for word in words if word.replace("_", "").replace("'", "").isalpha() and word.lower() not in values]
    return f"{label(action.tool)} fails: {' '.join(kept[:_ERROR_WORDS])}".removesuffix(": ")


def _message(result: str) -> str:
    """Return an error's first clause. What follows a colon or a comma is mostly the particulars."""
    fields = json_or_text(result.strip()) if result.lstrip().startswith("{") else None
    while isinstance(fields, dict):
        fields = next((fields[key] for key in ("error", "message", "detail") if fields.get(key)), None)
    lines = (fields if isinstance(fields, str) else result).strip().splitlines() or [""]
    line = lines[-1] if lines[0].startswith("Traceback") else lines[0]
    clauses = re.split(r"[:,.;] ", _LABEL.sub("", line[:300]))
    return " ".join(clauses[:2]) if len(clauses[0].split()) == 1 else clauses[0]


def mistake_kind(failed: Sequence[Turn], better: Sequence[Sequence[Turn]], keywords: Keywords) -> str:
    """Name the first step of `failed`. Each of `better` is a success from the same state on, the best first."""
    step = failed[0]
    if actions_of(step)[0].tool in _UNPLAYABLE:
        return error_kind(step)
    successes = [[turn for turn in path if not has_failed(turn)] or list(path) for path in better]
    following = next((turn for turn in failed[1:] if not has_failed(turn)), None)
    name = _order_kind(step, following, successes[0]) or _choice_kind(step, [path[0] for path in successes], keywords)
    error = error_kind(step).partition(" fails: ")[2] if has_failed(step) else ""
    return f"{name} ({error})" if error else name


def _order_kind(step: Turn, following: Turn | None, success: Sequence[Turn]) -> str | None:
    """Name a step that a success takes next, or after which the failure does as the success does."""
    if gist(step) == gist(success[0]):
        return None
    comes_next = len(success) > 1 and gist(success[1]) == gist(step)
    catches_up = following is not None and gist(following) == gist(success[0])
    if comes_next:
        return f"{tool_of(step)} before {tool_of(success[0])}" if catches_up else f"skips {tool_of(success[0])}"
    return f"an extra {tool_of(step)}" if catches_up else None


def _choice_kind(step: Turn, better: Sequence[Turn], keywords: Keywords) -> str:
    """Name what a step does otherwise than the better replies."""
    own, others = keywords.as_command(step), list(map(keywords.as_command, better))
    pairs = [_first_difference(own, other) for other in others]
    alike = [(ours, theirs) for ours, theirs in pairs if ours and theirs and ours.tool == theirs.tool]
    if alike:
        first = alike[0][0]
        return argument_kind(first, [theirs for ours, theirs in alike if ours == first], keywords)
    ours, theirs = pairs[0]
    if ours is None or theirs is None:
        return f"an extra {ours.tool}" if ours else f"skips {theirs.tool if theirs else tool_of(own)}"
    if keywords.no_success_uses(ours.tool):  # whatever was due in its place, which varies from task to task
        return f"uses {ours.tool}, which no success does"
    if step.done and not better[0].done:
        return "answers too early" if ours.tool == ANSWER else f"ends too early, with {ours.tool}"
    return f"{label(ours.tool)} instead of {label(theirs.tool)}"


def _first_difference(step: Turn, other: Turn) -> tuple[Action | None, Action | None]:
    """Pair the calls in which two replies differ, whatever their order."""
    own, others = actions_of(step), actions_of(other)
    ours, theirs = [each for each in own if each not in others], [each for each in others if each not in own]
    same_tool = ((one, two) for one in ours for two in theirs if one.tool == two.tool)
    return next(same_tool, next(zip_longest(ours, theirs), (own[0], others[0])))


def argument_kind(ours: Action, better: Sequence[Action], keywords: Keywords) -> str:
    """Name what sets a call apart from better calls of the same tool."""
    tool, best = "the answer" if ours.tool == ANSWER else ours.tool, better[0]
    paths = sorted(differing_arguments(ours, best))
    # An argument that some success has too is not the mistake, and one on which successes differ is hardly it.
    paths = [path for path in paths if all(path in differing_arguments(ours, other) for other in better)] or paths
    paths = [path for path in paths if not any(path in differing_arguments(best, other) for other in better)] or paths
    paths = [path for path in paths if not is_prose(ours.arguments.get(path))] or paths
    if not paths:
        return _word_kind(ours, best, keywords)
    own, other = ([action.arguments.get(path) for path in paths] for action in (ours, best))
    names = ", ".join(paths[:_ARGUMENTS_NAMED])
    if len(paths) == 2 and own == other[::-1]:
        return f"{tool}: swaps {paths[0]} and {paths[1]}"
    if not any(path in ours.arguments for path in paths):
        return f"{tool}: leaves out {names}"
    if not any(path in best.arguments for path in paths):
        return f"{tool}: should not set {names}"
    manner = _manner(own[0], other[0]) if len(paths) == 1 else ""
    if names:
        return f"{tool}: wrong {names}{manner}"
    return f"wrong answer{manner}" if ours.tool == ANSWER else f"{tool}: wrong text{manner}"


def differing_arguments(one: Action, other: Action) -> set[str]:
    paths = one.arguments.keys() | other.arguments.keys()
    return {path for path in paths if one.arguments.get(path, ...) != other.arguments.get(path, ...)}


def _manner(ours: Any, theirs: Any) -> str:
    """Say how a value is wrong, where that is unlikely to be chance."""
    if isinstance(ours, str) and isinstance(theirs, str):
        if ours.casefold() == theirs.casefold():
            return " (letter case)"
        if clause := sql_clause(ours, theirs):
            return f" (in {clause})"
    with suppress(TypeError, ValueError, ArithmeticError):
        ratio = float(ours) / float(theirs)
        if ratio == -1:
            return " (sign)"
        if any(math.isclose(max(ratio, 1 / ratio), unit) for unit in _UNITS):
            return " (unit)"
    return ""


def _word_kind(ours: Action, theirs: Action, keywords: Keywords) -> str:
    """Name a command by its pattern up to the first wrong word, as in `take ... from ?`."""
    own, other = ours.words, theirs.words
    if own == other:
        return f"{label(ours.tool)}: wrong wording"
    if Counter(own) == Counter(other):
        return f"{ours.tool}: wrong order of words"
    place = next(index for index, pair in enumerate(zip_longest(own, other)) if pair[0] != pair[1])
    shown = [word.lower() if keywords.includes(ours.tool, word) else "..." for word in own[:place]]
    pattern = re.sub(r"(\.\.\. )+", "... ", " ".join([ours.tool, *shown, "?"]))
    if place >= min(len(own), len(other)):
        return f"{pattern}: {'leaves out' if len(own) < len(other) else 'adds'} a word"
    what = "number" if own[place].lstrip("-$").replace(".", "", 1).isdecimal() else "word"
    return f"{pattern}: wrong {what}{_manner(own[place], other[place])}"
