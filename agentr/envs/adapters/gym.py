r"""A Gymnasium-style text environment, such as one of GEM's games.

Many of these draw from the global generators of `random` and numpy, which every thread of a process shares. So each
instance plays in a process of its own, where nothing else can draw, and where a hung game can be killed.

`reset(seed=)` must return `(text, info)`, and `step(text)` must return `(text, reward, terminated, truncated, info)`.
`info["suffix"]` is added to the observation, and `info["action_is_valid"] = False` marks a refusal. Each process plays
one episode at a time, and seeds `random` and `numpy.random` before each reset, so global draws cannot cross episodes.

The outcome is the first of these that applies:

1. With `reward_range`, the sum of the rewards, scaled by it.
2. `info["is_success"]` or `info["success"]`, as 0 or 1.
3. For GEM, 1 if the rewards add up to 1, else 0. For partial credit, set `reward_range = [-0.1, 1]`.
4. The sum of the rewards. Outside 0 to 1 it is an error.

For GEM, an action is wrapped in `\boxed{}` unless it has one. A malformed action ends the game and is marked as
refused; GEM gives no sign of other invalid moves.
"""

import asyncio
import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentr.envs.adapters.options import INSTRUCTIONS, MAX_INSTANCES, MAX_REPLY_BYTES, Ids, Splits, seed_task
from agentr.envs.contract import checked_step, scaled_outcome
from agentr.envs.options import number_range, whole
from agentr.errors import EnvironmentFault, UsageError
from agentr.processes import supervised
from agentr.types import Step

_GEM = "gem:make"
_GEM_FORMAT_PENALTY = -0.1
_WORKER = Path(__file__).with_name("gym_worker.py")
# Run as a script, the worker would find this file when a game imports `gym`.
_RUN_WORKER = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"


class GymText:
    """A Gymnasium-style text game, such as GEM's, in any Python.

    Args:
        make: This builds the environment: `module:name` or `file.py:name`, such as `gymnasium:make` or a class.
        id: This is its first argument, which GEM needs.
        arguments: This table holds its keyword arguments.
        python: This interpreter runs it, and does not need Agent-R. The default is Agent-R's own.
        processes: So many processes may run at once.
        instructions: This is the system prompt, by default just the form of a reply.
        reward_range: These are the lowest and the highest sum of rewards.
        train: These are the training ids, as ranges such as `"0-99,120"` or as a file.
        test: These are the test ids, likewise.
    """

    blocking = False

    def __init__(
        self,
        id: str | None = None,
        make: str = _GEM,
        arguments: Mapping[str, Any] | None = None,
        python: str | None = None,
        processes: int = 4,
        instructions: str = INSTRUCTIONS,
        reward_range: Sequence[float] | None = None,
        train: Ids | None = None,
        test: Ids | None = None,
    ) -> None:
        source, _, name = str(make).rpartition(":")
        if not source or not name.isidentifier():
            raise ValueError(f"make must be module:name or file.py:name, such as gymnasium:make, not {make!r}.")
        if source.endswith(".py"):
            source = str(Path(source).expanduser().absolute())
        self._is_gem = make == _GEM
        if self._is_gem and id is None:
            raise ValueError("set id to a GEM game, such as game:Sokoban-v0-easy, or make to your own class.")
        if not isinstance(arguments, Mapping | None):
            raise ValueError("arguments must be a table, such as arguments.max_turns=10.")
        self._python, search_path = sys.executable, sys.path
        if python is not None:
            interpreter = shutil.which(Path(str(python)).expanduser())
            if interpreter is None:
                raise ValueError(f"python: there is no program {python}. Name a virtual environment's bin/python.")
            self._python, search_path = str(interpreter), []
        positional = [] if id is None else [id]
        self._recipe = (search_path, f"{source}:{name}", positional, dict(arguments or {}))
        self._label = str(id or make)
        self._range = None if reward_range is None else number_range("reward_range", reward_range)
        self._splits = Splits(train, test)
        self.instructions = instructions
        self.max_instances = whole("processes", processes, 1, MAX_INSTANCES)
        self.credit = f"{id} from GEM (Liu et al., 2025), Apache-2.0." if self._is_gem else ""
        self._process: asyncio.subprocess.Process | None = None
        self._awaiting_reply = False
        self._total = 0.0
        self._success: bool | None = None

    async def tasks(self, split: str) -> list[str]:
        await self._start()  # so that a wrong id or a missing package shows before a model loads
        return self._splits.tasks(split)

    def resolve_task(self, task: str) -> str:
        return seed_task(task)

    async def reset(self, task: str, seed: int) -> str:
        """Gymnasium has one seed for the layout and the noise. The task is that seed, so `seed` is not used."""
        await self._start()
        self._total, self._success = 0.0, None
        return str((await self._ask("reset", int(seed_task(task))))["observation"])

    async def step(self, action: str) -> Step:
        if self._is_gem and "\\boxed{" not in action:
            action = f"\\boxed{{{action}}}"
        reply = await self._ask("step", action)
        malformed = self._is_gem and reply["reward"] == _GEM_FORMAT_PENALTY
        step = checked_step(
            Step(reply["observation"], reply["reward"], reply["done"], reply["valid"] and not malformed)
        )
        self._total += step.reward
        self._success = reply["success"]
        return step

    def outcome(self) -> float:
        if self._range is not None:
            return scaled_outcome(self._total, self._range)
        if self._success is not None:
            return float(self._success)
        if self._is_gem:  # a win adds up to 1; a game lost at its turn limit may still earn nearly as much
            return float(self._total >= 1 - 1e-6)
        return scaled_outcome(self._total, (0.0, 1.0))

    async def close(self) -> None:
        process = self._process
        if process is None:
            return
        try:
            if not self._awaiting_reply:
                with suppress(EnvironmentFault, TimeoutError):
                    await asyncio.wait_for(self._ask("close"), 5)
        finally:
            self._process = None
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

    async def _start(self) -> None:
        if self._process is not None and self._process.returncode is None:
            return
        self._process = await asyncio.create_subprocess_exec(
            *supervised([self._python, "-c", _RUN_WORKER, str(_WORKER)]),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | {"PYTHONHASHSEED": "0"},  # so that sets of strings have one order in every process
            limit=MAX_REPLY_BYTES,
            start_new_session=True,  # Ctrl-C is for the run
        )
        reply = await self._exchange("make", *self._recipe)
        if "error" in reply:
            await self.close()
            remedy = "Check id, make and arguments."
            if reply["error"].startswith("ModuleNotFoundError"):
                package = "gem-llm" if self._is_gem else "its package"
                remedy = f"Install {package}, or set envs.gym.python to a Python that has it."
            raise UsageError(f"Cannot make {self._label}: {reply['error'].rstrip('.')}. {remedy}")

    async def _ask(self, method: str, *arguments: Any) -> dict[str, Any]:
        reply = await self._exchange(method, *arguments)
        if "error" in reply:
            raise EnvironmentFault(f"{self._label}: {method}() raised {reply['error']}")
        return reply

    async def _exchange(self, *request: Any) -> dict[str, Any]:
        process = self._process
        if process is None or process.stdin is None or process.stdout is None:
            raise EnvironmentFault(f"{self._label} has no episode. Call reset() first.")
        self._awaiting_reply = True
        line = b""
        with suppress(ConnectionError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            await process.stdin.drain()
            line = await process.stdout.readline()
        if not line:
            raise EnvironmentFault(f"The process of {self._label} ended during {request[0]}().")
        self._awaiting_reply = False
        return dict(json.loads(line))
