"""The environment itself. A reset runs the program up to its first model call, and a step answers one call."""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentr.chat.replies import OVERFLOW, Reply
from agentr.chat.usage import characters_in
from agentr.dialects.base import Json
from agentr.envs.agent.calls import ModelCall, ModelCalls
from agentr.envs.agent.endings import MAX_REASON_CHARACTERS, End, Score, is_models_fault, read_score
from agentr.envs.agent.grammar import REFLECTION_ACTION, AgentGrammar, flaw_of, was_cut_short
from agentr.envs.agent.order import CallOrder, Mark
from agentr.envs.agent.programs import Running
from agentr.envs.agent.record import TurnRecord
from agentr.envs.agent.shared import Shared
from agentr.envs.agent.steps import feedback_on, results_for, with_reply
from agentr.envs.contract import Played
from agentr.envs.options import pattern
from agentr.envs.rubric import Rubric
from agentr.errors import EnvironmentFault, RewardFault
from agentr.masking import remember_variable
from agentr.types import Step

log = logging.getLogger(__name__)
_ENDED = "The episode has ended."
_TOO_LONG = "The prompt was too long for the context, and the program was told so."

_shared: dict[tuple[object, str], Shared] = {}


class Agent:
    """A program that calls a model's API, run once for each episode. Paths start from the working folder.

    `withheld` and `spend` are no settings, but come from the run. The first names the variables that hold the keys of
    its models, and the second counts tokens against its budget.

    Args:
        tasks: Each line of this JSON Lines file has an `id`, an optional `split` (`train`, `validation` or `test`), and
            anything else, up to 32 levels deep.
        command: It runs without a shell, and gets an address, a key, `AGENTR_TASK` (up to 128 kB) and `AGENTR_SEED`.
            Its last line of output is a number or `{"reward": ..., "reason": ...}`. Up to 2,000 characters of `reason`
            are shown to you, and never trained.
        function: In place of a command, `file.py:name` takes `task`, `base_url`, `api_key` and perhaps `seed`, and
            returns the reward. It may be async, and is much faster.
        reward_range: These are the lowest and the highest reward.
        rubric: A model grades the episode by this text, in place of a reward.
        actor: The actor answers these model names: by default, the first that an episode calls and `others` does not
            list. Any other name is refused, so that the actor is not trained as its own grader.
        others: Calls for the model NAME, such as a simulated user, go to `others.NAME`: a URL, or a table with
            `server`, `model` and `api_key_env`. They are recorded, replayed and never trained, and count in
            `budget.tokens`.
        errors: A step whose result matches this regular expression is refused, and so never trained. In a rebuilt
            prompt, each new line is matched.
        lose_on: These exceptions are the model's fault, and give the lowest reward. A command's is matched by its name,
            and a function's by its base classes too. It replaces the default list.
        variables: The values of these environment variables are secret. The program gets them, and they are masked
            everywhere.
    """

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
        actor: str | Sequence[str] = (),
        errors: str | None = None,
        lose_on: str | Sequence[str] | None = None,
        variables: str | Sequence[str] = (),
        withheld: Sequence[str] = ("OPENAI_API_KEY",),
        spend: Callable[[int], None] = lambda tokens: None,
    ) -> None:
        self._actor = _names("actor", actor)
        self._errors = pattern("errors", errors)
        self._lose_on = None if lose_on is None else _names("lose_on", lose_on)
        for name in _names("variables", variables):
            if name not in os.environ:
                raise ValueError(f"variables names {name:.8}..., which is not set. List names there, and no values.")
            remember_variable(os.environ[name].strip())
        self._key = (asyncio.get_running_loop(), repr((tasks, command, function, others)))
        self._shared = _shared.get(self._key) or Shared(tasks, command, function, others, withheld)
        both = sorted(self._shared.others.keys() & self._actor)
        if both:
            raise ValueError(f"{both[0]} is listed in both actor and others. Take it out of one.")
        _shared[self._key] = self._shared
        self._shared.users += 1
        self._rubric = rubric
        self._spend = spend
        self.reward_range = (0.0, 1.0) if rubric else reward_range
        self.default_instances = 256 if command is None else 32  # a thread for each, or a process
        self.reply_grammar = AgentGrammar(())
        self._calls: ModelCalls | None = None
        self._running: Running | None = None
        self._recalled: TurnRecord | None = None
        self._outcome = 0.0

    async def tasks(self, split: str) -> list[str]:
        await self._shared.ready()  # so that a function that cannot be loaded is found before any model is
        return self._shared.tasks.of(split)

    def task_fields(self, task: str) -> Json:
        return self._shared.tasks.rows[task]

    def recall(self, recorded: str) -> None:
        self._recalled = TurnRecord.of(recorded)

    async def reset(self, task: str, seed: int) -> str:
        shared, recalled, self._recalled = self._shared, self._recalled, None
        if task not in shared.tasks.rows:
            raise EnvironmentFault(f"envs.agent.tasks has no task {task!r}.")
        await self._end_run()
        await shared.ready()
        self._task, self._outcome = shared.tasks.rows[task], 0.0
        self._calls = calls = shared.endpoint.admit(self._actor)
        if recalled:  # its siblings are to open as the stored play did
            shared.openings[task, seed] = TurnRecord(opening=recalled.opening, first=recalled.first)
        recalled = recalled or shared.openings.get((task, seed), TurnRecord())
        calls.to_replay = list(recalled.opening)
        shared.overlaps |= recalled.overlaps
        self._running = await shared.program.start(self._task, calls.key, seed % 2**32)
        self._running.ended.add_done_callback(lambda _: calls.changed.set())
        self._order = CallOrder(calls, self._running.ended)
        if recalled.first and not shared.openings_vary:
            await self._await_opening(recalled.first)
        call = await self._next_call(recalled.first)
        if isinstance(call, End):
            raise self._fault(call, "ended before it called the actor. It must call the base URL that it is given")
        prompt, rules = call.request
        self._call, self._transcript = call, prompt
        self._opening, calls.heard = TurnRecord(opening=calls.heard, first=Mark.of(prompt, len(calls.waiting))), []
        shared.keep_opening(task, seed, self._opening)
        self.reply_grammar = AgentGrammar(prompt.tools, first=prompt, rules=rules)
        return prompt.messages[-1].content

    async def step(self, action: str) -> Step:
        return (await self.step_message(self.reply_grammar.reply_for(action), "")).step

    async def step_message(self, reply: Reply, recorded: str) -> Played:
        calls, call, stored = self._calls, self._call, TurnRecord.of(recorded)
        assert calls is not None
        calls.to_replay = list(stored.others)
        self._shared.overlaps |= stored.overlaps
        if self._opening.first:  # by now, the calls that were made with it have come
            self._opening = self._opening._replace(first=self._opening.first._replace(among=len(calls.waiting)))
        calls.answer(call, reply, cut_short=was_cut_short(reply))
        said, flaw = with_reply(call.request.prompt, reply), flaw_of(reply, call.request)
        if reply.action != OVERFLOW:
            self._transcript = self._transcript.followed_by(said.messages[-1])
        following = await self._next_call(stored.following)
        record = self._opening._replace(others=calls.heard, overlaps=calls.overlapped)
        calls.heard, self._opening = [], TurnRecord()
        calls.counts.update(tool_calls=len(reply.calls), replies_against_the_rules=int(bool(flaw)))
        if call.request.rules.has_thinking_budget:
            self._count_ignored_budget(calls)
        if isinstance(following, End):
            reward, reason = await self._score(following, reply, flaw)
            results = results_for([_ENDED] * len(reply.calls), len(reply.calls))
            step = Step(_ENDED, reward, True, not flaw)
            played = Played(step, record.as_text(), _counted(calls), results, reason=reason[:MAX_REASON_CHARACTERS])
            self.abandon()
            return played
        self._call = following
        prompt, rules = following.request
        recorded = record._replace(rules=rules, following=Mark.of(prompt, len(calls.waiting))).as_text()
        if reply.action == OVERFLOW:
            return Played(Step(_TOO_LONG, 0.0, False), recorded, _counted(calls), prompt=prompt)
        after = feedback_on(said, prompt)
        self._transcript = self._transcript.followed_by(*after.messages)
        flagged = following.reports_failure and bool(reply.calls)
        refused = flagged or bool(self._errors and any(map(self._errors.search, after.news)))
        calls.counts.update(tool_errors=int(after.failed or refused), prompts_rewritten=int(after.prompt is not None))
        step = Step("\n".join(after.texts), 0.0, False, not (flaw or refused))
        return Played(step, recorded, _counted(calls), results_for(after.texts, len(reply.calls)), after.prompt)

    def _count_ignored_budget(self, calls: ModelCalls) -> None:
        calls.counts["thinking_budgets_ignored"] += 1
        if not self._shared.said_budget_is_ignored:
            self._shared.said_budget_is_ignored = True
            log.warning("The agent's thinking.budget_tokens is ignored. Only its max_tokens ends a reply.")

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

    async def _await_opening(self, first: Mark) -> None:
        """Wait for the call that opened this task before. Another worker's may overtake it."""
        await self._order.wait_for_any()
        if not self._order.has_one_like(first):
            await self._order.wait_for_more(first)
            self._shared.openings_vary |= not self._order.has_one_like(first)

    async def _next_call(self, expected: Mark | None) -> ModelCall | End:
        """Wait for the call to answer next. In a replay, that is the one `expected`."""
        calls, running, shared = self._calls, self._running, self._shared
        assert calls is not None and running is not None
        await self._order.wait_for_any()
        shared.overlaps |= calls.overlapped
        if shared.overlaps or not (shared.openings or expected):  # the very first run has to show whether it does
            await self._order.wait_for_more(expected)
        self._spend(calls.tokens_of_others)
        calls.tokens_of_others = 0
        if running.ended.done() and (calls.answered or not calls.waiting):
            return running.ended.result()
        return self._order.choose(expected)

    async def _score(self, end: End, reply: Reply, flaw: str) -> Score:
        calls, (low, high) = self._calls, self.reward_range
        assert calls is not None
        if end.crash and not calls.last_refusal and self._is_lost(end, reply):
            return Score(low, end.raised.line)
        if end.crash or calls.unheard:
            raise self._fault(end, "stopped waiting for the actor's reply. Raise its client's timeout", flaw)
        score = read_score(end.said)
        if self._rubric:
            score = Score(await self._rubric.grade(self._transcript, self._task), score.reason if score else "")
        if score is None:
            raise self._fault(
                end,
                f"gave no reward: it ended with {end.said[-200:]!r}. Its last line of output, or the function's "
                'result, must be a finite number or {"reward": ...}. Or set envs.agent.rubric',
                flaw,
            )
        if not low <= score.reward <= high:
            raise RewardFault(
                f"The agent's reward {score.reward:g} is outside {low:g} to {high:g}. Set envs.agent.reward_range."
            )
        if score.reward == low and calls.last_refusal:  # our failure, which it has caught, is not the actor's
            raise self._fault(end, "gave up")
        self._outcome = (score.reward - low) / (high - low)
        return score

    def _is_lost(self, end: End, reply: Reply) -> bool:
        """Whether a crash only loses the episode. Each kind of exception is reported once, and all are counted."""
        assert self._calls is not None
        if reply.action == OVERFLOW:
            return True
        if not is_models_fault(end.raised, self._lose_on, reply, self._call.request):
            return False
        self._calls.counts["episodes_lost_on_exception"] += 1
        name = end.raised.names[0]
        # A check's made-up reply, or one that a splice moved to another prompt, says nothing of the actor.
        answered_this = reply.usage and reply.usage.prompt_characters == characters_in(self._call.request.prompt)
        if answered_this and name not in self._shared.losses:
            self._shared.losses.add(name)
            log.info("The agent raised %s, which gives the lowest reward; see envs.agent.lose_on.", name)
        return True

    def _fault(self, end: End, unless_crashed: str, flaw: str = "") -> EnvironmentFault:
        refusal = self._calls.last_refusal if self._calls else ""
        if refusal and end.crash:  # a traceback would say no more
            how = f"raised {end.raised.names[0]}" if end.raised.names else end.crash
            return EnvironmentFault(f"The agent {how}. Its last call was refused: {refusal}")
        sentences = [f"The actor's last reply {flaw}."] if flaw else []
        sentences.append(f"The agent {(end.crash or unless_crashed).removesuffix('.')}.")
        if refusal:
            sentences.append(f"Its last call was refused: {refusal}")
        if not end.crash.startswith("raised"):  # a traceback is in the first sentence already
            sentences.append(self.stderr_tail)
        if end.raised.names and self._calls and self._calls.answered:
            name = end.raised.names[0].rpartition(".")[2]
            sentences.append(f"If that is the model's fault, list {name} in envs.agent.lose_on.")
        return EnvironmentFault(" ".join(sentences))


def _counted(calls: ModelCalls) -> tuple[str, ...]:
    events = tuple(calls.counts.elements())
    calls.counts.clear()
    return events


def _names(setting: str, value: object) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"{setting} must be a name or a list of names.")
    return tuple(name.strip() for name in names)
