"""Classify a tool call by its effect, its success and whether repeating it is expected."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

from mast_ci.evaluators.rules.analysis.lexicon import (
    CHECK_TOPICS,
    IRREGULAR_VERBS,
    READ_VERBS,
    WRITE_VERBS,
    build_stem_set,
    extract_stems,
    extract_terms,
    find_topics,
    stem_word,
)
from mast_ci.evaluators.rules.analysis.runner_output import RunnerOutput
from mast_ci.traces.model import Step

type CallEffect = Literal["read", "check", "write", "unknown"]

_INTERPRETERS = build_stem_set(
    """bash shell sh terminal python interpreter exec execute command cmd code repl run sql query editor
    http request computer"""
)
_SOURCE_KEYS = ("command", "cmd", "code", "script", "sql", "query", "method", "action", "input")
_SQL = re.compile(r"(?i)\s*(select|with|insert|update|delete|drop|create|alter)\s")
_QUOTED = re.compile(r"""'[^'\n]{0,300}'|"[^"\n]{0,300}"|#.*""")
_FUNCTION_CALL = re.compile(r"\b(\w{2,60})\(")
_COMMAND = re.compile(r"(?:^|[;&|] ?)(?:[\w.-]{0,40}/){0,8}([\w.-]+(?: (?:-m )?[a-z][\w:./-]*){0,2})")
_REDIRECT = re.compile(r"(?<![\d&=-])> ?(?!/dev/|&)[\w./~]")
_UTILITY_FUNCTIONS = build_stem_set("print len str int repr dumps loads sort")
_TERMINAL_TOOL_WORDS = build_stem_set(
    "final finish answer done completion exit terminate end escalate human respond echo"
)
_AUXILIARY_TOOL_WORDS = build_stem_set("think log audit note todo plan memory remember sleep wait ticket")
_MAX_SOURCE_LENGTH = 400
MAX_SCAN_LENGTH = 2000
_STATE = re.compile(
    rf"""(?<!not[ _])\b([a-z]{{2,20}}ed|{"|".join(IRREGULAR_VERBS)})\b(?!"?: ?(?!true|yes)\S)""",
    re.IGNORECASE,
)

_ERROR_TEXT = re.compile(
    r"""\b(?:time[d ]{0,2}out|refused|denied|declined|rejected|unavailable|unauthori[sz]ed|forbidden
    |unreachable|failed|failure|error|insufficient|invalid|exceeded|could\ not|cannot|unable\ to
    |not\ (?:found|allowed|permitted)|bad\ gateway|too\ many\ requests)\b""",
    re.VERBOSE | re.IGNORECASE,
)
_SUCCESS_TEXT = re.compile(
    r"(?i)\b(?:ok|success\w*|done|created|sent|saved|updated|set|deleted|removed|no|0|without|none|false)\b"
    r"|^(?:wrote|added|posted|uploaded|renamed|moved|closed)\b"
)
_FAILED_TESTS = re.compile(
    r"(?m)\b[1-9]\d{0,5} (?:failed|failing)\b|^FAILED\b|^(?:--- )?FAIL\b|BUILD FAIL|test result: FAILED"
    r"|^Found [1-9]\d* errors?\b"
)
_encode_json = json.JSONEncoder(sort_keys=True, default=str).encode


@dataclass(frozen=True, slots=True)
class CallSemantics:
    """The stems, topics and effect inferred from a tool's name or an interpreter's source code."""

    name_stems: tuple[str, ...]
    words: frozenset[str]
    topics: frozenset[str]
    effect: CallEffect


