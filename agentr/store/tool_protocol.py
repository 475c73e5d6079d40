"""The protocol for tool calls that a run began with. Its trees say which, since `auto` is only settled in a search."""

from collections.abc import Collection

from agentr.config import Settings
from agentr.store.run import Run
from agentr.store.trees import whole_tree

PROTOCOLS = ("native", "text", "verbatim")


def run_protocol(run: Run) -> str | None:
    """None if no stored tree has tools. One tree of each environment is read."""
    found: dict[str, str] = {}
    for iteration in run.iterations():
        for path in iteration.tree_paths():
            env = path.name.partition("-")[0]
            if env not in found and (tree := whole_tree(path)):
                found[env] = tree.tool_protocol
    return next((protocol for protocol in PROTOCOLS if protocol in found.values()), None)


def in_run_protocol(settings: Settings, run: Run, kept: Collection[str] = PROTOCOLS) -> Settings:
    """With `sampling.tools = auto` replaced by the run's own protocol, if that is one of `kept`."""
    protocol = run_protocol(run) if settings.sampling.tools == "auto" else None
    return with_protocol(settings, protocol) if protocol and protocol in kept else settings


def with_protocol(settings: Settings, protocol: str) -> Settings:
    return settings.model_copy(update={"sampling": settings.sampling.model_copy(update={"tools": protocol})})
