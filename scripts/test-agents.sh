#!/usr/bin/env bash
# Search and splice agents on the real frameworks. They run as programs of their own, so they get their own virtual
# environment, and Agent-R runs from .venv. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

unset PYTHONDONTWRITEBYTECODE  # each episode starts a process, which would compile its framework again
venv=.venv-agents
packages=(
    openai==3.76.1 openai-agents==0.28.0 langgraph==1.3.6 langchain-openai==1.8.11 smolagents==1.26.0
    "pydantic-ai-slim[openai]==2.82.0" anthropic==2.25.0
)

[[ -x .venv/bin/pytest ]] || scripts/setup.sh dev
if [[ "$(cat "$venv/packages.txt" 2>/dev/null)" != "${packages[*]}" ]]; then
    .venv/bin/python -m venv --without-pip "$venv"
    .venv/bin/python -m pip --python "$venv/bin/python" install --quiet --no-compile "${packages[@]}"
    echo "${packages[*]}" > "$venv/packages.txt"
fi

export AGENTS_PYTHON="$PWD/$venv/bin/python" OPENAI_AGENTS_DISABLE_TRACING=1 LANGSMITH_TRACING=false HF_HUB_OFFLINE=1
exec .venv/bin/pytest --numprocesses auto --maxprocesses 5 tests/envs/agent/test_frameworks.py "$@"
