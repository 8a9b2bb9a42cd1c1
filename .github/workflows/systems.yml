# The systems that .ci/run does not cover.
name: Other systems

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-15, windows-2025, ubuntu-24.04-arm]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    env:
      OMP_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: A user's first commands
        run: python scripts/test.py -v --full tests/portability/test_first_commands.py

      - name: The CPU's kernels, files, processes and the server
        if: ${{ !cancelled() }}
        run: python scripts/test.py -q -n auto --dist worksteal @tests/portability/everywhere.txt

      - name: The metal backend
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: python scripts/test.py -q tests/metal
