# A large suite on several machines. Require the check of the job `gate`, which has the verdict.
# Give both jobs the same `path`, `name`, `policy` and `baseline`. Only the shards need `setup`, `env` and `model`.
name: mast-ci

on:
  pull_request:
  merge_group:
  push:
    branches:
      - main # stores the baseline that pull requests are compared with
      - "reviewed/**" # where a maintainer pushes a fork's commit, to run it with the secrets
  workflow_call: # from weekly.yml

permissions: {}

concurrency:
  group: mast-ci-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  shard:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read # the code and its history
      actions: read # the baseline, by which a shard chooses its extra trials
    strategy:
      fail-fast: false
      matrix:
        shard: [1/2, 2/2]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: YOUR-ORG/mast-ci@v1
        with:
          args: --shard ${{ matrix.shard }}
          runner: host # with the job's own toolchain. Leave it out to run the agent in a container

  gate:
    needs: shard
    # A skipped job counts as a passed check, so this one also runs when a shard broke or was cancelled.
    if: always()
    runs-on: ubuntu-latest
    permissions:
      contents: read # the history
      actions: read # the baseline
      pull-requests: write # the comment
    steps:
      - uses: YOUR-ORG/mast-ci@v1
        with:
          command: merge
          runner: host
