"""Redaction of secrets in text, JSON values and traces before they are stored or sent."""

import json
import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any
from urllib.parse import quote, quote_plus

from mast_ci.json_values import decode_json
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.redaction.name_detection import (
    MIN_SECRET_LENGTH,
    TextRange,
    classify_name,
    find_environment_secrets,
    find_secrets_by_name,
    format_placeholder,
    is_redactable,
    is_secret_field,
)
from mast_ci.traces.redaction.pattern_detection import find_secrets_by_pattern

_SURROGATE = re.compile("[\ud800-\udfff]")
_LINE_BREAK = re.compile(r"[\r\n]|\\[rn]")
_PUBLIC_LINE = re.compile(r"-----[A-Z ]+-----|\"\w+\": .*")
"""PEM armor, and a field of formatted JSON, whose secret fields are extracted by name."""
_OPAQUE_VALUE = re.compile(r"[\w+/=-]{24,}")
_AUTHORIZATION_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|api-?key) +")
_MAX_CACHED_LENGTH = 20_000
_VALUE_KEYS = frozenset(("value", "Value", "ParameterValue", "stringValue"))
_NAME_KEYS = ("name", "Name", "key", "Key", "ParameterKey", "field", "header", "variable")


class Redactor:
    """Replaces detected secrets, and the secret values in `environment`, with placeholders.

    Different secrets get different placeholders, so distinct tool calls do not appear to be repeats.
    """

    def __init__(self, environment: Mapping[str, str], secrets: Iterable[tuple[str, str]] = ()) -> None:
        """`secrets` holds further (name, value) pairs, whose values are secret whatever their names."""
        self._secrets = list(dict.fromkeys([*secrets, *find_environment_secrets(environment)]))
        labels: dict[str, str] = {}
        # The environment comes first, so that its variables keep their plain names.
        name_counts: Counter[str] = Counter()
        for name, secret in reversed(self._secrets):
            if is_redactable(secret := secret.strip()) and secret not in labels:
                name_counts[name] += 1
                labels[secret] = name if name_counts[name] == 1 else f"{name}_{name_counts[name]}"
        parts = {part: label for secret, label in labels.items() for part in _split_secret(secret)}
        forms = {
            form: f"[REDACTED:{label}]"
            for secret, label in (parts | labels).items()
            for form in _get_encoded_forms(secret)
        }
        # Longest first, because one secret may contain another.
        self._replacements = sorted(forms.items(), key=lambda pair: -len(pair[0]))

    def merge_secrets(self, other: Redactor) -> Redactor:
        """Return a redactor for the secrets of both."""
        return Redactor({}, [*other._secrets, *self._secrets])

    def redact_text(self, text: str) -> str:
        if not text.isascii():
            text = _SURROGATE.sub("\ufffd", text)
        if len(text) < MIN_SECRET_LENGTH:
            return text
        for form, placeholder in self._replacements:
            if form in text:
                text = text.replace(form, placeholder)
        return _replace_secrets_cached(text) if len(text) < _MAX_CACHED_LENGTH else _replace_secrets(text)

    def redact_value(self, value: Any) -> Any:
        """Return the JSON `value` with secrets redacted in strings and in fields that have a secret name."""
        if isinstance(value, str):
            return self.redact_text(value)
        if isinstance(value, dict):
            fields = {self.redact_value(key): self._redact_field(key, item) for key, item in value.items()}
            if not _VALUE_KEYS.isdisjoint(fields):
                for name in filter(fields.__contains__, _NAME_KEYS):
                    fields = _redact_named_value(fields[name], fields)
            return fields
        if isinstance(value, list | tuple):
            return _redact_arguments([self.redact_value(item) for item in value])
        return value

    def redact_trace(self, trace: Trace) -> Trace:
        return replace(
            trace,
            steps=[self._redact_step(step) for step in trace.steps],
            task=self.redact_value(trace.task),
            final=self.redact_value(trace.final),
            tools=self.redact_value(trace.tools),
            crash=self.redact_value(trace.crash),
            id=self.redact_value(trace.id),
            scenario=self.redact_value(trace.scenario),
            gaps=self.redact_value(trace.gaps),
            turns=self.redact_value(trace.turns),
            agent_tools=self._redact_by_agent(trace.agent_tools),
            identity_gaps=self._redact_by_agent(trace.identity_gaps),
        )

    def _redact_by_agent(self, values: dict[str, Any] | None) -> dict[str, Any] | None:
        """Redact `values`, whose keys are agent names and so never denote a secret."""
        return values and {self.redact_text(name): self.redact_value(value) for name, value in values.items()}

    def _redact_field(self, key: object, value: Any) -> Any:
        value = self.redact_value(value)
        return _redact_named_value(key, value) if classify_name(str(key)) else value

    def _redact_step(self, step: Step) -> Step:
        content, arguments = self.redact_text(step.content), self.redact_value(step.arguments)
        agent, name, to = (text and self.redact_text(text) for text in (step.agent, step.name, step.to))
        if (content, arguments, agent, name, to) == (
            step.content,
            step.arguments,
            step.agent,
            step.name,
            step.to,
        ):
            return step
        return replace(step, content=content, arguments=arguments, agent=agent, name=name, to=to)


