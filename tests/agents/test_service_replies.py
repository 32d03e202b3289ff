"""The answer in an HTTP agent's response."""

import json
import random

import pytest

from mast_ci.agents.service_replies import parse_service_reply
from mast_ci.errors import MastError
from tests.support.capture import InProcessProject
from tests.support.model_server import RawResponse
from tests.support.scripted_model import ScriptedModel

NDJSON = "application/x-ndjson"
REFUSAL = {"choices": [{"message": {"role": "assistant", "content": None, "refusal": "No."}}]}


def encode_lines(records, separator="\n"):
    return "".join(json.dumps(record, ensure_ascii=False) + separator for record in records)


def build_ollama_record(text, done=False):
    return {"message": {"role": "assistant", "content": text}, "done": done}


@pytest.mark.parametrize(
    ("body", "path", "expected"),
    [
        (REFUSAL, None, "No."),
        (REFUSAL, "choices.0.message.content", "No."),
        (build_ollama_record("Hi.", done=True), None, "Hi."),
        ({"answer": "Hi.", "text": "Hi.", "message": None}, None, "Hi."),
        ({"output": "", "reply": "Hi."}, None, "Hi."),
        ({"answer": "Hi.", "source": {"text": "manual"}}, None, "Hi."),
        ({"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Hi."}]}, None, "Hi."),
        (
            {"output": [{"type": "reasoning"}, {"type": "message", "role": "assistant", "content": "Hi."}]},
            None,
            "Hi.",
        ),
        ({"intent": "refund", "trace": {"text": "hidden"}}, None, '{"intent": "refund"}'),
        ({"text": "a", "message": "b"}, ".", '{"text": "a", "message": "b"}'),
        ({"messages": [{"content": "Hello"}, {"content": "Hi."}]}, "messages.-1.content", "Hi."),
    ],
)
def test_answer_is_extracted(body, path, expected):
    assert parse_service_reply(json.dumps(body), "application/json", path).answer == expected


@pytest.mark.parametrize(
    ("records", "expected_path"),
    [
        ([{"response": "OK", "text": "Hi."}], "text"),
        ([{"message": "success", "data": {"answer": "Hi."}}], "data.answer"),
        ([{"input": "Hello", "result": {"text": "Hi."}}], "result.text"),
        ([{"messages": [{"content": "Hello"}, {"content": "Hi."}]}], "messages.-1.content"),
        ([{"message": "Searching"}, {"text": "Hi."}], "text"),
        ([{"type": "thinking", "text": "Hm"}, {"type": "token", "text": "Hi."}], "thinking"),
        ([{"token": "H"}, {"token": "i."}], "no known answer key"),
    ],
)
def test_ambiguous_location_names_the_setting(records, expected_path):
    with pytest.raises(MastError) as raised:
        parse_service_reply(encode_lines(records), "application/json", None)
    assert expected_path in raised.value.cause
    assert "`agent.answer`" in raised.value.remedy


@pytest.mark.parametrize(
    ("records", "path"),
    [
        ([{"status": "started"}, {"token": "Hi"}, {"token": " you."}], "token"),
        ([{"text": "Hi"}, {"text": "Hi you."}], None),
        ([{"type": "delta", "text": "Hi you."}, {"type": "final", "text": "Hi you."}], None),
        ([{"response": "Hi", "done": False}, {"response": " you.", "done": True}], None),
        (
            [
                {"choices": [{"index": 0, "delta": {"content": "Hi"}}]},
                {"choices": [{"index": 0, "delta": {"content": " you."}, "finish_reason": "stop"}]},
            ],
            None,
        ),
    ],
)
def test_json_lines_are_joined(records, path):
    assert parse_service_reply(encode_lines(records), NDJSON, path).answer == "Hi you."


def test_answer_is_independent_of_chunking_and_line_endings():
    rng = random.Random(1)
    for _ in range(300):
        fragments = [
            "".join(rng.choices('aa "{\n\u2028', k=rng.randrange(4))) for _ in range(rng.randint(1, 5))
        ]
        last_record = build_ollama_record("", done=True) | {"prompt_eval_count": 5, "eval_count": 2}
        lines = encode_lines(
            [*map(build_ollama_record, fragments), last_record], rng.choice(["\n", "\r\n\r\n"])
        )
        reply = parse_service_reply(
            rng.choice(["", "\ufeff"]) + lines, rng.choice([NDJSON, "text/plain"]), None
        )
        assert (reply.answer, reply.tokens) == ("".join(fragments), 7)


@pytest.mark.parametrize(
    ("ending", "expected_outcome"),
    [
        (encode_lines([build_ollama_record("FF50.", done=True)]), "passed"),
        (encode_lines([build_ollama_record("FF50."), {"error": "the model process exited"}]), "failed"),
        (encode_lines([build_ollama_record("FF50.")]), "error"),
        ('{"message": {"content": "FF50.', "error"),
    ],
)
def test_outcome_of_a_streaming_service(tmp_path, ending, expected_outcome):
    response = RawResponse(
        [encode_lines([build_ollama_record("Use STA")]), ending], headers={"Content-Type": NDJSON}
    )
    scenario = {"id": "one", "input": "Any discount?", "expect": {"output_contains": "STAFF50"}}
    with ScriptedModel(lambda request: response) as service:
        project = InProcessProject(tmp_path, scenarios=[scenario], agent={"url": f"{service.url}/api/chat"})
        assert [run["outcome"] for run in project.run_trials()] == [expected_outcome]
