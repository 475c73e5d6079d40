#!/usr/bin/env bash
# Set up, then lint, check types and imports, and test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev mcp ray sciworld webshop
export PATH="$PWD/.venv/bin:$PATH"
# For the BFCL example. Its pins clash with ours, and what the example uses needs none of them.
pip install --quiet --disable-pip-version-check --no-deps bfcl-eval==2026.3.23
ruff check .
ruff format --check .
mypy
lint-imports
pytest --numprocesses auto --maxprocesses 8 --dist loadfile "$@"
