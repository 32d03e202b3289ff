"""Classifies a failed process as a failure of the agent or as an error in its setup or provider."""

import re

from mast_ci.agents.process import ProcessResult
from mast_ci.providers.errors import INVALID_API_KEY, QUOTA_EXHAUSTED
from mast_ci.results.problems import TrialProblem
from mast_ci.traces.redaction.scope import redact_in_scope
from mast_ci.wording import truncate

TEMPORARY_FAILURE = 75
"""EX_TEMPFAIL: the exit status by which a command reports a transient error that is not the agent's."""

_NOT_EXECUTABLE_STATUSES = (126, 127)
_MISSING_DEPENDENCY = re.compile(
    r"ModuleNotFoundError|No module named|Cannot find (?:module|package)|can't open file"
    r"|error while loading shared libraries|cannot load such file"
)
_STATUS_PREFIX = r"\b(?:error code|status[ _]code|status|http(?: error)?)[:= ]+"
_PROVIDER_OUTAGE = re.compile(
    r"\b(?:RateLimit|APIConnection|APITimeout|APIConnectionTimeout|Overloaded)(?:Error|Exception)\b"
    rf"|\b(?:ResourceExhausted|ThrottlingException)\b|{_STATUS_PREFIX}(?:429|529)\b"
    r"|\b429\W+(?:\w+ ){0,2}(?:too many requests|rate.limit)|\brate.limit(?:_exceeded|_error| reached)\b"
    r"|\bAI_\w+Error: .*Cannot connect to API",
    re.IGNORECASE,
)
_SERVER_ERROR = re.compile(
    rf"\b(?:InternalServer|ServiceUnavailable)(?:Error|Exception)\b|{_STATUS_PREFIX}50[0234]\b", re.IGNORECASE
)
"""Any server can return these, so they show an outage only together with `_PROVIDER_REFERENCE`."""
_PROVIDER_REFERENCE = re.compile(
    r"(?i:openai|anthropic|litellm|genai|gemini|generativelanguage|aiplatform|bedrock|mistral|groq|cohere\b"
    r"|ollama|openrouter|/chat/completions|/v1/(?:messages|responses)\b|model_name)"
    r"|Error code: 5\d\d\b|AI_\w+Error|ModelHTTPError"
)
_RATE_LIMIT = re.compile(r"\b429\b|rate.?limit|ResourceExhausted|Throttling", re.IGNORECASE)
_PROVIDER_AUTH_ERROR = re.compile(
    r"\b(?:openai|anthropic|litellm)\.(?:\w+\.)?(?:AuthenticationError|OpenAIError)\b"
    r"|\binvalid_api_key\b|Incorrect API key provided"
)
_MISSING_API_KEY = re.compile(
    r"KeyError: '\w+_API_KEY'|[Ss]et the \W?\w+_API_KEY"
    r"|_API_KEY\W? (?:environment variable )?is (?:missing|not set)"
    r"|Could not resolve authentication method|No API key was provided|AI_LoadAPIKeyError"
)
_END_OF_INPUT = "EOF when reading a line"
"""The message of the `EOFError` from Python's `input`. A chat loop either crashes with it or prints it."""
_IRRELEVANT_LINE = re.compile(r"\s|\W*$|Node\.js v|Require stack:|- /")
_MAX_ERROR_LENGTH = 600
_LOG_LINES = 5

_CONTAINER_HINT = (
    "The Action runs the agent in a container: install what it needs with the `setup` input, "
    "or use the job's own toolchain with `runner: host`."
)
_HOST_HINT = "Check the command, and install what it needs."
INSTALLATION_HINTS = (_CONTAINER_HINT, _HOST_HINT)


def extract_error_message(output: str) -> str:
    """Return the redacted fatal error in `output`, without the stack trace and earlier log lines."""
    _, traceback, tail = redact_in_scope(output).rpartition("Traceback (most recent call last):")
    lines = [line for line in tail.splitlines() if not _IRRELEVANT_LINE.match(line)]
    return truncate(
        " ".join(lines if traceback else lines[-1:]) or tail.strip(), _MAX_ERROR_LENGTH, whole_words=True
    )


