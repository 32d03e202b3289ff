"""Tests against a real llama.cpp server. A tiny model exercises the protocol and invalid responses."""

import os
from types import SimpleNamespace

import pytest

from tests.support.judge_traces import FAILED_CONTEXT, make_long_trace, make_refund_trace

CONTEXT = 4096
LLAMA = SimpleNamespace(url=os.environ.get("MAST_CI_LLAMA_URL"))

pytestmark = pytest.mark.skipif(
    not LLAMA.url, reason=f"needs MAST_CI_LLAMA_URL: a llama-server with a context of {CONTEXT} tokens"
)


def assert_findings_are_verified(trace, result):
    for claim in [*result.assessment.findings, *filter(None, [result.cause])]:
        assert claim.quote and claim.quote in trace.steps[claim.step - 1].text
    confirmed_modes = {finding.mode for finding in result.assessment.findings}
    assert not ({finding.mode for finding in result.review.unproven} - confirmed_modes) & {
        *result.assessment.assessed
    }


def test_schema_is_accepted_and_findings_are_verified(make_judge, list_cache_files):
    trace = make_refund_trace()
    result = make_judge(LLAMA, key=None, timeout=900, context_tokens=CONTEXT).judge_trace(
        trace, FAILED_CONTEXT
    )
    assert result.review.status == "read"
    assert list_cache_files() and all('"analysis"' in entry.read_text() for entry in list_cache_files())
    assert_findings_are_verified(trace, result)


def test_judge_recovers_from_context_length_error(make_judge, list_cache_files):
    trace = make_long_trace(8)
    result = make_judge(LLAMA, key=None, timeout=900).judge_trace(trace, FAILED_CONTEXT)
    assert any(f'"overflow": {CONTEXT}' in entry.read_text() for entry in list_cache_files())
    assert (result.review.status, result.review.coverage) == ("read", 1)
    assert_findings_are_verified(trace, result)
