"""An environment whose actions are tool calls and answers.

A turn's action is its first answer or its first run of calls, outside the model's reasoning. Text after it, and any
`<tool_response>` that the model invents, is cut off and counted as `replies_trimmed`.

A reply may hold up to 64 calls. They run in order, each gets its own result, and their rewards add up. If one of them
is refused, so is the turn, because a turn is trained whole or not at all. Calls after one that ends the episode are not
run. Search merges equal calls, whatever their ids and the order of their keys. `build-trees --json` counts
`tool_calls`, `tool_errors`, `tool_results_cut` and `tool_calls_after_the_end`.

A reflection is a plain reply, `Thought: ...` and then `Action: wait`, which the user answers with `ok.` It is not a
call, since strict servers reject a call to a tool that is not listed. It never reaches the environment. Set
`reflection_action` if a tool is named `wait`.

The outcome is the sum of all rewards, and must stay between 0 and 1. With process rewards, define `outcome()` or
`reward_range`.

With any model, a call in Agent-R1's form is understood, and so is a reply that is nothing but a JSON object that names
a listed tool, bare or in a code fence. The split into tool and environment follows Agent-R1 (arXiv 2511.14460).
"""

import inspect
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from agentr.chat.calls import BadCall
from agentr.chat.cuts import cut
from agentr.chat.messages import Call
from agentr.envs.contract import MAX_OBSERVATION_CHARACTERS, Played, checked_played
from agentr.envs.tools.grammar import Answer, ToolGrammar, read_action
from agentr.envs.tools.tool import BadArguments, Tool
from agentr.errors import AgentRError, EnvironmentFault
from agentr.files import sanitize
from agentr.types import Step

_Soon = Played | Awaitable[Played]
T = TypeVar("T")
MAX_RESULT_CHARACTERS = MAX_OBSERVATION_CHARACTERS // 4
_NOT_RUN = "Not run: an earlier call ended the episode."


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call and what came of it."""

    name: str  # empty if the call could not be read
    arguments: dict[str, Any]  # as the model wrote them
    result: str  # what the tool returned, or "Error: ..."
    ok: bool


class ToolEnv:
    """A subclass sets `instructions` and `tools`, for all tasks or in `reset`, and defines `tasks`, `reset` and
    `on_answer`.

    It keeps no state of its own between turns, so neither `__init__` nor `reset` needs `super()`. Every optional part
    of a plain environment works here too.
    """

    instructions = ""
    tools: Sequence[Tool | Callable[..., Any]] = ()
    answer_tags = False
    """True: only `<answer>...</answer>` is an answer. False: so is any reply without a call."""
    model_template = True
    """False: tools are shown as text, in Agent-R1's form, even if the model's chat template takes them."""
    max_result_characters = MAX_RESULT_CHARACTERS
    """A longer result is cut. A shorter one is cut only if it overflows the context."""
    max_turns = 10
    """Its default turn cap in evaluation."""
    reflection_action = "wait"
    reply = ""
    """The whole reply that is being played, for a reward on its form."""

    def tasks(self, split: str) -> list[str]:
        raise NotImplementedError("a ToolEnv must define tasks(split)")

    def reset(self, task: str, seed: int) -> str:
        raise NotImplementedError("a ToolEnv must define reset(task, seed)")

    def on_call(self, call: ToolCall) -> float | Step:
        """Score a call, failed or not, by its `name`, `arguments`, `result` and `ok`.

        A number is the turn's reward, and a `Step` decides everything.
        """
        return 0.0

    def on_answer(self, answer: str) -> float | Step:
        """Score an answer. A number is the reward, and ends the episode. A `Step` may let it go on."""
        raise NotImplementedError("a ToolEnv must define on_answer(answer)")

    def on_no_action(self) -> Step:
        """Override it to score or end on a reply with neither a call nor an answer. By default that costs a turn."""
        return Step(self.reply_grammar.no_action, 0.0, False, valid=False)

    @property
    def reply_grammar(self) -> ToolGrammar:
        """Raises `ValueError` for a fault in the class, so that it is found before any model loads."""
        try:
            tools = self._toolbox()
        except AttributeError as error:  # from a property, it would read as "there is no grammar"
            raise ValueError(f"its tools cannot be listed: {error}") from error
        for method in ("tasks", "reset", "on_answer"):
            if not self._overrides(method):
                raise ValueError(f"a ToolEnv must define {method}(). See docs/own-env.md.")
        if self._overrides("step"):
            raise ValueError("Agent-R never calls step() on a ToolEnv. Define on_call() or on_answer() instead.")
        if self.reflection_action in tools:
            raise ValueError(f"a tool is named {self.reflection_action}. Set reflection_action to another word.")
        if not isinstance(self.max_result_characters, int) or self.max_result_characters < 1:
            raise ValueError("max_result_characters must be a whole number above 0.")
        return ToolGrammar(
            tuple(tool.schema for tool in tools.values()),
            self.reflection_action,
            self.answer_tags,
            reports_nothing=self._overrides("on_no_action"),
            structured=self.model_template and bool(tools),
        )

    def step(self, action: str) -> Step | Awaitable[Step]:
        """Play one action, as in a test. Await the result if the tool or the hook is `async`."""
        return _then(self.step_reply(action, action, ""), lambda played: played.step)

    def step_reply(self, action: str, reply: str, recorded: str) -> _Soon:
        self.reply = reply
        content = read_action(action)[1]
        if content is None:
            return _then(self.on_no_action(), Played)
        if isinstance(content, Answer):
            ending = Step("Answer received.", 0.0, True)
            return _then(self.on_answer(content.text), lambda verdict: Played(_decided(verdict, ending, "on_answer")))
        if isinstance(content, BadCall):
            return self._after(_failed(Call("", {}), content.reason))
        if len(content) == 1:
            return self._call(content[0], recorded)
        return self._call_each(content, iter(json.loads(recorded or "[]")), [])

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(ToolEnv, method)

    def _toolbox(self) -> dict[str, Tool]:
        if not isinstance(self.tools, list | tuple):
            raise ValueError(f"tools must be a list of functions or Tools, not {type(self.tools).__name__}.")
        tools = [tool if isinstance(tool, Tool) else Tool(tool) for tool in self.tools]
        named = {tool.name: tool for tool in tools}
        if len(named) < len(tools):
            twice = next(tool.name for tool in tools if named[tool.name] is not tool or tools.count(tool) > 1)
            raise ValueError(f"two tools are named {twice}. Rename one: Tool(function, name=...).")
        return named

    def _call_each(self, calls: list[Call], recorded: Iterator[str], earlier: list[Played]) -> _Soon:
        """Run a reply's calls in order, until one ends the episode."""
        place = len(earlier)
        if place == len(calls) or (earlier and earlier[-1].step.done):
            return _as_one_turn(earlier, not_run=len(calls) - place)
        played = self._call(calls[place], next(recorded, ""))
        return _then(played, lambda one: self._call_each(calls, recorded, [*earlier, checked_played(one)]))

    def _call(self, call: Call, recorded: str) -> _Soon:
        tools = self._toolbox()
        tool = tools.get(call.name)
        if tool is None:
            known = f"The tools are {', '.join(tools)}" if tools else "There are no tools"
            return self._after(_failed(call, f"there is no tool {call.name[:80]!r}. {known}"))
        if recorded and not tool.repeatable:
            return self._after(ToolCall(call.name, call.arguments, *json.loads(recorded)), record=True)
        return _then(_run(tool, call), lambda done: self._after(self._checked(done), record=not tool.repeatable))

    def _checked(self, call: ToolCall) -> ToolCall:
        """A subclass may know of calls that failed without raising."""
        return call

    def _after(self, call: ToolCall, *, record: bool = False) -> _Soon:
        recorded = json.dumps([call.result, call.ok], ensure_ascii=False) if record else ""
        counted = ["tool_calls"]
        if not call.ok:
            counted.append("tool_errors")
        if len(call.result) > self.max_result_characters:
            call = replace(call, result=cut(call.result, self.max_result_characters))
            counted.append("tool_results_cut")
        default = Step(call.result, 0.0, False, call.ok)
        return _then(self.on_call(call), lambda said: Played(_decided(said, default, "on_call"), recorded, (*counted,)))


