name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      gaudi:
        description: Also run on the self-hosted Gaudi host
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", vllm: 0.26.0, run: .ci/run }
          - { python: "3.11", vllm: 0.30.0, run: scripts/test tests/engine tests/runner }
          - { python: "3.11", vllm: 0.33.0, run: scripts/test tests/engine tests/runner }
          - { python: "3.12", vllm: 0.36.0, run: scripts/test tests/engine tests/runner }
    env:
      VLLM_UNDER_TEST: ${{ matrix.vllm }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.run }}

  # The host's own Python must already have vllm-gaudi.
  gaudi:
    if: inputs.gaudi
    runs-on: [self-hosted, gaudi]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m pip install ".[verify,score]" pytest hypothesis
      - run: python3 -m vllm_gaudi_logprobs doctor
      - run: python3 -m vllm_gaudi_logprobs verify
      - run: python3 -m pytest tests/runner
      - run: python3 benchmarks/scoring.py --device hpu --quick
