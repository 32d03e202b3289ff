"""Serializes the spawning of subprocesses between threads."""

from threading import Lock

SPAWN_LOCK = Lock()
"""Held while a process is spawned in a new session, so that it cannot inherit the marker of another scope.

`agents/process_scope.py` describes the marker.
"""
