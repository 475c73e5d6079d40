"""The environment itself. A reset runs the program up to its first model call, and a step answers one call."""

import asyncio
import json
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from agentr.chat.calls import to_json
from agentr.chat.messages import Conversation
from agentr.chat.replies import Reply
from agentr.envs.agent.calls import ModelCall, ModelCalls
from agentr.envs.agent.endpoint import Endpoint
from agentr.envs.agent.grammar import REFLECTION_ACTION, AgentGrammar, TurnRecord, is_sound, was_cut_short
from agentr.envs.agent.others import RecordedAnswer, read_others
from agentr.envs.agent.processes import program_variables
from agentr.envs.agent.programs import MAX_TASK_BYTES, Command, End, Function, Program, Running
from agentr.envs.agent.steps import feedback_on, results_for, with_reply
from agentr.envs.agent.tasks import Tasks
from agentr.envs.contract import Played
from agentr.envs.rubric import Rubric
from agentr.errors import EnvironmentFault, RewardFault
from agentr.types import Step

_SETTLE_SECONDS = 0.2
_OPENINGS_KEPT = 4096
_ENDED = "The episode has ended."


class _Shared:
    """What all instances with the same settings use: the tasks, the endpoint and the program."""

    def __init__(self, tasks: Any, command: Any, function: Any, others: Any, withheld: Sequence[str]) -> None:
        if (command is None) == (function is None):
            raise ValueError('set either command, such as "python agent.py", or function, such as agent.py:run.')
        self.program: Program = Function(function) if command is None else Command(command)
        self.endpoint = Endpoint(read_others(others or {}))
        self.tasks = Tasks(tasks)
        for id, task in self.tasks.rows.items():
            if command is not None and len(to_json(task).encode()) > MAX_TASK_BYTES:
                raise ValueError(
                    f"the task {id!r} has over {MAX_TASK_BYTES:,} bytes, which AGENTR_TASK cannot hold. Move its "
                    "data to a file, or use function."
                )
        self.users = 0
        self.overlaps = False  # the program has been seen to make several calls at once
        self.openings: OrderedDict[tuple[str, int], Sequence[RecordedAnswer]] = OrderedDict()
        self._withheld = withheld
        self._starting = asyncio.Lock()

    async def ready(self) -> None:
        async with self._starting:
            if not self.endpoint.url:
                await self.endpoint.start()
                self.program.variables = program_variables(self._withheld, self.endpoint.url)
        await self.program.prepare()

    async def close(self) -> None:
        try:
            await self.program.close()
        finally:
            await self.endpoint.close()


_shared: dict[tuple[object, str], _Shared] = {}


