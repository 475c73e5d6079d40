#!/usr/bin/env bash
# Install the wheel, and this repository's git URL, each into a new environment, and diagnose and self-train
# from an empty folder.
set -euo pipefail
cd "$(dirname "$0")/.."
home=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git clone --quiet . "$work/source"
python3 -m pip wheel --quiet --no-deps --wheel-dir "$work" "$work/source"
for source in "$work"/agent_r-*.whl "git+file://$home"; do
    rm -rf "$work/venv" "$work/empty"
    python3 -m venv "$work/venv"
    "$work/venv/bin/pip" install --quiet --no-compile --constraint scripts/constraints.txt "$source"
    mkdir "$work/empty"
    (cd "$work/empty" && "$work/venv/bin/agentr" self-train --iters 1 --tasks 8 --set eval.tasks=2)
    test -s "$work/empty/runs/quickstart/iter-01/adapter/adapter_model.safetensors"
    (cd "$work/empty" && "$work/venv/bin/agentr" diagnose runs/quickstart)
    test -s "$(find "$work/empty/runs" -name diagnosis.json)"
    echo "ok: $source"
done
