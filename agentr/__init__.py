"""Agent-R: teach LLM agents to recover from their own mistakes."""

from agentr.errors import AgentRError
from agentr.types import Step

__all__ = ["AgentRError", "Step"]
