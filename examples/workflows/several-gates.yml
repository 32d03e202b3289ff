# Two agents in one repository. Each path gets its own check, comment and baseline.
name: mast-ci

on:
  pull_request:
  merge_group:
  push:
    branches: [main, "reviewed/**"]
  workflow_call: # from weekly.yml

permissions: {}

jobs:
  gate:
    runs-on: ubuntu-latest
    permissions:
      contents: read # the code and its history
      actions: read # the baseline
      pull-requests: write # the comment
    strategy:
      fail-fast: false
      matrix:
        path: [agents/billing, agents/support]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: YOUR-ORG/mast-ci@v1
        with:
          path: ${{ matrix.path }}
          runner: host
