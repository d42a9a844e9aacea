name: GPU

# Not on pull requests, which would run a stranger's code on the owner's machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}

jobs:
  nox:
    # Without the variable this lands on a machine with no GPU and fails, rather than queueing
    # for a day or passing unseen.
    runs-on: ${{ vars.GPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    steps:
      - name: Require a GPU
        run: |
          nvidia-smi || {
            echo "::error::No GPU here. Set the variable GPU_RUNNER to a GPU runner's label."
            exit 1
          }
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.12"
          enable-cache: false
      - run: uvx nox -s gpu
