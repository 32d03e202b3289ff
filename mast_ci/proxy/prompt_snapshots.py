"""Snapshots of a model call's system prompt, tools, model and settings."""

from collections.abc import Sequence

from mast_ci.json_values import JsonObject, filter_objects, to_text
from mast_ci.providers.base import ProviderFormat
from mast_ci.proxy.exchange import ProxyExchange

MAX_PROMPT_SNAPSHOTS = 20


def collect_prompt_snapshots(calls: Sequence[ProxyExchange]) -> list[JsonObject]:
    """Return the distinct, unredacted snapshots of `calls`, in call order."""
    snapshots: list[JsonObject] = []
    for call in calls:
        if call.provider and isinstance(call.request, dict) and len(snapshots) < MAX_PROMPT_SNAPSHOTS:
            snapshot = _build_prompt_snapshot(call.provider, call.endpoint, call.request, call.reply or {})
            snapshots += [snapshot] * (snapshot not in snapshots)
    return snapshots


def _build_prompt_snapshot(
    provider: ProviderFormat, endpoint: str, request: JsonObject, reply: JsonObject
) -> JsonObject:
    messages = [
        item
        for item in filter_objects(provider.get_history(request))
        if item.get("role") in ("system", "developer")
    ]
    prompts = [provider.get_system_prompt(request), *(message.get("content") for message in messages)]
    return {
        "model": provider.get_model_name(endpoint, request, {}),
        "answered_by": provider.get_model_name(endpoint, request, reply) if reply else "",
        "system": "\n".join(_extract_prompt_text(prompt) for prompt in prompts if prompt),
        "tools": {
            to_text(tool.get("name") or tool.get("type")): tool
            for tool in provider.get_tool_definitions(request)
        },
        "settings": provider.get_settings(request),
    }


def _extract_prompt_text(prompt: object) -> str:
    blocks = prompt if isinstance(prompt, list) else [prompt]
    return "\n".join(to_text(block.get("text") if isinstance(block, dict) else block) for block in blocks)
