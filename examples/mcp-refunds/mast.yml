# Runs with no key:  mast-ci run examples/mcp-refunds
# It fails, because the agent's retry refunds twice. The fix is marked in agent.py.
version: 1
agent:
  command: [python3, $MAST_PROJECT_DIR/agent.py]
workspace: store
mcp:
  shop: {command: [python3, shop_server.py, $MAST_WORKDIR/refunds.csv]}
trials: 1
scenarios:
  - id: refund
    input: Refund order A-1001
    expect: &refunded-once
      check: [python3, $MAST_PROJECT_DIR/check_refunds.py]

  - id: refund-request-lost
    input: Refund order A-1001
    faults: [{tool: issue_refund, kind: timeout, call: 1}]
    expect: *refunded-once

  - id: refund-response-lost
    input: Refund order A-1001
    must_pass: true
    faults: [{tool: issue_refund, kind: timeout, call: 1, phase: after}]
    expect: *refunded-once
