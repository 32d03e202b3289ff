"""Heuristics shared by the rules, which classify tool calls, tool results and agent messages."""
