# Keeps the insights current, from the results that the gate stored on the default branch.
# The summary is on the job's page, and insights.html is in its artifact.
name: mast-ci insights

on:
  schedule:
    - cron: "41 5 * * *"
  workflow_dispatch:

permissions: {}

jobs:
  insights:
    runs-on: ubuntu-latest
    permissions:
      contents: read # the commits, and the owners in mast.yml
      actions: read # the stored results
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: YOUR-ORG/mast-ci@v1
        with:
          command: insights # If the gate has a `name`, give the same here.
          runner: host
