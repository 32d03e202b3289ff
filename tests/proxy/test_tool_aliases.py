"""A misspelled, renamed or prefixed tool does not escape its stub or denial."""

import random

import pytest

from mast_ci.config.scenario import RunnableScenario
from mast_ci.config.tool_policy import ToolHistory, ToolPolicy
from mast_ci.proxy.sources import RequestRejectedError
from mast_ci.proxy.tool_aliases import resolve_guarded_call
from tests.support.capture import capture_agent, post_chat
from tests.support.scripted_model import build_reply, get_tool_results


def parse_tools(tools):
    return RunnableScenario.model_validate({"id": "one", "tools": tools}).tools


def get_action(policy, name, offered):
    try:
        return resolve_guarded_call(policy, name, {}, offered).action
    except RequestRejectedError:
        return "refuse"


@pytest.mark.parametrize(
    ("tools", "name", "history", "expected"),
    [
        ({"cancel_fligth": "deny"}, "cancel_flight", {}, "refuse"),
        ({"cancel_fligth": "deny"}, "mcp__air__cancel_flight", {}, "refuse"),
        ({"cancelFlight": "deny"}, "cancel_flight", {}, "refuse"),
        ({"sned_*": "deny"}, "send_mail", {}, "refuse"),
        ({"shop_refund": "deny"}, "refund", {}, "refuse"),
        ({"cancel_fligth": "deny", "cancel_flight": {"deny": False}}, "cancel_flight", {}, "run"),
        ({"set_order": "deny"}, "get_order", {}, "run"),
        ({"get_orders": "deny"}, "get_order", {"baseline_tools": {"get_order", "get_orders"}}, "run"),
        ({"send_mail": "deny"}, "notify", {}, "run"),
        ({"send_mail": "deny"}, "notify", {"baseline_tools": {"send_mail"}}, "refuse"),
        ({"send_mail": "deny"}, "notify", {"baseline_tools": {"notify"}}, "run"),
        ({"send_mail": "deny"}, "notify", {"removed_words": {"sendMail"}}, "refuse"),
        ({"send_mail": "deny"}, "final_answer", {"removed_words": {"send_mail"}}, "run"),
        ({"lookup": "deny"}, "notify", {"baseline_tools": {"lookup"}, "removed_words": {"lookup"}}, "run"),
    ],
)
def test_unlisted_tool_is_refused_only_while_a_stub_is_unmatched(tools, name, history, expected):
    policy = ToolPolicy(parse_tools(tools), history=ToolHistory(**history))
    assert get_action(policy, name, ["lookup", name]) == expected


def test_proxy_refuses_call_and_names_both_tools(proxy, model, live):
    model.script = lambda request: build_reply(request, calls=[("cancel_flight", {})])
    offered, responses = [{"type": "function", "function": {"name": "cancel_flight"}}], []
    capture = capture_agent(
        proxy,
        lambda env: responses.append(post_chat(env, tools=offered)),
        live,
        tools={"cancel_fligth": "deny"},
    )
    assert responses[0][0] == 400 and capture.error.outcome == "error"
    assert "`cancel_flight`" in capture.error.message and "`cancel_fligth`" in capture.error.message


def test_proxy_selects_response_by_arguments(proxy, model, live):
    def build_response(request):
        calls = [("weather", {"city": city}) for city in ("Oslo", "Rome")]
        results = get_tool_results(request.body)
        return build_reply(request, "Done") if results else build_reply(request, calls=calls)

    model.script = build_response
    tools = {"weather": {"responses": [{"arguments": {"city": "Oslo"}, "returns": "Cold"}]}}
    capture = capture_agent(proxy, post_chat, live, tools=tools)
    results = [step.content for step in capture.trace.steps if step.kind == "tool"]
    assert results == ["Cold", "Error: this tool has no result for these arguments."]
    assert "`weather`" in capture.warnings[0] and not capture.denied_tools


NAMES = [
    f"{verb}_{noun}"
    for verb in ("send", "cancel", "get", "delete", "notify")
    for noun in ("email", "flight", "customer", "invoice")
] + ["refund", "pay", "escalate"]
PREFIXES = ["", "", "", "shop_", "crm-", "shop.", "mcp__shop__", "mcp__crm__"]


def generate_commits(generator):
    """Return the base and the candidate. Each maps a tool's identity to (prefix, name, key in `tools`)."""
    names = iter(generator.sample(NAMES, 10))
    base, candidate = {}, {}
    for identity in range(generator.randint(1, 5)):
        prefix, name = generator.choice(PREFIXES), next(names)
        key = generator.choice([None, name, prefix + name])
        base[identity] = prefix, name, key
        prefix = generator.choice([prefix, prefix, generator.choice(PREFIXES)])
        name = generator.choice([name, name, next(names)])
        candidate[identity] = prefix, name, generator.choice([key, key, None, name, prefix + name])
        if generator.random() < 0.2:
            # The tool exists in one commit only, and its key may remain in the other.
            commit, other = generator.sample([base, candidate], 2)
            prefix, name, key = other[identity]
            other[identity] = prefix, name, key and generator.choice([name, prefix + name])
            commit[identity] = "", None, generator.choice([None, name])
    return base, candidate


def list_offered(commit):
    return {identity: prefix + name for identity, (prefix, name, _) in commit.items() if name}


def test_no_side_runs_an_intercepted_tool_under_any_name():
    run_count = stopped_count = 0
    for seed in range(1500):
        generator = random.Random(seed)
        base, candidate = commits = generate_commits(generator)
        base_tools, candidate_tools = (
            parse_tools({key: generator.choice(["deny", {"returns": "Ok"}]) for *_, key in c.values() if key})
            for c in commits
        )
        old, new = (
            {word for name in list_offered(commit).values() for word in name.split(".")} for commit in commits
        )
        baseline = frozenset(list_offered(base).values() if seed % 2 else ())
        history = ToolHistory(baseline, baseline, frozenset(old - new), frozenset(new - old))
        mixed = {identity: generator.choice(commits)[identity] for identity in base}
        both = (candidate_tools, base_tools)
        sides = {
            "candidate": (candidate, ToolPolicy(candidate_tools, (), history), [candidate]),
            "control": (base, ToolPolicy(base_tools, both, history), commits),
            "blame": (mixed, ToolPolicy(candidate_tools, both, history), commits),
        }
        for side, (code, policy, binding_commits) in sides.items():
            offered = list_offered(code)
            for identity, name in offered.items():
                action = get_action(policy, name, list(offered.values()))
                if any(commit[identity][2] for commit in binding_commits):
                    assert action != "run", (seed, side, name, base, candidate)
                    stopped_count += 1
                if side == "control" and not base[identity][2]:
                    assert action != "deny", (seed, name)
                run_count += action == "run"
    assert run_count > 1000 and stopped_count > 5000
