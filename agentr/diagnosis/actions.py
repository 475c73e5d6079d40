"""Read an action as a tool and its arguments, however it is spelled: a call, JSON, a command or an answer."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from agentr.chat.calls import BadCall, json_or_text
from agentr.chat.replies import parse_reply
from agentr.chat.turns import Turn
from agentr.envs.tools.grammar import Answer, read_action

ANSWER, NO_ACTION, UNREADABLE = "(answer)", "(no action)", "(unreadable call)"
_LONGEST = 2000  # characters of a text that are read
_MOST_COMMAND_WORDS = 12
_DEEPEST = 4
_PROSE_SPACES = 4
_CODE = re.compile(r"[=(){}|*<>/]| -\w")
_TOOL_KEYS = ("name", "tool", "action", "function", "command", "op")
_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input", "action_input")
_NAMED = re.compile(r"""(?:--([a-z][\w-]*)[= ]|\b([a-z_]\w*)=)("[^"]*"|'[^']*'|[^\s,()]+)""", re.IGNORECASE)
_WORD = re.compile(r"""[^\s,;:()\[\]{}<>"'`]+""")
_SQL = re.compile(r"\b(select\s.+?\sfrom|insert\s+into|update\s+\S+\s+set|delete\s+from)\s", re.IGNORECASE | re.DOTALL)
_CLAUSE = re.compile(r"\b(select|from|where|group by|having|order by|limit|set|values)\b", re.IGNORECASE)


class Action(NamedTuple):
    tool: str
    arguments: dict[str, Any]  # by their paths, such as `flights.date`
    words: tuple[str, ...] = ()  # of a command, after its first and without named arguments


def actions_of(turn: Turn) -> list[Action]:
    """Read a turn's calls, or else its one action."""
    if turn.calls:
        return [Action(call.name, _by_path(call.arguments)) for call in turn.calls]
    if turn.action is None:
        return [Action(NO_ACTION, {})]
    text, in_prose = turn.action, turn.answers is not None  # a log does not mark its answers
    if text.startswith(("<tool_call>", "<answer>", "<unreadable_call>")):
        content = read_action(text)[1]
        if isinstance(content, list):
            return [Action(call.name, _by_path(call.arguments)) for call in content]
        if isinstance(content, BadCall) or text.endswith("<unreadable_call/>"):
            return [Action(UNREADABLE, {})]
        if isinstance(content, Answer):
            text, in_prose = content.text, True
    return [_of_text(text, in_prose=in_prose, final=turn.done, reply=turn.reply)]


def is_prose(value: object) -> bool:
    """Tell whether an argument is free text, such as a summary, which two replies seldom word alike."""
    if not isinstance(value, str) or value.count(" ") < _PROSE_SPACES:
        return False
    return not (_CODE.search(value) or _SQL.search(value[:_LONGEST])) or value.endswith((".", "?", "!"))


def without_prose(action: Action) -> Action:
    kept = {path: value for path, value in action.arguments.items() if not (path and is_prose(value))}
    return action._replace(arguments=kept)


def gist(turn: Turn) -> str | None:
    """Return what a reply does, however it words the rest."""
    return repr(list(map(without_prose, actions_of(turn)))) if turn.calls else turn.action


def _of_text(text: str, *, in_prose: bool, final: bool, reply: str) -> Action:
    """An agent's program may have a protocol of its own, so a reply without a call can still be a command."""
    stated = parse_reply(reply).action if in_prose else None
    text = (stated or text).strip()
    fields = json_or_text(text) if text.startswith("{") else None
    if isinstance(fields, dict):
        key = next((key for key in _TOOL_KEYS if isinstance(fields.get(key), str)), None)
        inner = next((fields[key] for key in _ARGUMENT_KEYS if isinstance(fields.get(key), dict)), None)
        rest = {name: value for name, value in fields.items() if name != key}
        return Action(fields[key] if key else ANSWER, _by_path(rest if inner is None else inner))
    text = text[:_LONGEST]
    may_be_speech = in_prose and not stated
    if may_be_speech and (final or text.endswith((".", "?", "!"))):
        return Action(ANSWER, {"": text})
    words = _WORD.findall(_NAMED.sub(" ", text) if "=" in text or "--" in text else text)
    is_speech = may_be_speech and len(words) > _MOST_COMMAND_WORDS and not _SQL.match(text.partition(" ")[2])
    if is_speech or not words or not words[0][0].isalpha() or _SQL.match(text):
        return Action(ANSWER, {"": text})
    if _SQL.search(text):
        return Action(words[0].lower(), {"": text})
    named = {flag or name: value.strip("\"'") for flag, name, value in _NAMED.findall(text)}
    return Action(words[0].lower(), named, tuple(words[1:]))


