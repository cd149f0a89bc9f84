name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      card:
        description: The card that the null GPU stands for
        type: choice
        options: [h100, 24gb, t4]

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - uses: mamba-org/setup-micromamba@v2
      - run: make lint test test-programs test-remote

  # On a runner of its own, whose disk holds only one CUDA build of torch.
  cuda-path:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-cuda-path
        env:
          CARD: ${{ inputs.card || 'h100' }}
