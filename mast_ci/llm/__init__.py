"""A client for structured chat completions, with retries, a budget, a cache and batch files."""