def _by_path(arguments: dict[str, Any]) -> dict[str, Any]:
    """Flatten nested arguments. The items of a list share a path, since their number varies from task to task."""
    values: dict[str, list[Any]] = defaultdict(list)
    for path, value in _leaves(arguments, ()):
        values[".".join(path)].append(value)
    return {path: own[0] if len(own) == 1 else own for path, own in values.items()}


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    # Keys that are no plain words are a task's data, such as ids.
    if isinstance(value, dict) and len(path) < _DEEPEST and (not path or (value and all(map(_is_field, value)))):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        for item in value:
            yield from _leaves(item, path)
    else:
        yield path, value


def _is_field(key: str) -> bool:
    return key.replace("_", "").isalpha()


def sql_clause(ours: str, theirs: str) -> str | None:
    """Name the clause in which two SQL statements differ. Another table changes the others too, so it comes first."""
    if not (_SQL.search(ours[:_LONGEST]) and _SQL.search(theirs[:_LONGEST])):
        return None
    own, other = _clauses(ours), _clauses(theirs)
    order = ("FROM", "WHERE", "GROUP BY", "HAVING", "SELECT", "ORDER BY", "LIMIT", "SET", "VALUES")
    return next((clause for clause in order if own.get(clause) != other.get(clause)), None)


def _clauses(statement: str) -> dict[str, list[str]]:
    _, *parts = _CLAUSE.split(" ".join(statement[:_LONGEST].split()))
    clauses: dict[str, list[str]] = defaultdict(list)
    for keyword, body in zip(parts[::2], parts[1::2], strict=True):
        clauses[keyword.upper()] += re.findall(r"'[^']*'|\w+|[<>=!*]+", re.sub(r"\w+\.(?=[^\W\d])", "", body))
    return {name: [word if word[0] == "'" else word.lower() for word in words] for name, words in clauses.items()}


class Keywords:
    """What the agent's episodes tell about its words and tools."""

    def __init__(self, episodes: Iterable[tuple[object, Iterable[Turn]]], successes: Iterable[Turn] = ()) -> None:
        """Read episodes, each given with its task, and the turns of all known successes."""
        used = {
            (task, action.tool, word.lower())
            for task, turns in episodes
            for turn in turns
            if not turn.calls
            for action in actions_of(turn)
            for word in ("", *action.words)
        }
        self._tasks = Counter((tool, word) for _, tool, word in used)
        self._commands = {tool for tool, _ in self._tasks} - {ANSWER, NO_ACTION, UNREADABLE}
        self._successful = {action.tool for turn in successes for action in actions_of(self.as_command(turn))}

    def includes(self, tool: str, word: str) -> bool:
        """Tell a command's own words, such as `from`, from a task's values: they recur in most tasks that use it."""
        tasks = self._tasks[tool, word.lower()]
        return word.isalpha() and tasks > 1 and tasks > 0.6 * self._tasks[tool, ""]

    def as_command(self, turn: Turn) -> Turn:
        """Where a program takes commands, the reply that ends it may be one too, and not an answer."""
        going_on = replace(turn, done=False)
        if not (turn.done and self._commands) or turn.calls:
            return turn
        action = actions_of(going_on)[0]
        is_command = action.tool in self._commands or (action.words and turn.reply[:1].islower())
        return going_on if is_command else turn

    def no_success_uses(self, tool: str) -> bool:
        return bool(self._successful) and tool != ANSWER and tool not in self._successful
