"""All the checks, in order."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agentr.commands.adapters import given_adapter
from agentr.commands.check.environment import EnvironmentCheck, report_fault
from agentr.commands.check.findings import Findings
from agentr.commands.check.model import (
    check_replies,
    check_template,
    check_thinking,
    forecast,
    pilot_scripts,
    try_search,
)
from agentr.commands.runs import portable
from agentr.config import Settings, Train
from agentr.errors import EnvironmentFault
from agentr.export.tally import listing
from agentr.runtime.environments import Environments, open_environments
from agentr.runtime.policy import Model, open_policy
from agentr.samplers.backends import check_backend
from agentr.stages.given_rows import given_rows
from agentr.training.data import check_training_inputs
from agentr.wording import amount


async def check(settings: Settings, *, trains: bool = True) -> dict[str, Any]:
    settings, findings = portable(settings), Findings()
    check_training_inputs(settings.train, settings.warm_start.data)
    trains = trains and settings.backend != "openai"
    if settings.model:
        check_backend(settings.actor, adapters=bool(settings.adapter))
    else:
        findings.notes.append("No --model, so the template, the replies and the cost were not checked.")
    pilot = expected = None
    async with open_environments(settings.environments) as pools, open_policy(settings.actor) as policy:
        if settings.model:
            actor = Model(policy, given_adapter(settings.adapter))
            tasks = await pools.train_tasks(1)
            check_template(settings.actor, policy.today, findings)
            if not findings.problems and (trains or not settings.server):
                from agentr.commands.check.hardware import check_hardware

                check_hardware(settings.actor, findings, trains=trains)
            if not findings.problems:
                pilot = await try_search(actor, pools, settings.search, tasks, findings)
                await check_thinking(policy, settings.seed, settings.warm_start, pilot, findings)
                check_replies(pools, settings, pilot, findings)
                if trains:
                    from agentr.commands.check.training import check_training

                    await check_training(actor, settings.seed, settings.rl.max_logprob_gap, findings)
                else:
                    findings.notes.append("Training was not checked.")
                await policy.release()
                expected = await forecast(pools, settings, pilot, len(tasks), findings)
        for name, pool in pools.items():
            played = pilot_scripts(pilot, name) if pilot else []
            try:
                await EnvironmentCheck(pool, pools.spec, settings.search, findings, played).run()
            except EnvironmentFault as fault:
                report_fault(findings, name, fault)
        if settings.warm_start.data and not findings.problems:
            await _check_demonstrations(
                settings.warm_start.data, settings.warm_start_spec.training.train, pools, findings
            )
    return {"ok": not findings.problems, **asdict(findings), "forecast": expected}


async def _check_demonstrations(source: str, train: Train, envs: Environments, findings: Findings) -> None:
    if not Path(source).expanduser().exists():
        findings.notes.append(f"Only the first row of {source} was read, since a Hub dataset may be huge.")
        return
    await envs.hold_out_validation()
    await envs.keep_evaluation_out()
    dropped: Counter[str] = Counter()
    rows = await given_rows(source, train, envs, dropped)
    if not rows:
        remedy = "Write demonstrations of training tasks."
        findings.problem("demonstrations", f"No row of {source} can be trained ({listing(dropped)}).", remedy)
    elif +dropped:
        findings.notes.append(f"Rows of {source} are left out or changed ({listing(dropped)}).")
    findings.pass_unless_failed("demonstrations", f"{source} has {amount(len(rows), 'row')} to train on")
