"""Find the workers that did not earn a reward, for agents that run several side by side.

A worker's wrong replies lie on a good path whenever another worker made up for them. So each worker's replies are
swapped for those that it gave in failed episodes. If that costs nothing, its own earned nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from agentr.chat.messages import Conversation
from agentr.chat.turns import next_prompt
from agentr.envs.episode import Episode
from agentr.envs.plays import Diverged
from agentr.search.estimates import LEAST_DROP
from agentr.search.tree import Node, Tree

_SWAPS = 3


class _Exchange(NamedTuple):
    prompt: Conversation
    step: Node


Thread = list[_Exchange]  # one worker's conversation


class Workers:
    def __init__(self, tree: Tree, start: Episode | None) -> None:
        self._start = start
        rebuilds = start is not None and any(node.turn.prompt for node in tree.nodes)
        self._threads = {end: _threads(tree, end) for end in tree.nodes if end.finished and rebuilds}
        self._first_prompts = _independent_prompts(list(self._threads.values()))
        self._idle: dict[Node, set[Node]] = {}

    async def idle_steps(self, success: Node) -> set[Node]:
        """Return the steps of a good path whose worker did not earn its reward."""
        if self._first_prompts and success not in self._idle:
            threads = [thread for thread in self._threads[success] if thread[0].prompt in self._first_prompts]
            idle = [thread for thread in threads if not await self._earned(success, thread)]
            self._idle[success] = {exchange.step for thread in idle for exchange in thread}
        return self._idle.get(success, set())

    async def _earned(self, success: Node, worker: Thread) -> bool:
        goal = success.turn.outcome - LEAST_DROP
        failed = {
            _actions(thread): thread
            for end, threads in self._threads.items()
            for thread in threads
            if end.turn.outcome <= goal and thread[0].prompt == worker[0].prompt
        }
        failed.pop(_actions(worker), None)  # to swap its replies for themselves costs nothing
        others = [thread for thread in self._threads[success] if thread is not worker]
        for instead in list(failed.values())[:_SWAPS]:
            if await self._falls_short([*others, instead], goal):
                return True
        return False

    async def _falls_short(self, threads: Sequence[Thread], goal: float) -> bool:
        """Answer each prompt as one of the threads did. A replay that breaks off among the workers shows nothing."""
        assert self._start is not None
        scripts = [list(thread) for thread in threads]
        workers = [script for script in scripts if script[0].prompt in self._first_prompts]
        with closing(self._start.at([])) as episode:
            while not episode.done:
                script = next((each for each in scripts if each and each[0].prompt == episode.conversation), None)
                if script is None:
                    return not any(workers)  # what they handed on has changed
                turn = script.pop(0).step.turn
                try:
                    await episode.take(turn.as_reply(), stored_observation=turn.observation)
                except Diverged:
                    return False
        return episode.outcome <= goal


def _threads(tree: Tree, end: Node) -> list[Thread]:
    """Sort a path's steps into conversations: a step belongs to the one whose last reply its prompt goes on from."""
    threads: list[Thread] = []
    turns = end.turns()
    for step in end.path():
        prompt = next_prompt(tree.opening, turns[: step.depth - 1])
        thread = next((each for each in threads if _goes_on(each[-1], prompt)), None)
        if thread is None:
            threads.append(thread := [])
        thread.append(_Exchange(prompt, step))
    return threads


def _goes_on(last: _Exchange, prompt: Conversation) -> bool:
    size = len(last.prompt.messages)
    if len(prompt.messages) <= size or prompt.messages[:size] != last.prompt.messages:
        return False
    reply, turn = prompt.messages[size], last.step.turn
    return reply.content == turn.reply and [(c.name, c.arguments) for c in reply.tool_calls] == [
        (c.name, c.arguments) for c in turn.calls
    ]


def _independent_prompts(paths: Sequence[list[Thread]]) -> set[Conversation]:
    """Return the first prompts that every path holds, if one of them came after different replies."""
    counts = Counter(prompt for threads in paths for prompt in {thread[0].prompt for thread in threads})
    everywhere = {prompt for prompt, count in counts.items() if count == len(paths)}
    states: dict[Conversation, set[Node | None]] = defaultdict(set)
    for threads in paths:
        for thread in threads[1:]:
            states[thread[0].prompt].add(thread[0].step.parent)
    return everywhere if any(len(states[prompt]) > 1 for prompt in everywhere) else set()


def _actions(thread: Thread) -> tuple[str | None, ...]:
    return tuple(exchange.step.turn.action for exchange in thread)
