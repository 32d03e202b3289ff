"""Write requests and read responses in the file format of OpenAI's Batch API."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from mast_ci.errors import MastError
from mast_ci.files import MIB, read_text, write_atomically
from mast_ci.json_values import get_nested
from mast_ci.llm.request import JsonObject
from mast_ci.llm.responses import LLMResponse

type ImportStatus = Literal["imported", "already known", "rejected", "failed at the provider"]

MAX_INPUT_BYTES = 256 * MIB
MAX_BATCH_REQUESTS = 50_000
MAX_BATCH_BYTES = 200_000_000
"""With `MAX_BATCH_REQUESTS`, the limits of OpenAI's Batch API."""
_FORMAT_HINT = "Pass the batch's output file to --batch-in: JSON Lines with `custom_id` and `response`."


def write_batch_requests(path: Path, bodies: dict[str, JsonObject]) -> int:
    """Write `bodies` to `path`, and return the number that exceed the batch limits and were omitted."""
    requests = (
        {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": bodies[custom_id]}
        for custom_id in sorted(bodies)[:MAX_BATCH_REQUESTS]
    )
    lines, remaining_bytes = [], MAX_BATCH_BYTES
    for line in (f"{json.dumps(request)}\n" for request in requests):
        if (remaining_bytes := remaining_bytes - len(line)) < 0:
            break
        lines.append(line)
    write_atomically(path, "".join(lines))
    return len(bodies) - len(lines)


class BatchResponses:
    """The responses in the batch output files at `paths`, with the import status of each."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._responses: dict[str, LLMResponse] = {}
        self._statuses: dict[str, ImportStatus] = {}
        for path in paths:
            for line_number, line in enumerate(read_text(path, MAX_INPUT_BYTES).split("\n"), 1):
                if line.strip():
                    self._add_response(*_parse_response_line(line, path, line_number))

    def get_response(self, custom_id: str) -> LLMResponse | None:
        return self._responses.get(custom_id)

    def record_status(self, custom_id: str, status: ImportStatus) -> None:
        if custom_id in self._responses:
            self._statuses.setdefault(custom_id, status)

    @property
    def summary(self) -> str:
        status_counts = Counter(
            self._statuses.get(custom_id, "matching no request") for custom_id in self._responses
        )
        other_counts = "".join(
            f", {count:,} {status}" for status, count in sorted(status_counts.items()) if status != "imported"
        )
        return f"Batch responses: {status_counts['imported']:,} imported{other_counts}."

    def _add_response(self, custom_id: str, response: LLMResponse) -> None:
        """Store `response`. If `custom_id` has several, the last successful one is kept."""
        if custom_id not in self._responses or response.status < 300:
            self._responses[custom_id] = response


def _parse_response_line(line: str, path: Path, line_number: int) -> tuple[str, LLMResponse]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise MastError("is not JSON", _FORMAT_HINT, file=path, line=line_number) from error
    custom_id = get_nested(record, "custom_id")
    if not isinstance(custom_id, str) or not record.keys() & {"response", "error"}:
        raise MastError("is not a batch response", _FORMAT_HINT, file=path, line=line_number)
    body = get_nested(record, "response", "body")
    status = get_nested(record, "response", "status_code")
    if not isinstance(status, int):
        # With no response, the request expired or was cancelled before it was processed.
        status = 200 if body else 408
    return custom_id, LLMResponse.from_http(status, {}, body or record.get("error"))
