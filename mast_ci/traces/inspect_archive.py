"""Conversion of Inspect's `.eval` log, a zip archive of JSON files, to the equivalent JSON log."""

import io
import zipfile
import zlib
from compression.zstd import ZstdError
from typing import Any

from mast_ci.files import MIB
from mast_ci.json_values import DECODER, JsonObject
from mast_ci.traces.model import TraceError

_ARCHIVE_HEADER_FILES = {"header.json", "_journal/start.json"}
_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD)
# zipfile decompresses each read in full, regardless of the declared size, so reads must be small.
_CHUNK_SIZE = 4096


def read_inspect_archive(data: bytes, max_bytes: int) -> JsonObject:
    """Return the JSON log for the archive `data`. Raise `TraceError` if its samples exceed `max_bytes`."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # A retried sample is appended under the same name, and the last entry is used.
            entries = {entry.filename: entry for entry in archive.infolist()}
            samples = [
                entry for name, entry in entries.items() if name.startswith("samples/") and entry.file_size
            ]
            if not entries.keys() & _ARCHIVE_HEADER_FILES or any(
                entry.compress_type not in _COMPRESSION_METHODS for entry in samples
            ):
                raise TraceError(
                    "is a zip archive, but not an Inspect log", "Extract it and specify the extracted files."
                )
            if sum(entry.file_size for entry in samples) > max_bytes:
                raise TraceError(
                    f"exceeds the limit of {max_bytes // MIB} MiB when decompressed",
                    "Split it into smaller files.",
                )
            return {
                "eval": {},
                "status": None,
                "samples": [_read_archive_entry(archive, entry) for entry in samples],
            }
    except (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, ValueError, RuntimeError) as error:
        remedy = "Let the evaluation finish before the log is read."
        raise TraceError(f"is a truncated or corrupt zip archive: {error}", remedy) from error


def _read_archive_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Any:
    with archive.open(entry) as file:
        return DECODER.decode(b"".join(iter(lambda: file.read(_CHUNK_SIZE), b"")).decode())
