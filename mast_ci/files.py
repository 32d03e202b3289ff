"""Size-limited reads, atomic writes, fingerprints and packaged resources."""

import hashlib
import json
import os
import threading
from pathlib import Path

from mast_ci.errors import MastError

MIB = 1024 * 1024


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the content of `path`. Raises MastError if it is unreadable or exceeds `limit` bytes."""
    try:
        size = path.stat().st_size
        with path.open("rb") as stream:
            # A pipe or a device reports no size, so the read itself is bounded too.
            data = b"" if size > limit else stream.read(size or limit + 1)
    except OSError as error:
        raise MastError(f"cannot be read: {error.strerror}", "Check the path.", file=path) from error
    if max(size, len(data)) > limit:
        raise MastError(
            f"is larger than the limit of {limit // MIB} MiB", "Split it into smaller files.", file=path
        )
    return data


def read_text(path: Path, limit: int) -> str:
    """Return the UTF-8 content of `path` without its byte-order mark. Raises MastError."""
    data = read_bytes(path, limit)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MastError("is not UTF-8 text", "Save it as UTF-8.", file=path, line=line) from error


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` with `content` in one step, creating parent directories as needed.

    A lone surrogate is written as its escape sequence. Raises MastError.
    """
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    temporary_path = path.with_name(f".{os.getpid()}-{threading.get_ident()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.write_bytes(data)
            temporary_path.replace(path)
        except OSError:
            temporary_path.unlink(missing_ok=True)
            raise
    except OSError as error:
        remedy = "Free some disk space, or choose a writable directory."
        raise MastError(f"cannot be written: {error.strerror}", remedy, file=path) from error


def compute_fingerprint(value: object) -> str:
    """Return a stable digest of the JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def get_resource_directory(name: str) -> Path:
    """Return the directory `name`, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name
