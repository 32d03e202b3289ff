"""Invalid settings of agents, turns and faults are rejected with their line."""

import pytest

from mast_ci.config.loader import load_suite
from mast_ci.errors import MastError


@pytest.mark.parametrize(
    ("agent", "rest", "line", "expected_text"),
    [
        ("command: x", "    turns:\n      - a\n      - {when: '(', say: b}", 6, "not a regular expression"),
        ("command: x", "    turns:\n      - {when: a, says: b}", 5, "Did you mean 'say'"),
        ("command: x", "    turns:\n      - {wehn: a, say: b}", 5, "Did you mean 'when'"),
        ("command: x", "    turns:\n      - {when: a}", 5, "say' is missing"),
        ("command: x", "    user:\n      goal: a\n      max_turns: 0", 6, "greater than or equal to 1"),
        ("command: x", "    user: {persona: a}", 4, "goal' is missing"),
        ("python: desk.agents.triage", "", 1, "module:name"),
        ("python: 'a:b', command: x", "", 1, "Keep one"),
        ("command: x, interpreter: python", "", 1, "with `python`"),
        ("start: x", "", 1, "'url' is missing"),
        ("start: x, url: 'http://example.com:80'", "", 1, "loopback URL"),
        ("url: 'http://localhost:{port}'", "", 1, "requires `start`"),
        ("command: x", "    faults:\n      - {kind: error}", 5, "needs the proxy"),
        ("command: x, capture: otlp", "fault_matrix:\n  - {kind: model_500}", 5, "capture: proxy"),
        ("url: http://a", "    faults: {kind: error}", 4, "only input faults"),
        ("command: x", "    faults: {kind: timout}", 4, "Did you mean 'timeout'"),
        ("command: x", "    faults: {kind: text}", 4, "requires the key 'text'"),
        ("command: x", "    faults: {kind: model_429, tool: a}", 4, "does not apply"),
        ("command: x", "    faults: {kind: error, call: 1, chance: 5%}", 4, "Keep one"),
        ("command: x", "fault_matrix: [{kind: input_noise}, {kind: input_noise}]", 4, "listed twice"),
        ("command: x", "fault_matrix: {kind: input_noise, tags: x}", 4, "the tag 'x'"),
        ("command: x, url: http://a", "", 1, "Keep one"),
        ("url: localhost:80", "", 1, "not an HTTP URL"),
        ("url: http://a, capture: proxy", "", 1, "running service"),
        ("command: x, upstream: http://a", "", 1, "capture: proxy"),
        ("timeout: 5", "", 1, "'command' is missing"),
    ],
)
def test_invalid_setting_is_rejected_with_line_number(tmp_path, agent, rest, line, expected_text):
    (tmp_path / "mast.yml").write_text(f"agent: {{{agent}}}\nscenarios:\n  - id: a\n{rest}\n")
    with pytest.raises(MastError) as caught:
        load_suite(tmp_path)
    assert caught.value.line == line and expected_text in str(caught.value)
