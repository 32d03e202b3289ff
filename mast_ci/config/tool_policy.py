"""Decides whether a tool call runs, gets a stub result or is denied. Both proxies use this decision."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from mast_ci.config.tools import ToolSettings, get_intercepted_patterns, resolve_tool_settings
from mast_ci.json_values import decode_json

_DENIED_RESULT = "Error: this tool is not allowed, and was not run."
_UNMATCHED_RESULT = "Error: this tool has no result for these arguments."


@dataclass(frozen=True)
class ToolCallResolution:
    action: Literal["run", "stub", "deny", "withhold", "unmatched"]
    """Only `run` lets the tool run, and only `deny` fails the run.

    `withhold` is a denial by the other commit. `unmatched` means that no entry of `responses` matches.
    """
    result: str = ""
    """The text that replaces the tool's result."""

    @property
    def is_error(self) -> bool:
        """Whether `result` is reported as a tool error."""
        return self.action not in ("run", "stub")


WITHHELD_CALL = ToolCallResolution("withhold", _DENIED_RESULT)


@dataclass(frozen=True)
class ToolHistory:
    """Evidence that a tool was renamed."""

    baseline_tools: frozenset[str] = frozenset()
    """The tools that any run of the baseline offered. Empty if they are unknown."""
    scenario_tools: frozenset[str] = frozenset()
    """Those that the baseline's runs of this scenario offered."""
    removed_words: frozenset[str] = frozenset()
    """The words that the diff removes from the source."""
    added_words: frozenset[str] = frozenset()


@dataclass(frozen=True)
class ToolPolicy:
    """The stubs and denials of one trial."""

    tools: Mapping[str, ToolSettings] = field(default_factory=dict)
    """The settings of the trial's own commit."""
    other_tools: Sequence[Mapping[str, ToolSettings]] = ()
    """For the control and blame: each commit's settings, which apply to a tool that `tools` lets run."""
    history: ToolHistory = ToolHistory()

    @property
    def intercepted_tools(self) -> dict[str, ToolSettings]:
        """`tools` with the other commit's stubs and denials, or nothing if neither has any."""
        others = {
            name: tool for tools in self.other_tools for name, tool in tools.items() if tool.is_intercepted
        }
        return others | dict(self.tools) if self.intercepted_patterns else {}

    @property
    def intercepted_patterns(self) -> list[str]:
        layers = (self.tools, *self.other_tools)
        return list(dict.fromkeys(name for tools in layers for name in get_intercepted_patterns(tools)))

    def is_intercepted(self, name: str, offered: Collection[str] = (), server: str | None = None) -> bool:
        """Return whether the tool `name` must not run. The arguments of a call never change that."""
        return self.resolve_call(name, {}, offered, server).action != "run"

    def resolve_call(
        self, name: str, arguments: Any, offered: Collection[str] = (), server: str | None = None
    ) -> ToolCallResolution:
        """Resolve a call of `name` with `arguments`, a mapping or its JSON text.

        `offered` and `server` are those of `matches_tool_name`.
        """
        for index, tools in enumerate((self.tools, *self.other_tools)):
            tool = resolve_tool_settings(tools, name, offered, server)
            if tool.deny:
                return WITHHELD_CALL if index else ToolCallResolution("deny", _DENIED_RESULT)
            if tool.is_intercepted:
                result = tool.find_stub_result(decode_json(arguments))
                if result is None:
                    return ToolCallResolution("unmatched", _UNMATCHED_RESULT)
                return ToolCallResolution("stub", result)
        return ToolCallResolution("run")
