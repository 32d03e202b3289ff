# GitHub Enterprise Server takes only version 3 of upload-artifact, so the upload is a step of its own.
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
    runs-on: self-hosted
    permissions:
      contents: read # the code and its history
      actions: read # the baseline
      pull-requests: write # the comment
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: YOUR-ORG/mast-ci@v1
        id: mast
        with:
          runner: host
      - uses: actions/upload-artifact@v3-node20
        if: ${{ !cancelled() && steps.mast.outputs.artifact != '' }}
        with:
          name: ${{ steps.mast.outputs.artifact }}
          path: ${{ steps.mast.outputs.results }}
