"""tau2-bench's results. The policy is the system message, and the simulated user's own calls are left out."""

from collections.abc import Iterator
from typing import Any

from agentr.importers.fields import Fields, word
from agentr.importers.logs import Format, LogFile, Logged, Part


def _read(file: LogFile) -> Iterator[Logged]:
    for row in file.rows:
        environment = row["info"]["environment_info"]
        for simulation in row["simulations"]:
            yield _episode(simulation, environment, row.get("tasks") or [])


def _episode(simulation: Fields, environment: Fields, tasks: list[Fields]) -> Logged:
    task, grade = simulation["task_id"], simulation.get("reward_info") or {}
    items = [each for item in simulation.get("messages") or [] for each in item.get("tool_messages") or [item]]
    seen = [item for item in items if not _is_private(item)]
    messages: list[Any] = [{"role": "system", "content": environment["policy"]}]
    if not any(word(item["role"]) == "user" for item in seen):  # the agent works alone, on a ticket
        messages += ({"role": "user", "content": each["ticket"]} for each in tasks if each["id"] == task)
    for item in seen:
        message = {"role": item["role"], "content": item.get("content") or "", "tool_calls": item.get("tool_calls")}
        if word(item["role"]) == "tool":
            message |= {"tool_call_id": item.get("id"), "is_error": item.get("error")}
        messages.append(message)
    tools = [
        {"name": name, "description": tool.get("doc") or "", "parameters": tool.get("params")}
        for name, tool in (environment.get("tool_defs") or {}).items()
    ]
    scores = grade | (grade.get("reward_breakdown") or {})
    env = environment.get("domain_name")
    episode = Logged([Part(messages, tools)], task=task, env=env, reward=grade.get("reward"), scores=scores)
    episode.notes["left out: call or result of the simulated user"] += len(items) - len(seen)
    return episode


def _is_private(item: Fields) -> bool:
    return word(item.get("requestor")) == "user" or (word(item["role"]) == "user" and bool(item.get("tool_calls")))


FORMAT = Format("tau2-bench", lambda row, _: "simulations" in row and "info" in row, _read)