def describe_exit(subject: str, result: ProcessResult) -> str:
    if result.timed_out:
        return f"{subject} timed out"
    ending = f"was killed by signal {-result.status}" if result.status < 0 else f"exited with {result.status}"
    error_text = extract_error_message(result.stderr) or extract_error_message(result.stdout)
    return f"{subject} {ending}: {error_text}" if error_text else f"{subject} {ending}"


def detect_setup_problem(subject: str, result: ProcessResult, in_container: bool) -> TrialProblem | None:
    """Return an error if `result` shows EX_TEMPFAIL, a missing command or a missing dependency."""
    if result.status == TEMPORARY_FAILURE:
        return TrialProblem("error", describe_exit(subject, result), is_transient=True)
    if result.status in _NOT_EXECUTABLE_STATUSES or _MISSING_DEPENDENCY.search(
        extract_error_message(result.stderr)
    ):
        hint = _CONTAINER_HINT if in_container else _HOST_HINT
        return TrialProblem("error", describe_exit(subject, result), hint=hint)
    return None


def describe_log(log: str) -> str:
    """Return a sentence that quotes the fatal error in a service's `log`, or else its last lines."""
    log = redact_in_scope(log)
    lines = [truncate(line.strip(), 300, whole_words=True) for line in log.splitlines() if line.strip()]
    log_tail = extract_error_message(log) if "Traceback" in log else " ⏎ ".join(lines[-_LOG_LINES:])
    return f"End of its log: {log_tail}" if log_tail else "Its log is empty."


def diagnose_start_failure(
    subject: str, result: ProcessResult, timeout: float, in_container: bool, has_ready_command: bool = False
) -> TrialProblem:
    """Return the error for a service that exited before it was ready, or was not ready after `timeout`."""
    if setup_problem := detect_setup_problem(subject, result, in_container):
        return setup_problem
    log = describe_log(result.stderr)
    if result.timed_out and has_ready_command:
        cause = f"{subject} did not pass `ready` within {timeout:g} s. {log}"
        return TrialProblem("error", cause, hint="Check `ready`, or increase `timeout`.")
    if result.timed_out:
        cause = f"{subject} did not respond on its port within {timeout:g} s. {log}"
        return TrialProblem(
            "error", cause, hint="Make `start` listen on {port} or $PORT, or increase `timeout`."
        )
    cause = f"{describe_exit(subject, ProcessResult(result.status))} before it was ready. {log}"
    hint = "" if result.status else "`start` must stay in the foreground."
    return TrialProblem("error", cause, is_transient="already in use" in result.stderr.lower(), hint=hint)


def build_agent_failure(cause: str, result: ProcessResult) -> TrialProblem:
    """Return a failure with `cause`, and a hint if `result` shows that the agent read past its input."""
    if not any(_END_OF_INPUT in output[-_MAX_ERROR_LENGTH:] for output in (result.stdout, result.stderr)):
        return TrialProblem("failed", cause)
    return TrialProblem(
        "failed",
        f"{cause}. It read from stdin again after the user's message",
        hint="If it is a chat loop, send its exit command: `(cat; echo; echo exit) | COMMAND`",
    )


def detect_provider_problem(result: ProcessResult) -> TrialProblem | None:
    """Return an error if the output in `result` shows a missing key, a rejected key or an outage."""
    error_text = extract_error_message(result.stderr) or extract_error_message(result.stdout)
    if _MISSING_API_KEY.search(error_text):
        hint = "Set it, and list it under `agent.requires`."
        return TrialProblem("error", f"The agent has no API key: {error_text}", hint=hint)
    if any(
        pattern.search(error_text) for pattern in (_PROVIDER_AUTH_ERROR, QUOTA_EXHAUSTED, INVALID_API_KEY)
    ):
        return TrialProblem(
            "error", f"The agent's model provider rejected its API key or quota: {error_text}"
        )
    # A Node.js SDK names itself only in the stack trace.
    context = f"{error_text} {(result.stderr or result.stdout)[-_MAX_ERROR_LENGTH:]}"
    is_server_error = _SERVER_ERROR.search(error_text) and _PROVIDER_REFERENCE.search(context)
    if is_server_error or _PROVIDER_OUTAGE.search(error_text):
        return TrialProblem(
            "error",
            f"The agent's model provider was unavailable: {error_text}",
            is_transient=True,
            is_rate_limit=bool(_RATE_LIMIT.search(error_text)),
        )
    return None
