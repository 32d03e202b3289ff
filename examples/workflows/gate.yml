# One gate in the Action's container, with the agent's dependencies and key, and a model judge.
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
      - uses: YOUR-ORG/mast-ci@v1
        id: mast
        with:
          setup: pip install -r requirements.txt
          env: |
            OPENAI_API_KEY=${{ secrets.OPENAI_API_KEY }}
          model: ${{ vars.MAST_JUDGE_MODEL }}
          api-key: ${{ secrets.MAST_JUDGE_API_KEY }}
      - name: Use the outputs, whatever the verdict
        if: ${{ !cancelled() }}
        run: echo "Verdict $VERDICT, pass rate $PASS_RATE, JUnit in $JUNIT"
        env:
          VERDICT: ${{ steps.mast.outputs.verdict }}
          PASS_RATE: ${{ steps.mast.outputs.pass-rate }}
          JUNIT: ${{ steps.mast.outputs.junit }}
