"""The LLM judge: a model classifies a trace, and each of its quotes is verified."""
