name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
  schedule:
    - cron: "0 4 * * 1"

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the takeover tests run the released commit
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.11
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: sudo apt-get update -qq
      - run: sudo -H env "PATH=$PATH" scripts/test # without root, the tests that need a box skip

  laptops:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.10", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: |
          python -m venv .venv
          python -m pip install uv
          python -m uv pip install --python .venv -e '.[examples]' --group dev
      - run: scripts/portable
      - if: runner.os != 'Windows' # which has no `local` box
        run: scripts/quickstart

  long:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        command: [scripts/test --all, scripts/installs, scripts/notebooks, scripts/soak]
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip cannot install from a shallow clone
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.11
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: sudo apt-get update -qq
      - run: sudo -H env "PATH=$PATH" scripts/setup dev
      - run: sudo -H env "PATH=$PATH" ${{ matrix.command }}