class Agent:
    """`withheld` is not a setting: it names the variables that hold the keys of the run's own models."""

    instructions = ""
    reflection_action = REFLECTION_ACTION
    blocking = False
    repeatable = False
    inline_reflections = True
    takes_rubric = True
    starts_programs = True

    def __init__(
        self,
        tasks: str,
        command: str | list[str] | None = None,
        function: str | None = None,
        others: Mapping[str, Any] | None = None,
        rubric: Rubric | None = None,
        reward_range: Sequence[float] = (0.0, 1.0),
        withheld: Sequence[str] = ("OPENAI_API_KEY",),
    ) -> None:
        self._key = (asyncio.get_running_loop(), repr((tasks, command, function, others)))
        if self._key not in _shared:
            _shared[self._key] = _Shared(tasks, command, function, others, withheld)
        self._shared = _shared[self._key]
        self._shared.users += 1
        self._rubric = rubric
        self.reward_range = (0.0, 1.0) if rubric else reward_range
        self.default_instances = 256 if command is None else 32  # a thread for each, or a process
        self.reply_grammar = AgentGrammar(())
        self._calls: ModelCalls | None = None
        self._running: Running | None = None
        self._recalled: Sequence[RecordedAnswer] | None = None
        self._outcome = 0.0

    async def tasks(self, split: str) -> list[str]:
        await self._shared.ready()  # so that a function that cannot be loaded is found before any model is
        return self._shared.tasks.of(split)

    def recall(self, recorded: str) -> None:
        self._recalled = TurnRecord.of(recorded).opening

    async def reset(self, task: str, seed: int) -> str:
        shared, recalled, self._recalled = self._shared, self._recalled, None
        if task not in shared.tasks.rows:
            raise EnvironmentFault(f"envs.agent.tasks has no task {task!r}.")
        await self._end_run()
        await shared.ready()
        self._task, self._outcome = shared.tasks.rows[task], 0.0
        self._calls = calls = shared.endpoint.admit()
        if recalled is None:
            recalled = shared.openings.get((task, seed), ())
        calls.to_replay = list(recalled)
        self._running = await shared.program.start(self._task, calls.key, seed % 2**32)
        self._running.ended.add_done_callback(lambda _: calls.changed.set())
        call = await self._next_call()
        if isinstance(call, End):
            raise self._fault(call, "ended before it called the actor. It must call the base URL that it is given")
        self._call, self._opening, calls.heard = call, calls.heard, []
        if self._opening:
            shared.openings.setdefault((task, seed), self._opening)
            if len(shared.openings) > _OPENINGS_KEPT:
                shared.openings.popitem(last=False)
        prompt, rules = call.request
        self._transcript = prompt
        self.reply_grammar = AgentGrammar(prompt.tools, first=prompt, rules=rules)
        return prompt.messages[-1].content

    async def step(self, action: str) -> Step:
        return (await self.step_message(self.reply_grammar.reply_for(action), "")).step

    async def step_message(self, reply: Reply, recorded: str) -> Played:
        calls, call = self._calls, self._call
        assert calls is not None
        calls.to_replay = list(TurnRecord.of(recorded).others)
        calls.answer(call, reply, cut_short=was_cut_short(reply))
        said, sound = with_reply(call.request.prompt, reply), is_sound(reply, call.request.rules)
        self._transcript = self._transcript.followed_by(said.messages[-1])
        following = await self._next_call()
        record = TurnRecord(others=calls.heard, opening=self._opening)
        calls.heard, self._opening = [], []
        calls.counts.update(tool_calls=len(reply.calls), replies_against_the_rules=int(not sound))
        if isinstance(following, End):
            step = Step(_ENDED, await self._reward(following), True, sound)
            results = results_for([_ENDED] * len(reply.calls), len(reply.calls))
            played = Played(step, record.as_text(), _counted(calls), results)
            self.abandon()
            return played
        self._call = following
        prompt, rules = following.request
        after = feedback_on(said, prompt)
        self._transcript = self._transcript.followed_by(*after.messages)
        calls.counts.update(tool_errors=int(after.failed), prompts_rewritten=int(after.prompt is not None))
        step = Step("\n".join(after.texts), 0.0, False, sound)
        results = results_for(after.texts, len(reply.calls))
        return Played(step, record._replace(rules=rules).as_text(), _counted(calls), results, after.prompt)

    def outcome(self) -> float:
        return self._outcome

    @property
    def stderr_tail(self) -> str:
        return self._running.stderr_tail() if self._running else ""

    def abandon(self) -> None:
        calls, self._calls = self._calls, None
        if calls is None:
            return
        running = self._running
        if running:
            running.stop()
        if running and running.gone:  # an error from us would only set off its handlers
            running.gone.add_done_callback(lambda _: self._shared.endpoint.dismiss(calls))
        else:
            self._shared.endpoint.dismiss(calls)

    async def close(self) -> None:
        self.abandon()
        self._shared.users -= 1
        if not self._shared.users:
            await _shared.pop(self._key).close()

    async def _end_run(self) -> None:
        self.abandon()
        running, self._running = self._running, None
        if running and running.gone:
            await asyncio.shield(running.gone)

    async def _next_call(self) -> ModelCall | End:
        calls, running, shared = self._calls, self._running, self._shared
        assert calls is not None and running is not None
        while not (calls.waiting or running.ended.done()):
            calls.changed.clear()
            await calls.changed.wait()
        shared.overlaps |= calls.overlapped
        if shared.overlaps:  # calls made at once arrive in any order, and a replay must take them in the same one
            await asyncio.sleep(_SETTLE_SECONDS)
        if running.ended.done():
            return running.ended.result()
        return min(calls.waiting, key=lambda call: _texts(call.request.prompt))

    async def _reward(self, end: End) -> float:
        assert self._calls is not None
        if end.crash or self._calls.unheard:
            raise self._fault(end, "stopped waiting for the actor's reply. Raise its client's timeout")
        reward = _read_reward(end.said)
        if self._rubric:
            reward = await self._rubric.grade(self._transcript, self._task)
        if reward is None:
            raise self._fault(
                end,
                f"gave no reward: it ended with {end.said[-200:]!r}. Its last line of output, or the function's "
                'result, must be a finite number or {"reward": ...}. Or set envs.agent.rubric',
            )
        low, high = self.reward_range
        if not low <= reward <= high:
            raise RewardFault(
                f"The agent's reward {reward:g} is outside {low:g} to {high:g}. Set envs.agent.reward_range."
            )
        if reward == low and self._calls.last_refusal:  # our failure, which it has caught, is not the actor's
            raise self._fault(end, "gave up")
        self._outcome = (reward - low) / (high - low)
        return reward

    def _fault(self, end: End, unless_crashed: str) -> EnvironmentFault:
        sentences = [f"The agent {(end.crash or unless_crashed).removesuffix('.')}."]
        if self._calls and self._calls.last_refusal:
            sentences.append(f"Its last call was refused: {self._calls.last_refusal}")
        if not end.crash.startswith("raised"):  # a traceback is in the first sentence already
            sentences.append(self.stderr_tail)
        return EnvironmentFault(" ".join(sentences))


def _counted(calls: ModelCalls) -> tuple[str, ...]:
    events = tuple(calls.counts.elements())
    calls.counts.clear()
    return events


def _texts(prompt: Conversation) -> list[str]:
    return [message.content for message in prompt.messages]


def _read_reward(said: str) -> float | None:
    """Read a finite number, a truth value, or an object with either as its `reward`."""
    is_json = said.startswith("{") or said in ("true", "false")
    with suppress(ValueError, OverflowError, RecursionError):
        match json.loads(said) if is_json else float(said):
            case {"reward": int(reward) | float(reward)} | int(reward) | float(reward) if math.isfinite(reward):
                return float(reward)
    return None
