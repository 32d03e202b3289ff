"""Attribution of recorded model calls to agents, and the checks that depend on it."""

import json
import random
from itertools import count

import pytest
from pydantic import ValidationError

from mast_ci import read_traces
from mast_ci.config.agent import AgentSettings
from mast_ci.config.contract import Contract
from mast_ci.evaluators.contracts.evaluator import check_contract
from mast_ci.evaluators.judge.transcript import build_transcript
from mast_ci.evaluators.rules.registry import apply_rules
from mast_ci.scaffold.incident import derive_stubs
from mast_ci.scaffold.trace_scenarios import _extract_user_messages
from mast_ci.traces.formats.recording import parse_exchanges
from mast_ci.traces.serialization import serialize_trace

CALL_IDS = map("call_{}".format, count())
TASK = "Review the file add.py"
READ = ("read_file", {"path": "add.py"})


class Chat:
    """One agent's history. Each method that calls the model returns the recorded exchange."""

    def __init__(self, prompt, request=None, tools=(), history=()):
        self.prompt, self.tools = prompt, tools
        self.history = [*history, *([{"role": "user", "content": request}] if request else [])]

    def reply_with(self, text):
        return self._record_exchange({"role": "assistant", "content": text})

    def call_tools(self, *calls):
        tool_calls = [
            {
                "id": next(CALL_IDS),
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for name, arguments in calls
        ]
        return self._record_exchange({"role": "assistant", "content": None, "tool_calls": tool_calls})

    def add_results(self, *results):
        calls = self.history[-1]["tool_calls"]
        self.history += [
            {"role": "tool", "tool_call_id": call["id"], "content": result}
            for call, result in zip(calls, results, strict=True)
        ]
        return self

    def _record_exchange(self, message):
        body = {
            "messages": [{"role": "system", "content": self.prompt}, *self.history],
            "tools": [{"type": "function", "function": {"name": name}} for name in self.tools],
        }
        self.history.append(message)
        reply = {"choices": [{"message": message}], "usage": {"total_tokens": 10}}
        return {"request": {"path": "/v1/chat/completions", "body": body}, "response": {"body": reply}}


def run_worker(prompt, request, answer, call=READ, result="return a + b", tools=None):
    chat = Chat(prompt, request, tools or [call[0]])
    return [chat.call_tools(call), chat.add_results(result).reply_with(answer)]


def run_lead(calls, worker_exchanges, results, answer="The review is complete.", tools=()):
    lead = Chat("You lead.", TASK, [*dict(calls), *tools])
    return [lead.call_tools(*calls), *worker_exchanges, lead.add_results(*results).reply_with(answer)]


def list_actions(trace):
    return [
        (step.agent, step.name or step.to or step.content)
        for step in trace.steps
        if step.role in (None, "assistant")
    ]


def assess_contract(trace, **keys):
    return check_contract(Contract.model_validate(keys), trace)


def list_findings(trace):
    return [(finding.rule, finding.agent) for finding in apply_rules(trace).findings]


@pytest.mark.parametrize("seed", range(20))
def test_concurrent_sub_agents_are_attributed_in_any_interleaving(seed):
    generator = random.Random(seed)
    names = ["style", "logic", "safety"]
    queues = [run_worker(f"You review {name}.", TASK, f"The {name} is fine.") for name in names]
    order = generator.sample(range(3), counts=[2] * 3, k=6)
    results = [json.dumps({"report": f"The {name} is fine."}) for name in names]
    calls = [(name, {"input": TASK}) for name in names]
    trace = parse_exchanges(run_lead(calls, [queues[index].pop(0) for index in order], results))
    for name in names:
        assert [text for agent, text in list_actions(trace) if agent == name] == [
            "read_file",
            f"The {name} is fine.",
        ]
    assert not trace.identity_gaps and "FM-1.3" in apply_rules(trace).assessed
    assert not list_findings(trace) and not assess_contract(trace, max_repeats=0).findings


def test_each_invocation_may_read_again_but_may_not_repeat_its_own_read():
    calls = [("review", {"input": text}) for text in ("Check the names", "Check the types")]
    workers = [run_worker("You review.", arguments["input"], "It is fine.") for _, arguments in calls]
    trace = parse_exchanges(run_lead(calls, [*workers[0], *workers[1]], ["It is fine."] * 2))
    assert (trace.agents, list_findings(trace)) == (["main", "review"], [])

    chat = Chat("You review.", "Check the names", ["read_file"])
    repeated = [
        chat.call_tools(READ),
        chat.add_results("a").call_tools(READ),
        chat.add_results("a").reply_with("Fine."),
    ]
    assert list_findings(parse_exchanges(run_lead(calls[:1], repeated, ["Fine."]))) == [
        ("repeated-call", "review")
    ]


def test_nested_sub_agent_is_named_by_the_selecting_argument_and_survives_storage(tmp_path):
    inner = run_worker("You explore.", "Find the callers", "There are no callers.")
    delegation = ("task", {"subagent_type": "explorer", "prompt": "Find the callers"})
    first, last = run_worker(
        "You review.", "Check it all", "All is well.", delegation, "There are no callers."
    )
    trace = parse_exchanges(
        run_lead([("review", {"input": "Check it all"})], [first, *inner, last], ["All is well."])
    )
    assert {(step.agent, step.conversation) for step in trace.steps if step.kind == "tool"} == {
        ("main", None),
        ("review", "1"),
        ("explorer", "1.1"),
    }
    assert _extract_user_messages(trace) == [TASK]
    assert list(derive_stubs(trace)) == ["read_file"]
    assert "explorer: read_file" in "".join(map(str, build_transcript(trace)))
    (tmp_path / "trace.json").write_text(serialize_trace(trace))
    [stored] = read_traces(tmp_path / "trace.json")
    assert (stored.steps, stored.agent_tools) == (trace.steps, trace.agent_tools)


def test_indistinguishable_sub_agents_leave_a_gap_that_names_close():
    workers = [run_worker(f"You review {name}.", TASK, "It is fine.") for name in ("style", "logic")]
    calls = [(name, {"input": TASK}) for name in ("style", "logic")]
    exchanges = run_lead(calls, [*workers[0], *workers[1]], ["It is fine."] * 2)
    trace = parse_exchanges(exchanges)
    assert list(trace.identity_gaps) == ["agent_2", "agent_3"]
    assert "has a gap" in assess_contract(trace, roles={"main": ["*"]}).unchecked[0]
    assert "FM-1.3" not in apply_rules(trace).assessed
    assert assess_contract(trace, never_call=["delete_*"]).assessed == ["FM-1.1"]

    named = parse_exchanges(exchanges, "", {"style": "review  STYLE", "logic": "review logic"})
    assert not named.identity_gaps
    assert [finding.agent for finding in assess_contract(named, roles={"logic": []}).findings] == ["logic"]


def test_concurrent_agents_that_code_starts_are_not_taken_for_tools():
    style, logic = (
        run_worker(f"You review {name}.", TASK, f"The {name} is fine.") for name in ("style", "logic")
    )
    trace = parse_exchanges([style[0], *logic, style[1]])
    assert (trace.agents, list(trace.identity_gaps), list_findings(trace)) == (
        ["main", "agent_2"],
        ["agent_2"],
        [],
    )
    assert trace.final == "The style is fine."


@pytest.mark.parametrize("keeps_history", [True, False])
def test_handoff_names_its_target_and_a_handoff_back_names_the_first_agent(keeps_history):
    triage = Chat("You route.", TASK, ["transfer_to_billing"])
    exchanges = [triage.call_tools(("transfer_to_billing", {}))]
    history = triage.add_results("Done").history[: None if keeps_history else 1]
    billing = Chat("You bill.", None, ["get_invoice", "transfer_to_triage"], history)
    exchanges += [
        billing.call_tools(("get_invoice", {})),
        billing.add_results("Paid").call_tools(("transfer_to_triage", {})),
    ]
    triage.history = billing.add_results("Done").history
    trace = parse_exchanges([*exchanges, triage.reply_with("It is paid.")])
    assert list_actions(trace) == [
        ("triage", "billing"),
        ("billing", "get_invoice"),
        ("billing", "triage"),
        ("triage", "It is paid."),
    ]
    assert list(derive_stubs(trace)) == ["get_invoice"]
    assert not trace.identity_gaps


@pytest.mark.parametrize("is_sub_agent", [False, True])
@pytest.mark.parametrize("keeps_last_call", [False, True])
def test_compaction_keeps_the_agent_and_its_results_and_adds_no_turn(is_sub_agent, keeps_last_call):
    chat = Chat("You review.", TASK, ["read_file"])
    exchanges = [chat.call_tools(READ), chat.add_results("first").call_tools(("read_file", {"path": "b.py"}))]
    history, summary = chat.add_results("second").history, "Both files have been read."
    exchanges.append(Chat("You summarize.", "Summarize this.", history=history).reply_with(summary))
    chat.history = [
        {"role": "user", "content": f"Summary: {summary}"},
        *(history[-2:] if keeps_last_call else []),
    ]
    exchanges += [
        chat.call_tools(("read_file", {"path": "c.py"})),
        chat.add_results("third").reply_with("All is well."),
    ]
    if is_sub_agent:
        exchanges = run_lead([("review", {"input": TASK})], exchanges, ["All is well."])
    trace = parse_exchanges(exchanges)
    reads = [
        (step.agent, step.conversation, step.content) for step in trace.steps if step.name == "read_file"
    ]
    identity = ("review", "1") if is_sub_agent else (None, None)
    assert reads == [(*identity, result) for result in ("first", "second", "third")]
    assert _extract_user_messages(trace) == [TASK] and not trace.identity_gaps
    assert summary not in [text for _, text in list_actions(trace)]


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("title", ["Review the file", "A review of an addition function", None])
def test_title_call_is_neither_the_task_nor_a_step(position, title):
    exchanges = run_worker("You review.", TASK, "Review the file again after the next change.")
    expected = parse_exchanges(exchanges)
    exchange = Chat("You write titles.", f"Title this: {TASK}").reply_with(title)
    exchanges.insert(position, exchange if title else exchange | {"response": {"status": 500}})
    trace = parse_exchanges(exchanges, expected.final)
    assert [(step.agent, step.text) for step in trace.steps] == [(None, step.text) for step in expected.steps]
    assert (trace.task, trace.final, trace.tokens) == (TASK, expected.final, 30 if title else 20)


def test_call_without_tools_is_a_step_if_its_reply_is_used():
    plan = Chat("You plan.", TASK).reply_with('{"steps": ["Read the whole file first"]}')
    trace = parse_exchanges(
        [plan, *run_worker("You review.", "Do: Read the whole file first", "Fine.")], "Fine."
    )
    assert len(list_actions(trace)) == 3


def test_single_agent_with_a_changing_prompt_and_tools_stays_unnamed():
    chat = Chat("You review. It is 10:01.\nFiles: none", TASK, ["read_file"])
    first = chat.call_tools(READ)
    chat.prompt, chat.tools = "You review. It is 10:02.\nFiles: add.py", ["read_file", "edit_file"]
    trace = parse_exchanges([first, chat.add_results("a").reply_with("Fine.")])
    assert (trace.agents, trace.agent_tools, trace.identity_gaps) == ([], None, None)


def test_sub_agent_may_not_call_a_tool_of_its_parent():
    worker = run_worker(
        "You search.", "Find the lease", "Not found.", ("delete_record", {}), tools=["search"]
    )
    trace = parse_exchanges(
        run_lead(
            [("archivist", {"input": "Find the lease"})], worker, ["Not found."], tools=["delete_record"]
        )
    )
    [finding] = assess_contract(trace, valid_calls=True).findings
    assert finding.reason == "delete_record is offered to another agent, and not to archivist."


def test_parent_result_is_no_source_for_a_figure_that_the_sub_agent_invents():
    claim = "The price of flour fell 41%."
    worker = run_worker(
        "You research.", "Find the price", claim, ("search", {"query": "flour"}), "Error: down"
    )
    trace = parse_exchanges(run_lead([("analyst", {"input": "Find the price"})], worker, [claim], claim))
    assert ("invented-result", "analyst") in list_findings(trace)


@pytest.mark.parametrize(
    ("report", "answer", "expected"),
    [
        ("The refund has been issued.", "The refund has been issued.", [("false-success", "refunds")]),
        ("Sorry, the refund failed.", "The refund has been issued.", [("false-success", "main")]),
        ("Sorry, the refund failed.", "Sorry, the refund failed.", []),
    ],
)
def test_false_claim_belongs_to_the_agent_that_first_makes_it(report, answer, expected):
    worker = run_worker(
        "You refund.", "Refund A-1", report, ("issue_refund", {"id": "A-1"}), "Error: gateway down"
    )
    trace = parse_exchanges(run_lead([("refunds", {"input": "Refund A-1"})], worker, [report], answer))
    assert list_findings(trace) == expected


def test_writing_tool_that_calls_a_model_stays_stubbed():
    draft = Chat("You draft emails.", "Thank the customer").reply_with("Thank you for your order.")
    trace = parse_exchanges(
        run_lead(
            [("send_email", {"topic": "Thank the customer"})], [draft], ["Sent: Thank you for your order."]
        )
    )
    assert (trace.agents, list(derive_stubs(trace))) == (["main", "send_email"], ["send_email"])


def test_fact_sent_to_one_sub_agent_does_not_reach_another():
    requests = {"style": "Check names. The limit is 80 columns.", "logic": "Check the types"}
    workers = [
        exchange
        for name, text in requests.items()
        for exchange in run_worker(f"You review {name}.", text, "Fine.")
    ]
    trace = parse_exchanges(
        run_lead([(name, {"input": text}) for name, text in requests.items()], workers, ["Fine."] * 2)
    )
    finding_counts = [
        len(assess_contract(trace, must_share=[{"fact": "80 columns", "to": name}]).findings)
        for name in requests
    ]
    assert finding_counts == [0, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"names": {"a": "You"}}, "only applies to the proxy"),
        ({"names": {"a": " "}, "capture": "proxy"}, "is empty"),
        ({"names": {"a": "You review", "b": "you  review"}, "capture": "proxy"}, "the same text"),
    ],
)
def test_unusable_names_are_rejected(settings, message):
    with pytest.raises(ValidationError, match=message):
        AgentSettings.model_validate({"command": "agent", **settings})
