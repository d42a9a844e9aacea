name: Checks

on:
  push:
    branches: [main]
  pull_request:
  # `newest` follows torch's releases, which come whether or not anything is pushed.
  schedule:
    - cron: "0 5 * * 1"

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  nox:
    name: ${{ matrix.sessions }}, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # One stack per job: each takes about 6 GB of the runner's disk.
        include:
          - { sessions: lint types, python: "3.12" }
          - { sessions: tests_full, python: "3.13" }
          - { sessions: floor_full, python: "3.10" }
          - { sessions: newest, python: "3.13" }
          - { sessions: installs, python: "3.12" }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: ${{ matrix.python }}
          enable-cache: false
      - run: uvx nox -s ${{ matrix.sessions }}
