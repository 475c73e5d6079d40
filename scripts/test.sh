#!/usr/bin/env bash
# Set up, then lint, check types and imports, and test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev ray sciworld webshop
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check .
mypy
lint-imports
pytest --numprocesses auto --maxprocesses 8 --dist loadfile "$@"