def _redact_named_value(name: object, value: Any) -> Any:
    """Redact `value` if `name` denotes a secret, including inside `["secret"]` and `{"value": "secret"}`."""
    if isinstance(value, dict):
        return {
            key: _redact_named_value(name, item) if key in _VALUE_KEYS else item
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_redact_named_value(name, item) for item in value] if len(value) == 1 else value
    return format_placeholder(str(value)) if is_secret_field(name, value) else value


def _redact_arguments(arguments: list[Any]) -> list[Any]:
    """Redact secrets that only a preceding option identifies, as in `["deploy", "--token", "secret"]`."""
    if not all(isinstance(argument, str) for argument in arguments) or not any(
        argument.startswith("-") for argument in arguments
    ):
        return arguments
    start_offsets = [0, *accumulate(len(argument) + 1 for argument in arguments)]
    redacted = list(arguments)
    for start, _ in _find_secret_ranges(" ".join(argument.replace(" ", "_") for argument in arguments)):
        index = bisect(start_offsets, start) - 1
        argument, offset = arguments[index], start - start_offsets[index]
        if "[REDACTED:" not in redacted[index]:
            redacted[index] = argument[:offset] + format_placeholder(argument[offset:])
    return redacted


def _find_secret_ranges(text: str) -> list[TextRange]:
    """Return the sorted ranges of secrets in `text`, with overlapping ranges merged."""
    ranges: list[TextRange] = []
    for start, end in sorted([*find_secrets_by_pattern(text), *find_secrets_by_name(text)]):
        if ranges and start < ranges[-1][1]:
            ranges[-1] = (ranges[-1][0], max(end, ranges[-1][1]))
        else:
            ranges.append((start, end))
    return ranges


def _replace_secrets(text: str) -> str:
    parts, offset = [], 0
    for start, end in _find_secret_ranges(text):
        parts += [text[offset:start], format_placeholder(text[start:end])]
        offset = end
    return "".join(parts) + text[offset:]


# Cached because names, keys and system prompts recur across traces.
_replace_secrets_cached = lru_cache(maxsize=2048)(_replace_secrets)


def _split_secret(secret: str) -> Iterator[str]:
    """Yield the parts of `secret` that may appear alone: lines, JSON fields, a token without its scheme."""
    parts = [secret[scheme.end() :]] if (scheme := _AUTHORIZATION_SCHEME.match(secret)) else []
    if isinstance(fields := decode_json(secret), dict):
        texts = {name: value for name, value in fields.items() if isinstance(value, str)}
        parts += [value for _, value in find_environment_secrets(texts)]
        parts += filter(_OPAQUE_VALUE.fullmatch, texts.values())
    for part in (secret, *parts):
        lines = (line.strip() for line in (part, *_LINE_BREAK.split(part)))
        yield from (line for line in lines if is_redactable(line) and not _PUBLIC_LINE.fullmatch(line))


def _get_encoded_forms(secret: str) -> set[str]:
    """Return `secret` in its plain, repr, JSON-escaped and URL-encoded forms."""
    secret = _SURROGATE.sub("\ufffd", secret)
    escaped = {json.dumps(secret, ensure_ascii=ascii_only)[1:-1] for ascii_only in (True, False)}
    escaped |= {json.dumps(form)[1:-1] for form in escaped} | {form.replace("/", "\\/") for form in escaped}
    return {secret, repr(secret)[1:-1], quote(secret), quote(secret, safe=""), quote_plus(secret), *escaped}
