#!/usr/bin/env bash
# Make .venv with the tested versions, unless it is up to date. Arguments are extras, such as dev or webshop.
set -euo pipefail
cd "$(dirname "$0")/.."

extras=("$@")
if command -v nvidia-smi >/dev/null && nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
    extras+=(vllm)
fi
list=$(IFS=,; echo "${extras[*]-}")
stamp=.venv/.installed
wanted="$list $(cat pyproject.toml scripts/constraints.txt | cksum)"
grep -qxF "$wanted" "$stamp" 2>/dev/null && exit 0

if [[ ! -x .venv/bin/python ]]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "Agent-R needs Python 3.11 or newer. Name one with PYTHON=/path/to/python3." >&2
        exit 2
    fi
    "$python" -m venv .venv
fi

constraints=scripts/constraints.txt
if [[ $list == *vllm* ]]; then  # vLLM sets its own versions of these
    constraints=.venv/constraints.txt
    grep -viE '^(torch|transformers|tokenizers|numpy|numba)==' scripts/constraints.txt >"$constraints"
    echo 'vllm==0.32.0' >>"$constraints"
fi
echo "Installing Agent-R into .venv${list:+, with $list}. This takes a few minutes, once." >&2
.venv/bin/python -m pip install --quiet --constraint "$constraints" --editable ".${list:+[$list]}" >&2
echo "$wanted" >>"$stamp"
