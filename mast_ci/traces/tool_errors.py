"""Detection of failed tool results from their text, for formats that have no error flag."""

import re
from typing import Any

from mast_ci.json_values import JsonObject, decode_json, get_first, get_nested

_ERROR_PREFIX = re.compile(
    r"""\s*(?:
        (?i:(?:tool[ ](?:call[ ]|execution[ ])?)?(?:error|exception|fatal|failed|failure))[ ]?[:!]
      | (?i:error[ ](?:executing|calling|invoking|running|while|when|in[ ]tool|occurred)\b)
      | (?i:error)[ ][a-z]{2,20}ing[ ][^\n:]{1,80}:
      | (?i:error[ ]\d{3}\b|error\s*\Z|\[error\]|an[ ]error[ ]occurred|failed[ ]to[ ])
      | (?:[a-z_]\w{0,40}\.){0,6}[A-Z]\w{0,60}(?:Error|Exception)[:(]
      | Traceback[ ]\(most[ ]recent[ ]call[ ]last\)
      | (?i:(?:sql|api|http|database|validation|syntax|runtime|connection|network|server|execution|parse)
          [ ]error(?::|[ ]\d{3}\b))
      | I[ ]encountered[ ]an[ ]error[ ]while[ ]trying[ ]to[ ]use[ ]the[ ]tool
      | <tool_use_error>
      | (?:Ran[ ]into[ ])?\[Errno[ ]-?\d
      | Invalid[ ]`\w+`[ ]parameter | No[ ]replacement[ ]was[ ]performed
      | MCP[ ]error[ ]-?\d
      | \{'error':[ ]['"{]\S(?<!'')
      | \[?TextContent\(type='text',[ ]text=['"]Error[: ]
      | (?:<returncode>|[Ee]xit[ ]?code:?[ ])-?[1-9]
    )""",
    re.VERBOSE,
)
# A field that reports no error. `KeyError: 0` and `Error: none of the seats are free` are errors.
_NO_ERROR = re.compile(
    r"\s*(?:error|exception|fatal|failed|failure):\s*(?:0\b(?!\.\d)|(?:none|null|false)\b(?! \w++(?![:=])))",
    re.IGNORECASE,
)
# OpenHands appends the exit code to a command's output.
_EXIT_CODE_SUFFIX = re.compile(r"\[Command finished with exit code [1-9]\d*\]\Z")
_JSON_ERROR_KEYWORDS = (
    *("rror", "ERROR", "fail", "Fail", "FAIL", "returncode", "exit", "Traceback"),
    *('"success"', '"ok"', '"success\\', '"ok\\'),
)
_EXIT_KEYS = ("returncode", "exit_code", "exitCode")
_WRAPPER_KEYS = ("result", "output", "content", "response")
_BLOCK_LIST_PREFIXES = ('[{"type"', '[{"text"', "[\n")
_MCP_REPR_PREFIXES = ("meta=", "CallToolResult(")
_MAX_WRAPPER_DEPTH = 4


def is_error_result(result: str, depth: int = 0) -> bool:
    """Return whether the tool output `result` reports an error.

    `depth` counts the wrappers already removed.
    """
    if _ERROR_PREFIX.match(result):
        return not _NO_ERROR.match(result)
    if not result.startswith(("{", *_BLOCK_LIST_PREFIXES)):
        if result.startswith(_MCP_REPR_PREFIXES):
            return result.rstrip(")").endswith("isError=True")
        return result.endswith("]") and bool(_EXIT_CODE_SUFFIX.search(result[-100:]))
    return any(keyword in result for keyword in _JSON_ERROR_KEYWORDS) and _is_error_value(
        decode_json(result), depth
    )


def _is_error_value(result: Any, depth: int) -> bool:
    if isinstance(result, dict) and _has_error_flag(result):
        return True
    inner = _unwrap_result(result) if depth < _MAX_WRAPPER_DEPTH else None
    if isinstance(inner, str):
        return is_error_result(inner, depth + 1)
    return inner is not None and _is_error_value(inner, depth + 1)


def _unwrap_result(result: Any) -> Any:
    """Return the payload of MCP content blocks or of a single-key wrapper object, or None."""
    if isinstance(result, list):
        return result[0] if get_nested(result, 0, "type") == "text" else None
    if not isinstance(result, dict):
        return None
    if result.get("type") == "text":
        return result.get("text")
    if get_nested(result, "content", 0, "type") == "text":
        return result["content"]
    return get_first(result, *_WRAPPER_KEYS) if len(result) == 1 else None


def _has_error_flag(result: JsonObject) -> bool:
    error = result.get("error")
    return bool(
        (isinstance(error, str | dict | list | bool) and error and str(error).lower() not in ("none", "null"))
        or get_first(result, "is_error", "isError") is True
        or get_first(result, "success", "ok") is False
        or str(get_first(result, "status", "response_status")).lower() in ("error", "failed", "failure")
        or str(result.get("type")).endswith("_tool_result_error")
        or get_first(result, *_EXIT_KEYS) not in (None, 0, "0")
    )
