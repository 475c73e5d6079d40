"""Does the chat template work, do replies parse, and what will the full run cost?"""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from agentr.chat.grammar import DEFAULT_GRAMMAR
from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import answer_start, format_reply
from agentr.commands.check.environment import report_fault
from agentr.commands.check.findings import Findings
from agentr.commands.check.transcripts import Script
from agentr.config import ModelSpec, Search, Settings, WarmStart, scheduled
from agentr.envs.tools.grammar import ToolGrammar
from agentr.errors import EnvironmentFault, RequestFault, UsageError
from agentr.model.source import load_text
from agentr.revise.evidence import ValueJudge
from agentr.revise.splicer import Splicer
from agentr.revise.tree_rows import tree_rows
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model, Policy
from agentr.search.grow import grow_tree
from agentr.search.tree import Tree
from agentr.seeds import derive_seed
from agentr.types import Task

_PILOT_TREES = 3  # for each environment
_PILOT_SECONDS = 40.0
_ENVIRONMENT_WORK = ("env_resets", "env_steps", "tool_runs")
_PARSED_SHARE = 0.8
_WARM_START = "Use a stronger model, or a warm start: --set warm_start.demonstrations=10"


@dataclass
class Pilot:
    search: Search
    started: int
    trees: list[Tree] = field(default_factory=list)
    openings: dict[Task, Conversation] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)  # of trees that ran out of time too
    seconds: float = 0.0

    def scripts(self, env: str) -> list[Script]:
        """Return the best episode of each tree, for the environment's own checks."""
        ends = ((tree, max(tree.nodes, key=lambda n: (n.turn.outcome, n.depth))) for tree in self.trees)
        return [
            Script(tree.task, tree.seed, [turn.action for turn in end.turns() if turn.action])
            for tree, end in ends
            if tree.env == env
        ]


def check_template(spec: ModelSpec, today: date, findings: Findings) -> None:
    if spec.backend == "openai":
        findings.notes.append("The server applies the chat template, so it was not checked.")
        return
    remedy = "Use an instruction-tuned model, or give its tokenizer a chat template."
    replies = [format_reply("north"), format_reply("south", "That was wrong."), format_reply("east")]
    messages = [Message("system", "Find the exit."), Message("user", "A hall.")]
    for index, reply in enumerate(replies):
        messages += (Message("assistant", reply, index > 0), Message("user", f"Room {index}."))
    try:
        template = load_text(spec, today).template
        rows = template.rows(Conversation(tuple(messages[:-1])))
    except UsageError as error:
        findings.problem("chat template", str(error), remedy)
        return
    trained = template.decode([id for row in rows for id, loss in zip(row.ids, row.trained, strict=True) if loss])
    if "north" in trained or "Room" in trained or not all(reply in trained for reply in replies[1:]):
        findings.problem("chat template", f"It would train {trained!r}, not the marked replies alone.", remedy)
    if len(rows) > 1:
        findings.notes.append("The chat template rewrites history, so each trained turn is a sequence of its own.")
    findings.pass_unless_failed("chat template", "loss falls on the marked replies alone")


async def run_pilot(model: Model, pools: Environments, full: Search, tasks: list[Task], findings: Findings) -> Pilot:
    """Grow a few small trees, and then the same at full size, if that fits in the time left."""
    chosen = [task for name in pools for task in [t for t in tasks if t.env == name][:_PILOT_TREES]]
    policy = await model.load()
    greeting = Conversation((Message("user", "Hello."),))
    await policy.actor(chosen[0]).complete(greeting, 0, 1, 0.0)  # so that loading is not timed
    small = full.model_copy(update={"simulations": 1, "rollouts": min(full.rollouts, 2)})
    pilot = await _build_trees(policy, pools, chosen, small, findings, _PILOT_SECONDS)
    left = _PILOT_SECONDS - pilot.seconds
    if small != full and len(pilot.trees) == len(chosen) and pilot.seconds * _scale(small, full) < left:
        larger = await _build_trees(policy, pools, chosen, full, findings, left)
        if len(larger.trees) == len(chosen):
            return larger
    return pilot


def _scale(pilot: Search, full: Search) -> float:
    return full.simulations * full.rollouts / (pilot.simulations * pilot.rollouts)


async def _build_trees(
    policy: Policy,
    pools: Environments,
    tasks: list[Task],
    search: Search,
    findings: Findings,
    seconds: float,
) -> Pilot:
    pilot, started = Pilot(search, len(tasks)), time.monotonic()

    async def build(task: Task) -> None:
        actor = policy.actor(task)
        try:
            start = await pools.start(task, 1)
            pilot.openings[task] = start.opening
            pilot.trees.append(await grow_tree(actor, start, search, derive_seed(pools.seed, *task)))
        except EnvironmentFault as fault:
            report_fault(findings, task.env, fault)
        except RequestFault as fault:
            findings.problem("requests", str(fault), "See the server's log.")
        finally:
            pilot.counts.update(actor.counts)

    before = _environment_work(pools)
    running = [asyncio.create_task(build(task)) for task in tasks]
    try:
        done, _ = await asyncio.wait(running, timeout=seconds)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    for task in done:
        task.result()
    pilot.seconds = time.monotonic() - started
    pilot.counts.update(_environment_work(pools) - before)
    return pilot


