"""Keeps a command running when the reader of its output exits early, as `head` does."""

import io
import sys
from collections.abc import Buffer


class _DiscardingFile(io.FileIO):
    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError, ConnectionResetError:
            return memoryview(data).nbytes


def ignore_closed_pipes() -> None:
    """Make stdout and stderr discard output once their pipe is closed, so reports and exit codes survive."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__") and not (stream.isatty() or stream.seekable()):
            stream.flush()
            buffer = io.BufferedWriter(_DiscardingFile(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True))
