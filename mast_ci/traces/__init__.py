"""The trace model, one reader for each trace format, and secret redaction."""
