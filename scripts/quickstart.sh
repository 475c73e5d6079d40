#!/usr/bin/env bash
# Set up, then run the quickstart. Arguments go to agentr self-train.
set -euo pipefail
home=$(dirname "$0")/..
"$home/scripts/setup.sh"
exec "$home/.venv/bin/agentr" self-train "$@"
