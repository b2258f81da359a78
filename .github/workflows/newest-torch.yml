# We rely on a few of torch's internals (docs/contributing/architecture.md), so each release is tried early.
name: Newest torch

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install 'nox[uv]'
      - run: nox -s newest_torch
