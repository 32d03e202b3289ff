import random
from pathlib import Path

import pytest

from mast_ci.providers.registry import get_format_for_endpoint
from mast_ci.proxy.instructions import EMPTY_PROMPT, InstructionSplitter
from mast_ci.traces.redaction.redactor import Redactor

SECRET = "sk-test-4f9a8b7c6d5e4f3a2b1c0d9e"
SPLITTER = InstructionSplitter(Redactor({"SHOP_API_KEY": SECRET}), Path("/project"))


def list_keys(prompt):
    return [span.key for span in SPLITTER.split_prompt(prompt)]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Be brief. Ask first!\nNever lie", ["Be brief.", "Ask first!", "Never lie"]),
        ("\ufeff# Rules\r\n\r\n- Be brief\r\n2. Ask first\r\n", ["Be brief", "Ask first"]),
        ("<rules>\nRules:\n---\nBe brief.\n</rules>", ["Be brief."]),
        ("Refund up to 9.50, e.g. Stamps. Ask Dr. Lee.", ["Refund up to 9.50, e.g. Stamps.", "Ask Dr. Lee."]),
        (
            "Ask before you\nrefund an order.\nname: Ann\ntier: gold",
            ["Ask before you refund an order.", "name: Ann", "tier: gold"],
        ),
        (
            "Use this form.\n```\nOne. Two.\n\n# Three\n```\nStop.",
            ["Use this form.", "``` One. Two. # Three ```", "Stop."],
        ),
        ("请简短。不要退款。", ["请简短。", "不要退款。"]),
    ],
)
def test_prompt_is_split_into_instructions(prompt, expected):
    assert list_keys(prompt) == expected


def test_key_ignores_secrets_and_timestamps():
    assert list_keys(f"Use {SECRET} at 2027-01-08T10:00:00Z.") == list_keys(
        Redactor({"SHOP_API_KEY": SECRET}).redact_text(f"Use {SECRET} at 2027-01-08T10:00:07Z.")
    )


def test_removal_deletes_emptied_lines_and_never_leaves_a_blank_prompt():
    prompt = "# Rules\r\n- Be brief. Be kind.\r\n- Ask first.\r\nStop."
    assert (
        SPLITTER.remove_instructions(prompt, {"Be brief.", "Ask first."}) == "# Rules\r\n- Be kind.\r\nStop."
    )
    assert SPLITTER.remove_instructions("Be brief.\n", {"Be brief."}) == EMPTY_PROMPT


@pytest.mark.parametrize("seed", range(30))
def test_removal_leaves_exactly_the_other_instructions(seed):
    generator = random.Random(seed)
    sentences = [f"Rule number {number} applies{generator.choice('.!?')}" for number in range(12)]
    separators = [" ", "\n", "\r\n", "\n\n## Part\n", "\n- ", "\n  3. "]
    prompt = "".join(generator.choice(separators) + sentence for sentence in sentences)
    removed = set(generator.sample(sentences, generator.randrange(12)))
    assert list_keys(prompt) == sentences
    assert list_keys(SPLITTER.remove_instructions(prompt, removed)) == [
        s for s in sentences if s not in removed
    ]


@pytest.mark.parametrize(
    ("path", "build_request"),
    [
        (
            "/v1/chat/completions",
            lambda text: {
                "messages": [{"role": "system", "content": text}, {"role": "user", "content": "old"}]
            },
        ),
        ("/v1/responses", lambda text: {"instructions": text, "input": "old"}),
        (
            "/v1/responses",
            lambda text: {
                "input": [{"role": "developer", "content": [{"type": "input_text", "text": text}]}]
            },
        ),
        (
            "/v1/messages",
            lambda text: {"system": [{"type": "text", "text": text, "cache_control": {"type": "old"}}]},
        ),
        ("/v1beta/models/m:generateContent", lambda text: {"systemInstruction": {"parts": [{"text": text}]}}),
        ("/v1beta/interactions", lambda text: {"system_instruction": text, "input": "old"}),
        (
            "/model/m/converse",
            lambda text: {
                "system": [{"text": text}],
                "messages": [{"role": "user", "content": [{"text": "old"}]}],
            },
        ),
    ],
)
def test_each_provider_edits_only_the_system_prompt(path, build_request):
    request = build_request("old")
    edited = get_format_for_endpoint(f"POST {path}").edit_system_prompts(request, lambda _: "new")
    assert (edited, request) == (build_request("new"), build_request("old"))
