name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    name: ${{ matrix.script }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        script: [test.sh, test-adapters.sh, test-agents.sh, test-4bit.sh, test-vllm.sh]
    env:
      PIP_NO_CACHE_DIR: "1" # a runner's disk is small
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA's libraries
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-java@v4 # for ScienceWorld
        if: matrix.script == 'test.sh'
        with:
          distribution: temurin
          java-version: "17"
      - run: scripts/${{ matrix.script }}
