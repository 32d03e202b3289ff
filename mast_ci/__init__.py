"""A CI gate for AI agents. The names in `__all__` are the public Python API; all else may change."""

# Lazy, because `--help` and every pytest session import this package.
lazy from mast_ci.errors import MastError
lazy from mast_ci.traces.model import Step, Trace, TraceError
lazy from mast_ci.traces.reading import read_traces

__version__ = "1.0.0"
__all__ = ["MastError", "Step", "Trace", "TraceError", "__version__", "read_traces"]