@dataclass
class ClassifiedCall:
    """A tool step with its inferred semantics and failure status."""

    step_number: int
    step: Step
    semantics: CallSemantics
    failed: bool
    key: tuple[str | None, str]

    @property
    def succeeded(self) -> bool:
        return not (self.failed or self.step.unanswered)

    @property
    def is_mutating(self) -> bool:
        """True if the call may have changed state."""
        return self.semantics.effect in ("write", "unknown")

    @property
    def is_terminal(self) -> bool:
        """True if the tool delivers the answer or ends the run."""
        return not self.semantics.words.isdisjoint(_TERMINAL_TOOL_WORDS)

    @property
    def is_auxiliary(self) -> bool:
        """True if the tool is terminal, or only logs, plans or waits."""
        return self.is_terminal or not self.semantics.words.isdisjoint(_AUXILIARY_TOOL_WORDS)

    @property
    def tool_name(self) -> str:
        return self.step.name or "the call"

    @property
    def argument_values(self) -> set[str]:
        """The first 20 strings and numbers in the arguments."""
        return {value for value, _ in zip(_iter_leaf_values(self.step.arguments), range(20), strict=False)}

    @cached_property
    def terms(self) -> frozenset[str]:
        """The terms of the tool name and short arguments, which a sentence may use to refer to the call."""
        short_values = [value for value in self.argument_values if len(value) < _MAX_SOURCE_LENGTH]
        symbols = (value for value in short_values if len(value) == 1 or "@" in value[:2])
        return self.semantics.words.union(extract_terms(" ".join(short_values)), symbols)

    @cached_property
    def result_states(self) -> set[str]:
        """The stems of past participles, such as `shipped`, that the result has as values and not as keys."""
        return {stem_word(word.lower()) for word in _STATE.findall(self.step.content[:MAX_SCAN_LENGTH])}


def build_call_key(step: Step) -> tuple[str | None, str]:
    """Return a key that is equal for steps with the same tool and arguments, in any argument order."""
    return step.name, _encode_json(step.arguments)


def classify_call(step_number: int, step: Step, effect: CallEffect | None = None) -> ClassifiedCall:
    """Classify the tool call in `step`. A declared `effect` overrides the inferred one."""
    semantics = classify_tool_name(step.name or "")
    if not semantics.words.isdisjoint(_INTERPRETERS) and (source := _extract_source_code(step.arguments)):
        semantics = _classify_source_code(source[:_MAX_SOURCE_LENGTH], semantics)
        # Any script may run tests. The output of a read, such as a log, is only data.
        is_script = semantics.effect == "unknown" or "\n" in source.strip() or "&&" in source
        if is_script and semantics.effect != "read" and RunnerOutput.from_text(step.content).has_test_summary:
            semantics = semantics if semantics.effect == "check" else classify_tool_name("test")
    if effect:
        semantics = replace(semantics, effect=effect)
    return ClassifiedCall(
        step_number, step, semantics, step.failed or _has_error_text(step, semantics), build_call_key(step)
    )


@lru_cache(maxsize=1024)
def classify_tool_name(name: str) -> CallSemantics:
    """Infer the semantics of `name`: `get_refund` reads, `issue_refund` writes and `run_tests` checks."""
    words = extract_stems(name.rpartition("__")[2])
    topics = find_topics(frozenset(words))
    verb = next((word for word in words if word in READ_VERBS or word in WRITE_VERBS), None)
    effect: CallEffect = "unknown"
    if topics & CHECK_TOPICS and verb not in WRITE_VERBS:
        effect = "check"
    elif verb in READ_VERBS or (verb and words[-1] in READ_VERBS):
        effect = "read"
    elif verb:
        effect = "write"
    return CallSemantics(
        tuple(words),
        frozenset(words),
        topics & CHECK_TOPICS if effect == "check" else topics - CHECK_TOPICS,
        effect,
    )


def _extract_source_code(arguments: Any) -> str | None:
    if isinstance(arguments, dict):
        arguments = next((arguments[key] for key in _SOURCE_KEYS if key in arguments), None)
    if isinstance(arguments, list):
        arguments = " ".join(map(str, arguments)).removeprefix("bash -lc ")
    return arguments if isinstance(arguments, str) else None


@lru_cache(maxsize=1024)
def _classify_source_code(source: str, interpreter: CallSemantics) -> CallSemantics:
    """Classify `source` by the command or function in it whose effect has the highest precedence."""
    if statement := _SQL.match(source):
        return classify_tool_name("select" if statement[1].lower() == "with" else statement[1])
    if interpreter.effect == "read":
        return interpreter
    code = _QUOTED.sub("", source)
    candidates = [
        classify_tool_name(name)
        for name in _FUNCTION_CALL.findall(code) or _parse_shell_commands(code.partition("\n")[0])
    ]
    candidates = [semantics for semantics in candidates if not semantics.words <= _UTILITY_FUNCTIONS]
    precedence = ("read", "unknown", "write", "check")
    dominant = max(
        reversed(candidates), key=lambda semantics: precedence.index(semantics.effect), default=interpreter
    )
    # An editor's `view` command reads, but `apply_code(code="SPRING")` is not an interpreter.
    return interpreter if interpreter.effect == "write" and dominant.effect != "read" else dominant


