"""Captures an unmodified agent's model calls or spans, with faults, stubs, replay and reuse."""
