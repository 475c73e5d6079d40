"""The attributes that an environment may set: each one's type, default and meaning, and the one place that reads them.

Its methods are declared in contract.py.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

from agentr.chat.grammar import DEFAULT_GRAMMAR, THOUGHT, Grammar, read_reply, write_reply
from agentr.envs.contract import Hooks
from agentr.envs.options import flag, number_range
from agentr.errors import UsageError
from agentr.files import sanitize

log = logging.getLogger(__name__)
Hook = Callable[..., Any]  # a method of `Hooks`, such as `Hooks.expert`
_HOOKS = [hook for name, hook in vars(Hooks).items() if callable(hook) and not name.startswith("_")]


@dataclass(frozen=True)
class ClassTraits:
    """These are needed before an instance exists, so they count only on the class."""

    blocking: bool = True
    """False: its methods are quick and never wait, so they need no thread."""
    slow_start: bool = False
    """Its first instance loads what later ones share, so making that one may take an hour."""
    inline_reflections: bool = False
    """It makes `splice.style` default to `inline`."""
    takes_rubric: bool = False
    """Its argument `rubric` is turned into a `rubric.Rubric`, which grades episodes."""
    starts_programs: bool = False
    """Its argument `withheld` names the variables that hold the keys of the run's models, and `spend` counts
    tokens against the budget. No more episodes are begun than it has instances."""

    @classmethod
    def of(cls, env_class: type) -> Self:
        return cls(**{field.name: bool(getattr(env_class, field.name, field.default)) for field in fields(cls)})


@dataclass(frozen=True)
class Traits:
    """These are read once, from the first instance, before any reset."""

    hooks: frozenset[Hook]
    """The methods of `Hooks` that it defines."""
    reward_range: tuple[float, float] = (0.0, 1.0)
    """The lowest and the highest sum of rewards, which scale that sum to an outcome."""
    repeatable: bool = True
    """False: observations may differ between plays, as with a clock or new ids. Each sample is then one play."""
    reflection_action: str = "wait"
    """The action of a reflection turn. Set another word if `wait` is a real action."""
    format_demonstrations: bool = False
    """Its demonstrations teach only the format, so the warm start keeps those that fail."""
    max_turns: int | None = None
    """Its default turn cap in evaluation."""
    max_instances: int | None = None
    """The most instances that may be alive at once."""
    default_instances: int | None = None
    """The size of its pool, unless `max_instances` or `pool.max_instances` is set."""
    credit: str = ""
    """A sentence on its origin and terms, for dataset cards."""

    @classmethod
    def of(cls, name: str, env: object) -> Self:
        """Read and check the traits of the environment called `name`. Raises `UsageError` for a bad one."""

        def read(attribute: str, check: Callable[[str, Any], Any]) -> Any:
            try:
                return check(f"{name}.{attribute}", getattr(env, attribute, getattr(cls, attribute)))
            except ValueError as error:
                raise UsageError(str(error)) from error

        return cls(
            hooks=_hooks_of(name, env),
            reward_range=read("reward_range", number_range),
            repeatable=read("repeatable", flag),
            reflection_action=read("reflection_action", _text) or cls.reflection_action,
            format_demonstrations=read("format_demonstrations", lambda _, value: bool(value)),
            max_turns=read("max_turns", _count),
            max_instances=read("max_instances", _count),
            default_instances=read("default_instances", _count),
            credit=read("credit", _text),
        )


def defines(env: object, hook: Hook) -> bool:
    """Whether an environment, or its class, has a method of the hook's name."""
    return callable(getattr(env, hook.__name__, None))


def instructions_of(name: str, env: object, default: str | None = None) -> str:
    """Read `instructions`, the system prompt. `reset` may set it for its task, so before one it may be missing."""
    instructions = getattr(env, "instructions", default)
    if not isinstance(instructions, str):
        raise UsageError(f"{name} needs an `instructions` string that tells the actor what it can do.")
    return sanitize(instructions)


def grammar_of(name: str, env: object, reflection_action: str) -> Grammar:
    """Read `reply_grammar`, which reads and writes replies in place of `Action: ...`. `reset` may set it too."""
    try:
        grammar = getattr(env, "reply_grammar", DEFAULT_GRAMMAR)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from error
    if grammar is DEFAULT_GRAMMAR:
        return DEFAULT_GRAMMAR
    if not isinstance(grammar, Grammar):
        raise UsageError(f"{name}.reply_grammar must be an instance of agentr.chat.grammar.Grammar.")
    stop = grammar.stop
    if not isinstance(stop, tuple | list) or not all(mark and isinstance(mark, str) for mark in stop):
        raise UsageError(f"{name}.reply_grammar.stop must be a tuple of strings, none empty, not {stop!r}.")
    written = write_reply(grammar, reflection_action, THOUGHT).text
    if THOUGHT not in written or read_reply(grammar, written).action != reflection_action:
        raise UsageError(
            f"{name}.reply_grammar writes a reflection as {written!r}. That must hold the thought as it was "
            f"given, and parse() must find the action {reflection_action!r} in it."
        )
    return grammar


def stderr_tail_of(env: object) -> str:
    """Read `stderr_tail`, a text that is added to the message about a call that hangs."""
    return str(getattr(env, "stderr_tail", ""))


def _hooks_of(name: str, env: object) -> frozenset[Hook]:
    hooks = frozenset(hook for hook in _HOOKS if defines(env, hook))
    if (Hooks.snapshot in hooks) == (Hooks.restore in hooks):
        return hooks
    log.warning("%s lacks snapshot() or restore(), so it returns to a state by replay.", name)
    return hooks - {Hooks.snapshot, Hooks.restore}


def _count(name: str, value: object) -> int | None:
    if value is None or (isinstance(value, int) and value >= 1):
        return value
    raise ValueError(f"{name} must be a whole number above 0, not {value!r}.")


def _text(name: str, value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    raise ValueError(f"{name} must be a string, not {value!r}.")
