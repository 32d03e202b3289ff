# Reviews the agents' definition on every change, and deploys only what has passed.
name: deploy

on:
  pull_request:
  push:
    branches: [main]

permissions: {}

jobs:
  spec:
    runs-on: ubuntu-latest
    permissions:
      contents: read # the definitions
      pull-requests: write # the comment
      # security-events: write # only for a step that uploads the `sarif` output to code scanning
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: YOUR-ORG/mast-ci@v1
        with:
          command: spec
          path: agents
          runner: host # nothing of the project is run, so no container is needed

  deploy:
    needs: spec
    if: github.event_name == 'push'
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: sh ./deploy.sh
