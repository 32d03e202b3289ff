"""One reader for each trace format. Each module implements the `TraceReader` protocol."""
