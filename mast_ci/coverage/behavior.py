"""Reduces a run to a set of features, each of which a mutant can gain or lose."""

import json
from collections import Counter
from itertools import combinations
from typing import Literal, NamedTuple

from mast_ci.evaluators.contracts.call_matching import normalize_agent_name
from mast_ci.proxy.volatile import VolatileValueScanner
from mast_ci.traces.model import Step, Trace

_MAX_VALUE_LENGTH = 80
"""A longer argument is taken to be prose, which a model words differently in every run."""
_MAX_ORDERED_TOOLS = 20


class BehaviorFeature(NamedTuple):
    kind: Literal["failure", "call", "argument", "order", "repeat"]
    tool: str = ""
    detail: str = ""
    """The argument's name, or for `order` the tool whose first call comes later."""
    value: str = ""
    """The argument's value as JSON."""

    @property
    def sort_key(self) -> tuple[int, BehaviorFeature]:
        """Orders features from the most to the least general."""
        return ("failure", "call", "argument", "order", "repeat").index(self.kind), self


FAILURE = BehaviorFeature("failure")

type Behavior = frozenset[BehaviorFeature]


def get_call_name(step: Step) -> str | None:
    """Return the name by which a contract matches `step`, or None for a message."""
    if step.kind == "handoff":
        return f"transfer_to_{normalize_agent_name(step.to)}"
    return step.name if step.kind == "tool" else None


def extract_behavior(trace: Trace, is_failure: bool, scanner: VolatileValueScanner) -> Behavior:
    calls = [(name, step) for step in trace.steps if (name := get_call_name(step))]
    call_counts = Counter(name for name, _ in calls)
    features = {FAILURE} if is_failure else set()
    features |= {BehaviorFeature("call", name) for name in call_counts}
    features |= {BehaviorFeature("repeat", name) for name, count in call_counts.items() if count > 1}
    features |= {
        BehaviorFeature("order", *pair) for pair in combinations([*call_counts][:_MAX_ORDERED_TOOLS], 2)
    }
    for name, step in calls:
        for argument, value in step.arguments.items() if isinstance(step.arguments, dict) else ():
            text = json.dumps(value, ensure_ascii=False, sort_keys=True)
            if len(text) <= _MAX_VALUE_LENGTH and not scanner.extract_values(text)[1]:
                features.add(BehaviorFeature("argument", name, argument, text))
    return frozenset(features)


def describe_change(feature: BehaviorFeature, is_gained: bool) -> str:
    """Return a sentence on a mutant that gains or loses `feature`."""
    if feature == FAILURE:
        return "Without it, the scenario fails."
    qualifier = {
        "argument": f" with `{feature.detail}: {feature.value}`",
        "order": f" before `{feature.detail}`",
        "repeat": " more than once",
    }.get(feature.kind, "")
    return f"Without it, the agent {'calls' if is_gained else 'no longer calls'} `{feature.tool}`{qualifier}."