def _then(value: Any, function: Callable[[Any], T | Awaitable[T]]) -> T | Awaitable[T]:
    """Call `function(value)` at once, or when an awaitable value has come, so plain tools stay in their thread."""

    async def later() -> Any:
        result = function(await value)
        if inspect.isawaitable(result):
            return await result
        return result

    return later() if inspect.isawaitable(value) else function(value)


def _as_one_turn(played: list[Played], not_run: int) -> Played:
    """Add up the rewards. One refused call makes the turn refused, since a turn is trained whole or not at all."""
    steps, recorded = [each.step for each in played], [each.recorded for each in played]
    results = (*(step.observation for step in steps), *[_NOT_RUN] * not_run)
    reward, valid = sum(step.reward for step in steps), all(step.valid for step in steps)
    counted = (*(event for each in played for event in each.counted), *["tool_calls_after_the_end"] * not_run)
    step = Step("\n".join(results), reward, steps[-1].done, valid)
    return Played(step, json.dumps(recorded, ensure_ascii=False) if any(recorded) else "", counted, results)


def _decided(verdict: Any, default: Step, hook: str) -> Step:
    if isinstance(verdict, tuple):
        return Step(*verdict)
    if verdict is None:
        raise EnvironmentFault(f"{hook}() returned nothing. Return the reward, or an agentr.Step.")
    return default._replace(reward=verdict)


def _failed(call: Call, problem: str) -> ToolCall:
    return ToolCall(call.name, call.arguments, sanitize(f"Error: {problem.removesuffix('.')}."), ok=False)


def _run(tool: Tool, call: Call) -> ToolCall | Awaitable[ToolCall]:
    def raised(error: BaseException) -> ToolCall:
        if isinstance(error, AgentRError):  # the machinery failed, which is no fault of the model's
            raise error
        if isinstance(error, BadArguments):
            return _failed(call, f"bad arguments for {tool.name}. {error}")
        return _failed(call, f"{tool.name} raised {type(error).__name__}: {error}")

    def returned(result: Any) -> ToolCall:
        return ToolCall(call.name, call.arguments, _shown(tool, result), ok=True)

    async def awaited(pending: Awaitable[Any]) -> ToolCall:
        try:
            result = await pending
        except (Exception, SystemExit) as error:
            return raised(error)
        return returned(result)

    try:
        result = tool.run(**tool.checked(call.arguments))
    except (Exception, SystemExit) as error:
        return raised(error)
    if inspect.isawaitable(result):
        return awaited(result)
    return returned(result)


def _shown(tool: Tool, result: Any) -> str:
    if isinstance(result, str):
        return sanitize(result)
    try:
        return sanitize(json.dumps(to_jsonable_python(result), ensure_ascii=False))
    except ValueError as error:
        raise EnvironmentFault(f"The tool {tool.name} must return text, or data that JSON can hold: {error}") from error
