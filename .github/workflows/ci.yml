name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
        torch: [oldest, newest]
        exclude:
          - { python: "3.14", torch: oldest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install 'nox[uv]'
      - run: nox -s "tests-${{ matrix.python }}(torch='${{ matrix.torch }}')"

  checks:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session: [lint, typecheck, docs, slow, frameworks, writers]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install 'nox[uv]'
      - if: matrix.session == 'writers'
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends ffmpeg
      - run: nox -s ${{ matrix.session }}

  s3:
    name: s3 (untried)
    runs-on: ubuntu-latest
    continue-on-error: true # until it has passed once
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # the session installs SeaweedFS with it
        with:
          init-shell: none
      - run: pip install 'nox[uv]'
      - run: nox -s s3

  macos:
    name: macOS (untried)
    runs-on: macos-latest
    continue-on-error: true # until it has passed once
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install 'nox[uv]'
      - run: nox -s "tests-3.12(torch='newest')"
