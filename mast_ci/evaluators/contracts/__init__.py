"""Check a trace against a scenario's contract, deterministically and offline."""
