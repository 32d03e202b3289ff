"""Runs trials of an agent: a command, a Python object or an HTTP service."""
