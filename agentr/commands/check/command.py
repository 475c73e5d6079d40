"""All the checks, in order."""

from dataclasses import asdict
from typing import Any

from agentr.commands.check.environment import EnvironmentCheck, report_fault
from agentr.commands.check.findings import Findings
from agentr.commands.check.model import check_replies, check_template, fly_pilot, forecast
from agentr.commands.runs import portable
from agentr.config import Settings
from agentr.errors import EnvironmentFault
from agentr.runtime.session import open_session
from agentr.samplers.backends import check_backend
from agentr.training.data import check_training_inputs


async def check(settings: Settings) -> dict[str, Any]:
    settings, findings = portable(settings), Findings()
    check_training_inputs(settings)
    if settings.model:
        check_backend(settings, adapters=bool(settings.adapter))
    else:
        findings.notes.append("No --model, so the template, the replies and the cost were not checked.")
    pilot = expected = None
    async with open_session(settings) as session:
        if settings.model:
            tasks = await session.train_tasks(1)
            check_template(session, findings)
            if not findings.problems:
                pilot = await fly_pilot(session, tasks, findings)
                await session.release()
                check_replies(session, pilot, findings)
                expected = await forecast(session, pilot, len(tasks), findings)
        for name, pool in session.pools.items():
            try:
                await EnvironmentCheck(pool, settings, findings, pilot.scripts(name) if pilot else []).run()
            except EnvironmentFault as fault:
                report_fault(findings, name, fault)
    return {"ok": not findings.problems, **asdict(findings), "forecast": expected}
