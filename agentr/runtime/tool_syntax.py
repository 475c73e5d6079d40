"""Fit an environment's tools to the model's own way of calling them."""

from datetime import date

from agentr.config import Settings
from agentr.envs.pool import EnvPool
from agentr.envs.tools.grammar import ToolGrammar
from agentr.model.source import load_text


def fit_to_model(pool: EnvPool, settings: Settings) -> None:
    """Only a `ToolEnv` loads the tokenizer. The openai backend has none, so it keeps Agent-R1's protocol."""
    grammar = pool.grammar
    if isinstance(grammar, ToolGrammar) and grammar.adaptable and settings.model and settings.backend != "openai":
        syntax = load_text(settings, date.today()).template.call_syntax
        pool.grammar = grammar.fitted(syntax) if syntax else grammar
