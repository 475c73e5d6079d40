"""One module for each format of logs. Each has a `Format`, whose `read` respells a file as `Logged` or `Span`s.

To add one, write its module and list it here. The first that recognises a file's first row reads the file.
"""

from agentr.importers.formats import (
    atif,
    claude_code,
    conversations,
    gateway,
    inspect_ai,
    langfuse,
    langsmith,
    mini_swe_agent,
    openhands,
    opentelemetry,
    swe_agent,
    tau2_bench,
    verifiers,
)

FORMATS = (
    mini_swe_agent.FORMAT,
    verifiers.FORMAT,
    gateway.FORMAT,
    conversations.PLAIN,
    swe_agent.FORMAT,
    openhands.FORMAT,
    tau2_bench.FORMAT,
    atif.FORMAT,
    inspect_ai.FORMAT,
    claude_code.FORMAT,
    langsmith.FORMAT,
    opentelemetry.FORMAT,
    langfuse.FORMAT,
    conversations.TAU_BENCH,
    conversations.FORMAT,
)
OWN = "agentr-eval"  # our own files are read by `agentr.store`
NAMES = sorted({OWN, *(format.name for format in FORMATS)})
SPREAD = {"simulations": "info", "samples": "eval", "resourceSpans": ""}
