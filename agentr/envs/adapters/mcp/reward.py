"""The user's function that scores an episode.

`task` is the task's line, `answer` the last reply, and `messages` the prompt, calls, results and answer. `call` runs
any tool of the episode's server and returns its text; an async function awaits it.
"""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from copy import deepcopy
from pathlib import Path
from typing import Any

from agentr.chat.messages import Conversation
from agentr.envs.contract import checked_reward
from agentr.envs.user_files import import_file
from agentr.errors import AgentRError, RewardFault

_OFFERED = ("task", "answer", "messages", "call")
CallTool = Callable[..., Coroutine[Any, Any, str]]


class Reward:
    """The function is given those of `task`, `answer`, `messages` and `call` that it names."""

    def __init__(self, reference: Any) -> None:
        file, _, name = str(reference).rpartition(":")
        path = Path(file).expanduser().resolve()
        if not file.endswith(".py") or not path.is_file():
            raise ValueError(f"reward must name a function in a file that exists, as file.py:name, not {reference!r}.")
        try:
            function = getattr(import_file(path), name, None)
        except Exception as error:
            raise ValueError(f"reward: importing {file} failed with {type(error).__name__}: {error}") from error
        if not callable(function):
            raise ValueError(f"reward: {file} has no function named {name}.")
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._wanted = [name for name in _OFFERED if takes_all or any(each.name == name for each in parameters)]
        try:
            inspect.signature(function).bind(**dict.fromkeys(self._wanted))
        except TypeError as error:
            raise ValueError(f"reward: {name}() may ask for {', '.join(_OFFERED)}, by those names ({error}).") from None

    async def of(self, task: dict[str, Any], episode: Conversation, call: CallTool) -> float:
        """A plain function runs in a thread, and its `call` waits for the result."""
        loop, is_async = asyncio.get_running_loop(), inspect.iscoroutinefunction(self._function)

        def call_and_wait(tool: str, /, **arguments: Any) -> str:
            return asyncio.run_coroutine_threadsafe(call(tool, **arguments), loop).result()

        offered = {
            "task": deepcopy(task),
            "answer": episode.messages[-1].content,
            "messages": deepcopy([message.as_dict() for message in episode.messages]),
            "call": call if is_async else call_and_wait,
        }
        given = {name: offered[name] for name in self._wanted}
        try:
            if is_async:
                value = await self._function(**given)
            else:
                value = await asyncio.to_thread(self._function, **given)
        except AgentRError:
            raise
        except Exception as error:  # a second try would only repeat the tools' side effects
            raise RewardFault(f"The reward function raised {type(error).__name__}: {error}") from error
        reward = checked_reward(value, "reward")
        if not 0 <= reward <= 1:
            raise RewardFault(f"The reward function gave {reward:g}. It must lie from 0 to 1.")
        return reward