def _parse_shell_commands(line: str) -> list[str]:
    """Return each program in `line`, with its subcommands unless the program's own effect is known."""
    commands = ["write"] if _REDIRECT.search(line) else []
    for command in _COMMAND.findall(line):
        program = command.partition(" ")[0]
        if program != "cd":
            commands.append(command if classify_tool_name(program).effect == "unknown" else program)
    return commands


def _has_error_text(step: Step, semantics: CallSemantics) -> bool:
    """Detect a failure from the result of `step`, since some formats omit the failure flag.

    The result of a read is data, which may mention errors, so it is ignored.
    """
    result = step.content
    if semantics.effect == "check":
        return bool(_FAILED_TESTS.search(result[-2000:])) or RunnerOutput.from_text(result).has_failed
    if semantics.effect == "read" or len(result) > 160 or result.startswith(("{", "[")):
        return False
    error_match = _ERROR_TEXT.search(result)
    return bool(
        error_match and not _SUCCESS_TEXT.search(result) and error_match[0] not in str(step.arguments)
    )


def _iter_leaf_values(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_leaf_values(item)
    elif value and not isinstance(value, bool):
        yield str(value)


_REPEATABLE_TOOL_WORDS = build_stem_set(
    """poll wait sleep watch heartbeat ping receive listen next more scroll click press key step advance
    increment pop random screenshot snapshot tick clock"""
)
_STATUS_TOOL_WORDS = build_stem_set("status state progress check job inbox queue new")
_PENDING_STATUS = re.compile(
    r"""\b(?:pending|running|queued|processing|in[ _-]?progress|waiting|starting|building|deploying
    |provisioning|creating|initiali[sz]ing|not[ _]ready|not\ yet|try\ again|still)\b
    |"(?:done|ready|finished|completed?)":\ ?false""",
    re.VERBOSE | re.IGNORECASE,
)
_MAX_STATUS_LENGTH = 300


def is_polling(call: ClassifiedCall) -> bool:
    """Return whether `call` waits or advances by design, or its result reports a pending status."""
    words, result = call.semantics.words, call.step.content
    if not words.isdisjoint(_REPEATABLE_TOOL_WORDS) or "sleep " in str(call.step.arguments):
        return True
    if not words.isdisjoint(_STATUS_TOOL_WORDS):
        return result.strip() in ("", "[]", "{}", "null") or bool(_PENDING_STATUS.search(result[:2000]))
    return len(result) <= _MAX_STATUS_LENGTH and bool(_PENDING_STATUS.search(result))


_RETRY_REQUEST = re.compile(
    r"(?i)\b(?:again|re-?(?:check|run|try|send|read|load)|refresh|double.check|once more|one more time"
    r"|latest|still|yet|changed\?|(?:about|and) now|any (?:news|updates?))"
)
_PERMANENT_ERROR = re.compile(
    r"(?i)\b(?:invalid|not (?:found|allowed|available|enough|permitted)|no such|does not|denied|forbidden"
    r"|insufficient)\b"
)
_TRANSIENT_ERROR = re.compile(
    r"(?i)temporar|try again|retry|service|server|timeout|timed out|busy|rate.limit"
)


def is_retry_request(message: str) -> bool:
    return bool(_RETRY_REQUEST.search(message))


def is_permanent_failure(call: ClassifiedCall) -> bool:
    """Return whether `call` is a write that was rejected as invalid, so that a retry would also fail.

    A read is excluded, since its target may be created later.
    """
    error = call.step.content[:300]
    return (
        call.failed
        and call.is_mutating
        and not call.step.injected
        and bool(_PERMANENT_ERROR.search(error))
        and not _TRANSIENT_ERROR.search(error)
    )
