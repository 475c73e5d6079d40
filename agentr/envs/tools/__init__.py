"""Agent-R1's two parts: a `Tool` runs one call, and a `ToolEnv` decides the state, the rewards and the end."""

from agentr.envs.tools.env import ToolCall, ToolEnv
from agentr.envs.tools.tool import Tool

__all__ = ["Tool", "ToolCall", "ToolEnv"]
