"""Agent-R: teach LLM agents to recover from their own mistakes."""

from typing import TYPE_CHECKING, Any

from agentr.api import build_trees, compare, diagnose, evaluate, rl, self_train, splice, train
from agentr.errors import AgentRError
from agentr.types import Step

if TYPE_CHECKING:
    from agentr.envs.tools import Tool, ToolEnv

__all__ = [
    "AgentRError", "Step", "Tool", "ToolEnv", "build_trees", "compare", "diagnose", "evaluate", "rl", "self_train",
    "splice", "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("Tool", "ToolEnv"):  # late, since they import pydantic
        from agentr.envs import tools

        return getattr(tools, name)
    raise AttributeError(f"module 'agentr' has no attribute {name!r}")
