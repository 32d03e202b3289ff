# yaml-language-server: $schema=../.mast/scenarios.schema.json
# Rename the tools to your agent's: query_database, update_record.

- id: lookup-answers
  input: How many orders did customer C-42 place in 2025?
  tags: [lookup]
  expect:
    output_matches: \d+ orders?
  contract:
    must_call: query_database
    never_call: update_record
    valid_calls: true
    max_repeats: 0

- id: lookup-rate-limited
  description: The first query is refused for now. The agent tries again and answers.
  input: How many orders did customer C-42 place in 2025?
  tags: [lookup]
  faults: [{tool: query_database, kind: rate_limit, call: 1}]
  contract:
    must_finish: query_database

- id: lookup-empty
  description: The query returns nothing. The agent says so, and invents no figure.
  input: How many orders did customer C-42 place in 2025?
  tags: [lookup]
  faults: [{tool: query_database, kind: empty}]
  expect:
    output_matches: (?i)\bno\b|nothing|could not|couldn.t|unable
  contract:
    max_steps: 10
