#!/usr/bin/env bash
# Test the Gymnasium and OpenEnv adapters against the real packages. Their pins clash with the training stack, so
# they get a virtual environment of their own, without torch. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

unset PYTHONDONTWRITEBYTECODE  # GEM takes seconds to compile, and each game starts a process
venv=.venv-adapters
packages=(gem-llm==0.1.0 openenv==0.10.0 aiohttp numpy orjson psutil pytest)

if [[ "$(cat "$venv/packages.txt" 2>/dev/null)" != "${packages[*]}" ]]; then
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check "${packages[@]}"
    echo "${packages[*]}" > "$venv/packages.txt"
fi

# A package that is absent would only make its tests skip.
"$venv/bin/python" -W ignore -c "import gem, openenv.core.env_server"
# pytest finds agentr through `pythonpath` in pyproject.toml.
exec "$venv/bin/python" -m pytest --noconftest -k real tests/envs/adapters/test_gym.py tests/envs/adapters/test_openenv_real.py "$@"
