#!/usr/bin/env bash
# Test LoRA on a base of 4 bits, with the real bitsandbytes on a CPU. Arguments go to pytest.
# peft imports bitsandbytes wherever it is installed, and that asks the Hub for a kernel. So it stays out of .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev

packages=.venv-4bit
wanted=$(grep '^bitsandbytes==' scripts/constraints.txt)
if [[ ! -d $packages/${wanted/==/-}.dist-info ]]; then
    .venv/bin/python -m pip install --quiet --upgrade --no-deps --target "$packages" "$wanted"
fi
export PYTHONPATH=$PWD/$packages HF_HUB_OFFLINE=1
.venv/bin/python -c "import bitsandbytes" 2>/dev/null  # if it were absent, its tests would only skip
exec .venv/bin/pytest tests/training/test_four_bits.py "$@"
