"""Turns an agent into a mutant by editing its model requests, and keeps tools that may write from it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mast_ci.config.tool_names import matches_tool_name
from mast_ci.config.tools import ToolSettings, resolve_tool_settings
from mast_ci.json_values import get_nested
from mast_ci.providers.content import parse_tool_definitions
from mast_ci.proxy.exchange import ProxyExchange
from mast_ci.proxy.instructions import InstructionSplitter
from mast_ci.proxy.sources import RequestRejectedError
from mast_ci.results.trials import PromptMutation
from mast_ci.traces.events import get_handoff_agent
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.wording import format_names

SIDE_EFFECTS_HINT = (
    "Under `tools`, stub it, deny it or mark it `effect: read`. If it may run, pass --allow-side-effects."
)


def is_handoff_tool(name: str, schema: Any) -> bool:
    """Return whether the tool only passes control. `transfer_to_savings(amount)` does not."""
    parameters = set(get_nested(schema, "properties") or ())
    return bool(get_handoff_agent(name)) and parameters <= {"agent_name"}


def list_unsafe_tools(schemas: Mapping[str, Any], settings: Mapping[str, ToolSettings]) -> list[str]:
    """Return the tools in `schemas` that may write. A name such as `get_order` is no evidence of a read."""
    unsafe_names = []
    for name, schema in schemas.items():
        tool = resolve_tool_settings(settings, name, schemas)
        is_control_flow = is_handoff_tool(name, schema) or not matches_tool_name(name, "*")
        if not (tool.is_intercepted or (tool.effect == "read" if tool.effect else is_control_flow)):
            unsafe_names.append(name)
    return unsafe_names


class PromptMutator:
    def __init__(
        self, mutation: PromptMutation, tools: Mapping[str, ToolSettings], redactor: Redactor, directory: Path
    ) -> None:
        self._mutation = mutation
        self._tools = tools
        self._splitter = InstructionSplitter(redactor, directory)

    def mutate_request(self, exchange: ProxyExchange) -> ProxyExchange:
        """Return `exchange` without the removed instructions.

        Raises `RequestRejectedError` if it offers a tool that may write. A mutant can hand off to an agent
        that no unmutated run reached, so the check before the first mutant is not sufficient.
        """
        provider, request = exchange.provider, exchange.request
        if not (provider and isinstance(request, dict)):
            return exchange
        schemas = dict.fromkeys(provider.get_hosted_tools(request)) | parse_tool_definitions(
            provider.get_tools(request)
        )
        if not self._mutation.allows_side_effects and (names := list_unsafe_tools(schemas, self._tools)):
            cause = f"The proxy stopped a mutant that was offered {format_names(names)}, which may write"
            raise RequestRejectedError(cause, SIDE_EFFECTS_HINT)
        keys = self._mutation.removed_instructions
        mutated = provider.edit_system_prompts(
            request, lambda text: self._splitter.remove_instructions(text, keys)
        )
        if mutated == request:
            return exchange
        return ProxyExchange(exchange.endpoint, json.dumps(mutated).encode(), is_modified=True)
