"""Scripted worlds whose true values are computed exactly, and an environment and a model that play them."""

import random
import string
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

from agentr.chat.messages import Call, Conversation, Message
from agentr.chat.replies import Reply
from agentr.chat.verdicts import QUESTION
from agentr.envs.agent.grammar import REFLECTION_ACTION, AgentGrammar
from agentr.envs.agent.steps import feedback_on, with_reply
from agentr.envs.contract import Played
from agentr.samplers.base import Completion, Request
from agentr.types import Step

HARM = 0.1  # a step is harmful if it lies this far below the actor's other replies
JUDGE_ACCURACY = 0.8
CHATTER = " ~"  # free text follows it, which the world ignores
_ONE_TEXT = {"type": "object", "properties": {"x": {"type": "string"}}}


class Next(NamedTuple):
    state: Any
    result: str = ""
    reward: float | None = None  # the mean, if the episode has ended
    wasted: bool = False


class Place(NamedTuple):
    state: Any
    turns: int  # that are left


class World:
    """One task: what the actor may reply in each state, how likely each reply is, and what comes of it."""

    start: Any
    turns = 10
    tools: Sequence[str] = ()  # an action that opens with one of these is sent as a call
    chatters = False  # whether no two replies are the same

    def __init__(self, task: int) -> None:
        self.task = task
        self.value = cache(self._value)
        self.places: dict[Hashable, Place] = {}  # of each prompt that was sent

    def policy(self, state: Any) -> dict[str, float]:
        raise NotImplementedError

    def step(self, state: Any, action: str) -> Next:
        raise NotImplementedError

    def prompt(self, state: Any, past: Sequence[tuple[str, str]]) -> list[Message] | None:
        """Return a prompt that the agent builds anew from its actions and results, or None to add to the last one."""
        return None

    def draw_reward(self, mean: float, rng: random.Random) -> float:
        return mean

    def advance(self, place: Place, action: str) -> tuple[Place, Next]:
        after = self.step(place.state, action)
        if after.reward is None and place.turns == 1:
            after = after._replace(reward=0.0)
        return Place(after.state, place.turns - 1), after

    def value_after(self, place: Place, action: str) -> float:
        following, after = self.advance(place, action)
        return self.value(following) if after.reward is None else after.reward

    def _value(self, place: Place) -> float:
        policy = self.policy(place.state)
        return sum(chance * self.value_after(place, action) for action, chance in policy.items()) / sum(policy.values())

    def is_error(self, place: Place, action: str) -> bool:
        """Tell whether a step is truly harmful or wasted."""
        if self.step(place.state, action).wasted:
            return True
        others = {other: chance for other, chance in self.policy(place.state).items() if other != action and chance}
        before = sum(chance * self.value_after(place, other) for other, chance in others.items())
        return bool(others) and before / sum(others.values()) - self.value_after(place, action) >= HARM

    def can_succeed_and_err(self) -> bool:
        seen, waiting, errs, succeeds = set(), [Place(self.start, self.turns)], False, False
        while waiting:
            place = waiting.pop()
            for action in (action for action, chance in self.policy(place.state).items() if chance):
                following, after = self.advance(place, action)
                errs, succeeds = errs or self.is_error(place, action), succeeds or (after.reward or 0) >= 0.5
                if after.reward is None and following not in seen:
                    seen.add(following)
                    waiting.append(following)
        return errs and succeeds


def action_of(text: str, calls: Sequence[Call]) -> str:
    """Read a reply as an agent would: its call, or else its last line."""
    said = f"{calls[0].name} {calls[0].arguments['x']}" if calls else text.rpartition("\n")[2]
    return said.partition(CHATTER)[0].strip()


def key_of(prompt: Sequence[Message]) -> Hashable:
    return tuple(
        action_of(each.content, each.tool_calls) if each.role == "assistant" else each.content for each in prompt
    )


class Program:
    """Plays worlds as `--env agent` plays a user's program, without its server."""

    instructions = ""
    reflection_action = REFLECTION_ACTION
    blocking = False
    inline_reflections = True

    def __init__(self, worlds: Sequence[World]) -> None:
        self._worlds = worlds
        self.reply_grammar = AgentGrammar(())

    def tasks(self, split: str) -> list[str]:
        return [str(number) for number in range(len(self._worlds))]

    def reset(self, task: str, seed: int) -> str:
        self._world = world = self._worlds[int(task)]
        self._seed, self._place = seed, Place(world.start, world.turns)
        self._past: tuple[tuple[str, str], ...] = ()
        tools = tuple({"type": "function", "function": {"name": name, "parameters": _ONE_TEXT}} for name in world.tools)
        first = world.prompt(world.start, ()) or [Message("system", "Help."), Message("user", f"Do job {world.task}.")]
        self._send(Conversation(tuple(first), tools))
        self.reply_grammar = AgentGrammar(tools, first=self._prompt)
        return first[-1].content

    def _send(self, prompt: Conversation) -> None:
        self._prompt = prompt
        self._world.places.setdefault(key_of(prompt.messages), self._place)

    def step(self, action: str) -> Step:
        return self.step_message(self.reply_grammar.reply_for(action), "").step

    def step_message(self, reply: Reply, recorded: str) -> Played:
        world, action, said = self._world, action_of(reply.text, reply.calls), with_reply(self._prompt, reply)
        self._place, after = world.advance(self._place, action)
        self._past += ((action, after.result),)
        if after.reward is not None:
            rng = random.Random(f"{self._seed} {self._past} {reply.action}")
            return Played(Step("The episode has ended.", world.draw_reward(after.reward, rng), True))
        if rebuilt := world.prompt(after.state, self._past):
            self._send(Conversation(tuple(rebuilt), said.tools))
        elif calls := said.messages[-1].tool_calls:
            self._send(said.followed_by(Message("tool", after.result, tool_call_id=calls[0].id)))
        else:
            self._send(said.followed_by(Message("user", after.result)))
        feedback = feedback_on(said, self._prompt)
        return Played(Step("\n".join(feedback.texts), 0.0, False), prompt=feedback.prompt)

    def snapshot(self) -> Any:
        return self._place, self._past, self._prompt

    def restore(self, state: Any) -> None:
        self._place, self._past, self._prompt = state


class Player:
    """The model of one world. It follows the world's policy, and as a judge it is right four times in five."""

    def __init__(self, world: World) -> None:
        self._world = world

    async def sample(self, request: Request) -> Completion:
        world, rng = self._world, random.Random(request.seed)
        if request.messages[-1].content.endswith(QUESTION):
            return self._verdict(request.messages, rng)
        policy = world.policy(world.places[key_of(request.messages)].state)
        (action,) = rng.choices(list(policy), list(policy.values()))
        if world.chatters:
            action += CHATTER + "".join(rng.choices(string.ascii_lowercase, k=8))
        name, _, argument = action.partition(" ")
        return Completion("", calls=(Call(name, {"x": argument}),)) if name in world.tools else Completion(action)

    def _verdict(self, messages: Sequence[Message], rng: random.Random) -> Completion:
        last = max(index for index, message in enumerate(messages) if message.role == "assistant")
        bad = is_wrong_reply(self._world, messages[:last], messages[last])
        return Completion("Judgement: Bad" if bad == (rng.random() < JUDGE_ACCURACY) else "Judgement: Good")


def is_wrong_reply(world: World, prompt: Sequence[Message], reply: Message) -> bool:
    return world.is_error(world.places[key_of(prompt)], action_of(reply.content, reply.tool_calls))
