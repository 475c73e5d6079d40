"""Agent-R: teach LLM agents to recover from their own mistakes."""

from agentr.api import build_trees, evaluate, self_train, splice, train
from agentr.errors import AgentRError
from agentr.types import Step

__all__ = ["AgentRError", "Step", "build_trees", "evaluate", "self_train", "splice", "train"]
