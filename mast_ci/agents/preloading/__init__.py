"""Imports an agent's libraries once, and forks a process that runs `python_host.py` for each trial.

This package runs in the project's interpreter, which `python_fork_server.py` loads it into. It therefore
uses only Python 3.9's standard library and relative imports.

1. The first trial starts with no library loaded. Its `ImportReporter` names each library that it imports.
2. The server repeats that import in a fork of itself, under an `ImportMonitor`. If the import is safe to
   share, the fork becomes the server. Otherwise it exits, and each trial imports that library itself.
3. In later trials, a `PreloadValidator` checks that loading the agent would have imported the same libraries
   under the same variables. If not, the trial restarts as a fresh process and the server refuses new trials.

The server never executes a module of the project.
"""
