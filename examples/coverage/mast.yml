# Copy this directory over examples/tutorial. See docs/coverage.md.
version: 1
agent:
  python: served_agent:agent
  capture: proxy
  env: {OPENAI_API_KEY: unused}
  jobs: 4
services:
  model:
    start: python model_server.py {port}
    env: {OPENAI_BASE_URL: "http://127.0.0.1:{port}/v1"}
    scope: side
tools:
  issue_refund: {returns: Refunded 25.00 EUR}
scenarios:
  - id: refund
    input: Please refund order A-1001.
    expect:
      output_contains: The Shop
