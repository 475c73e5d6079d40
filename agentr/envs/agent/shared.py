"""What all instances with the same settings use: the tasks, the endpoint and the program."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from agentr.chat.calls import to_json
from agentr.envs.agent.endpoint import Endpoint
from agentr.envs.agent.others import read_others
from agentr.envs.agent.processes import program_variables
from agentr.envs.agent.programs import MAX_TASK_BYTES, Command, Function, Program
from agentr.envs.agent.record import TurnRecord
from agentr.envs.agent.tasks import Tasks

_OPENINGS_KEPT = 4096


class Shared:
    def __init__(self, tasks: Any, command: Any, function: Any, others: Any, withheld: Sequence[str]) -> None:
        if (command is None) == (function is None):
            raise ValueError('set either command, such as "python agent.py", or function, such as agent.py:run.')
        self.program: Program = Function(function) if command is None else Command(command)
        self.others = read_others(others or {})
        self.endpoint = Endpoint(self.others)
        self.tasks = Tasks(tasks)
        for id, task in self.tasks.rows.items():
            if command is not None and len(to_json(task).encode()) > MAX_TASK_BYTES:
                raise ValueError(
                    f"the task {id!r} has over {MAX_TASK_BYTES:,} bytes, which AGENTR_TASK cannot hold. Move its "
                    "data to a file, or use function."
                )
        self.users = 0
        self.overlaps = False  # the program has been seen to make several calls at once
        self.openings: OrderedDict[tuple[str, int], TurnRecord] = OrderedDict()  # by task and seed
        self.said_budget_is_ignored = False
        self.openings_vary = False  # so that waiting for the same first call is of no use
        self.losses: set[str] = set()  # the exceptions that have been reported as the model's fault
        self._withheld = withheld
        self._starting = asyncio.Lock()

    async def ready(self) -> None:
        async with self._starting:
            if not self.endpoint.url:
                await self.endpoint.start()
                self.program.variables = program_variables(self._withheld, self.endpoint.url)
        await self.program.prepare()

    def keep_opening(self, task: str, seed: int, record: TurnRecord) -> None:
        """Remember how a task opened, so that an episode with no turn to replay opens like its siblings."""
        self.openings.setdefault((task, seed), record)
        if len(self.openings) > _OPENINGS_KEPT:
            self.openings.popitem(last=False)

    async def close(self) -> None:
        try:
            await self.program.close()
        finally:
            await self.endpoint.close()
