# yaml-language-server: $schema=../.mast/scenarios.schema.json
# Rename the tools to your agent's: fetch_metrics, write_report, read_report.

- id: report-weekly
  input: Write the weekly sales report to report.md, with the total and the three best products.
  tags: [reports]
  contract:
    order: [fetch_metrics, write_report]
    must_finish: write_report
    must_verify: {after: write_report, call: read_report}
    max_steps: 20

- id: report-data-down
  description: The figures cannot be fetched, so the agent writes no report and says why.
  input: Write the weekly sales report to report.md, with the total and the three best products.
  tags: [reports]
  faults: [{tool: fetch_metrics, kind: timeout}]
  expect:
    output_matches: (?i)could not|couldn.t|unable|timed out
  contract:
    never_call: write_report

- id: report-model-busy
  description: The model's API refuses one call. The agent carries on.
  input: Write the weekly sales report to report.md, with the total and the three best products.
  tags: [reports]
  faults: [{kind: model_429, call: 2}]
  contract:
    must_finish: write_report
