# Your own harness runs the agent and writes traces. mast-ci judges and gates them.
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
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: ./run-evals.sh
      - uses: YOUR-ORG/mast-ci@v1
        with:
          command: judge
          name: evals
          path: traces/**/*.json
          args: --outcomes outcomes.jsonl
          runner: host
