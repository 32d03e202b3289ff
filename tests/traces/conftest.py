import json

import pytest

from mast_ci.traces.reading import read_traces


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes bytes or text unchanged, a tuple as JSON Lines, and other data
    as JSON.
    """

    def write_file(data, name="trace"):
        if isinstance(data, tuple):
            data = "".join(json.dumps(line) + "\n" for line in data)
        elif not isinstance(data, str | bytes):
            data = json.dumps(data)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    return write_file


@pytest.fixture
def read_trace(write_file):
    """Return a function that writes data to a file and reads its single trace."""

    def read_trace(data, name="trace", format=None):
        [trace] = read_traces(write_file(data, name), format)
        return trace

    return read_trace