def _environment_work(pools: Environments) -> Counter[str]:
    """Count resets, steps and tool runs, replays included."""
    return Counter({key: sum(pool.counts[key] for pool in pools.values()) for key in _ENVIRONMENT_WORK})


async def check_thinking(policy: Policy, seed: int, warm_start: WarmStart, pilot: Pilot, findings: Findings) -> None:
    """Where many replies were cut off, see whether the model was still reasoning."""
    sampling, cut, calls = policy.spec.sampling, pilot.counts["replies_truncated"], pilot.counts["model_calls"]
    if cut <= (1 - _PARSED_SHARE) * calls:
        return
    replies = await asyncio.gather(*(
        policy.actor(task).complete(opening, seed, sampling.max_tokens, sampling.temperature)
        for task, opening in pilot.openings.items()
    ))  # fmt: skip
    if not any(each and each.cut_short and (each.reasoning or answer_start(each.text) is None) for each in replies):
        return
    problem = f"The model thinks first, and {cut} of {calls} replies were cut off at {sampling.max_tokens} tokens."
    remedy = (
        "Turn thinking off with --set sampling.template.enable_thinking=false, or raise sampling.max_tokens and "
        "splice.judge_max_tokens to some thousands."
    )
    if warm_start.demonstrations or warm_start.data:
        findings.notes.append(f"{problem} The warm start may change that. If not: {remedy}")
    else:
        findings.problem("thinking", problem, remedy)


def check_replies(pools: Environments, settings: Settings, pilot: Pilot, findings: Findings) -> None:
    counts = pilot.counts
    for env, protocol in {tree.env: tree.tool_protocol for tree in pilot.trees}.items():
        if protocol or isinstance(pools[env].grammar, ToolGrammar):
            way = "native, in the model's own form" if protocol == "native" else "text"
            findings.notes.append(f"Tool calls in {env} are {way}.")
    if counts["context_overflows"]:
        problem = f"{counts['context_overflows']} pilot rollouts overflowed the context."
        findings.problem("context", problem, "Raise sampling.context, or lower search.depth.")
    calls, cut_off = counts["model_calls"], counts["replies_truncated"]
    if not calls:
        return
    share = 1 - counts["replies_without_action"] / calls
    parsed = f"{share:.0%} of {calls} replies hold an action"
    if settings.warm_start.demonstrations or settings.warm_start.data:
        findings.notes.append(f"The pilot ran before the warm start, so its figures are rough; {parsed}.")
        return
    if share < _PARSED_SHARE:
        remedy = "Ask for the reply format in the instructions"
        if all(pool.grammar is DEFAULT_GRAMMAR for pool in pools.values()):
            remedy = "Ask for 'Action: ...' in the instructions"
        if cut_off > counts["replies_without_action"] / 2:
            remedy += ", and raise sampling.max_tokens"
        findings.problem("replies", f"Only {parsed}.", f"{remedy}. {_WARM_START}")
    elif cut_off > (1 - _PARSED_SHARE) * calls:
        # An agent's program takes any text as an action, even an unfinished one.
        findings.notes.append(
            f"{cut_off} of {calls} replies were cut off, and would not be trained. Raise sampling.max_tokens."
        )
    findings.pass_unless_failed("replies", parsed)
    alpha = scheduled(settings.splice.alpha, 1)
    best = max((tree.best_outcome for tree in pilot.trees), default=alpha)
    if best < alpha:
        findings.notes.append(
            f"No pilot tree reached alpha {alpha} (best {best:.2f}): expect few samples. {_WARM_START}"
        )


async def forecast(settings: Settings, pilot: Pilot, tasks: int, findings: Findings) -> dict[str, Any]:
    """Scale the pilot's means to the full search. Judging and training come on top."""
    search = settings.search
    per_tree = _scale(pilot.search, search) / pilot.started
    if search.max_calls and pilot.counts["model_calls"]:
        per_tree = min(per_tree, search.max_calls / pilot.counts["model_calls"])
    samples = 0.0
    for tree in pilot.trees:
        rows = await tree_rows(Splicer(tree, settings.splice, 1, settings.seed), ValueJudge(tree, settings.splice))
        kinds = Counter[str](row.kind for row in rows.samples)
        for kind, cap in (("revision", settings.splice.max_pairs), ("good", settings.splice.max_good)):
            samples += min(cap, kinds[kind] * _scale(pilot.search, search)) / len(pilot.trees)
    if len(pilot.trees) < pilot.started:
        findings.notes.append(
            f"Only {len(pilot.trees)} of {pilot.started} pilot trees finished: the forecast is a floor."
        )
    trees = tasks * max(1, settings.iters)
    figures = {
        key: pilot.counts[key] for key in ("model_calls", "prompt_tokens", "completion_tokens", *_ENVIRONMENT_WORK)
    }
    scaled = {key: round(value * per_tree * trees) for key, value in (figures | {"seconds": pilot.seconds}).items()}
    return {"iterations": max(1, settings.iters), "trees": trees, **scaled, "samples": round(samples * trees)}
