# Comments on pull requests from forks, whose own token is read-only.
# Put it on the default branch beside the gate's workflow. It checks out nothing, and runs nothing of theirs.
name: mast-ci comments

on: # zizmor: ignore[dangerous-triggers] the artifact is only read, as data
  workflow_run:
    workflows: [mast-ci] # the `name:` of the gate's workflow
    types: [completed]

permissions: {}

jobs:
  comment:
    if: >-
      github.event.workflow_run.event == 'pull_request' &&
      github.event.workflow_run.head_repository.full_name != github.repository
    runs-on: ubuntu-latest
    permissions:
      actions: read # the results
      pull-requests: write # the comment
    steps:
      - uses: YOUR-ORG/mast-ci@v1
        with:
          command: publish
          runner: host
