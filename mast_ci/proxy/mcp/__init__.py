"""The MCP proxy: records tool calls, and applies stubs, denials and faults at the tool boundary."""
