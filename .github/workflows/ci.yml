name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0  # pip and pre-commit clone this checkout
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          # Both are put on PATH, and the last one is `python3`.
          python-version: |
            3.15
            3.14
      - uses: actions/setup-node@v7
        with:
          node-version: "26"
      - uses: mamba-org/setup-micromamba@v3
      # .ci/datasets creates a user namespace for Ray, which Ubuntu restricts to root by default.
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash .ci/run

  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: ./
