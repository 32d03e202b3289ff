# Runs the gate in mast-ci.yml once a week to renew the baseline, since artifacts expire.
# Keep this file separate: in a public repository, GitHub disables a scheduled workflow after 60 inactive days.
name: mast-ci weekly

on:
  schedule:
    - cron: "23 4 * * 1"

permissions: {}

jobs:
  weekly:
    uses: ./.github/workflows/mast-ci.yml # zizmor: ignore[secrets-inherit,self-repository]
    secrets: inherit
    permissions:
      contents: read # the code and its history
      actions: read # the baseline
      pull-requests: write # the gate's job asks for it
