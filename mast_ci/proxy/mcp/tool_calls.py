"""Records the MCP tool calls of one trial, and decides which get a stub, a denial or a fault."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mast_ci.config.fault import ERROR_FAULT_KINDS, Fault
from mast_ci.config.tool_names import matches_tool_name
from mast_ci.config.tool_policy import ToolCallResolution, ToolPolicy
from mast_ci.files import MIB
from mast_ci.json_values import (
    MAX_DEPTH,
    JsonObject,
    decode_json,
    exceeds_max_depth,
    filter_objects,
    get_nested,
    to_text,
)
from mast_ci.parsing.json_schema import SchemaValidator
from mast_ci.proxy.faults import ToolFaultSelector, apply_tool_fault
from mast_ci.proxy.mcp.trace import McpToolCall
from mast_ci.results.problems import TrialProblem
from mast_ci.traces.tool_errors import is_error_result
lazy from mast_ci.proxy.server import MAX_RUN_BYTES

REQUEST_TIMEOUT_CODE = -32001
"""The JSON-RPC error code with which the MCP SDKs report a timeout."""

_VERSION_META_KEY = "io.modelcontextprotocol/protocolVersion"

type _ToolKey = tuple[str, str]
"""The server name and the server's own name for the tool."""


@dataclass
class ActiveCall:
    """A tool call that has no final response yet."""

    record: McpToolCall
    resolution: ToolCallResolution
    faults: list[Fault] = field(default_factory=list)
    """The faults selected for this call. The first that changes the result applies."""
    needs_result_type: bool = False
    """Whether the request's protocol version, 2026-07-28 or later, requires `resultType`."""

    @property
    def may_replace_result(self) -> bool:
        """Whether the proxy may build a result that the client validates against the `outputSchema`."""
        return self.resolution.action == "stub" or any(
            fault.kind not in ERROR_FAULT_KINDS for fault in self.faults
        )


class McpToolInterceptor:
    """Holds the tools and calls of all MCP servers of one trial. It runs on the capture server's loop."""

    def __init__(self, policy: ToolPolicy, fault_selector: ToolFaultSelector) -> None:
        self.calls: list[McpToolCall] = []
        self.tools: dict[_ToolKey, JsonObject] = {}
        """The definitions that the servers have listed."""
        self.task_calls: dict[tuple[str, str], ActiveCall] = {}
        """The calls that run as tasks, by server name and task id."""
        self.problem: TrialProblem | None = None
        self._policy = policy
        self.fault_selector = fault_selector
        self._aliases: dict[_ToolKey, dict[str, set[str]]] = {}
        """The model's names for a tool, each with the names of the other offered tools."""
        self._recorded_length = 0
        self._awaiting_input: list[ActiveCall] = []
        self._unclaimed_calls: list[McpToolCall] = []

    def register_tools(self, server: str, result: Any) -> None:
        """Store the definitions in the `result` of a `tools/list` request."""
        for tool in filter_objects(get_nested(result, "tools")):
            if exceeds_max_depth(tool):
                self._report_limit(f"A tool of `{server}` nests deeper than the limit of {MAX_DEPTH} levels")
            else:
                self.tools[server, to_text(tool.get("name"))] = tool

    def register_offered_tools(self, offered: Mapping[str, Any], run_tools: Collection[str] = ()) -> set[str]:
        """Return the tools of a model request whose calls are left to the MCP proxy, and store their names.

        `offered` maps names to input schemas. A tool qualifies if it matches exactly one MCP tool by name and
        parameter names, and no other offered tool matches that one. `run_tools` names all tools so far.
        """
        offered_parameters = {name: _get_parameter_names(schema) for name, schema in offered.items()}
        pairs: list[tuple[str, _ToolKey]] = []
        for (server, tool_name), tool in self.tools.items():
            parameters = _get_parameter_names(tool.get("inputSchema"))
            pairs += [
                (name, (server, tool_name))
                for name in offered
                if offered_parameters[name] == parameters and _is_offered_as(server, tool_name, name, offered)
            ]
        names, keys = [name for name, _ in pairs], [key for _, key in pairs]
        unique_pairs = [(name, key) for name, key in pairs if names.count(name) == keys.count(key) == 1]
        for name, key in unique_pairs:
            self._aliases.setdefault(key, {}).setdefault(name, set()).update(offered, run_tools)
        return {name for name, _ in unique_pairs}

    def list_handled_names(self) -> set[str]:
        """Return every name of the tools whose stubs and denials this proxy has applied, or would apply."""
        return {call.name for call in self.calls}.union(*self._aliases.values())

    def claim_result(self, name: str) -> bool:
        """Return whether a result of the offered tool `name` comes from a call that this proxy handled."""
        for call in self._unclaimed_calls:
            if _is_offered_as(call.server, call.name, name, {}):
                self._unclaimed_calls.remove(call)
                return True
        return any(name in aliases for aliases in self._aliases.values())

    def start_call(self, server: str, params: JsonObject) -> ActiveCall:
        """Register a `tools/call` request with `params`. A retry that supplies input continues its call."""
        name, arguments = to_text(params.get("name")), params.get("arguments") or {}
        if exceeds_max_depth(arguments):
            self._report_limit(f"The arguments of `{name}` nest deeper than the limit of {MAX_DEPTH} levels")
            arguments = {}
        self._count_text(arguments_text := to_text(arguments))
        # Decoding again turns NaN and Infinity, which a stored trace cannot contain, into strings.
        arguments = decode_json(arguments_text)
        if params.get("inputResponses") is not None or params.get("requestState") is not None:
            for call in self._awaiting_input:
                if (call.record.server, call.record.name, call.record.arguments) == (server, name, arguments):
                    self._awaiting_input.remove(call)
                    return call
        aliases = self._aliases.get((server, name), {})
        resolutions = (
            *(self._policy.resolve_call(alias, arguments, offered) for alias, offered in aliases.items()),
            self._policy.resolve_call(name, arguments, server=server),
        )
        resolution = next((entry for entry in resolutions if entry.action != "run"), resolutions[-1])
        record = McpToolCall(server, name, arguments, list(aliases), is_denied=resolution.action == "deny")
        if not self.problem or record.is_denied:
            self.calls.append(record)
            self._unclaimed_calls.append(record)
        faults = [] if resolution.is_error else self.fault_selector.select_faults(name, server, aliases)
        return ActiveCall(record, resolution, faults, bool(get_nested(params, "_meta", _VERSION_META_KEY)))

    def suspend_call(self, call: ActiveCall) -> None:
        """Keep `call`, whose server requires input, until the client repeats it."""
        self._awaiting_input.append(call)

    def build_local_response(self, call: ActiveCall) -> JsonObject | None:
        """Return the `result` or `error` member that answers `call`, or None if the tool must run."""
        if fault := next((fault for fault in call.faults[:1] if not fault.needs_tool_result), None):
            return self._inject_fault(call, fault, apply_tool_fault(fault, ""))
        resolution = call.resolution
        if resolution.action == "run":
            return None
        response = self._build_response(call, resolution.result, resolution.is_error)
        if not resolution.is_error:
            self._validate_stub(call, response["result"])
        replacement = self.finish_call(call, response)
        # A stub has no error flag, so its text decides, as under the model proxy.
        call.record.failed |= not replacement and is_error_result(resolution.result)
        return replacement or response

    def finish_call(self, call: ActiveCall, response: JsonObject) -> JsonObject | None:
        """Record the `response` to `call`. Return the member that replaces its result, if a fault applies."""
        text = _extract_result_text(response)
        self._count_text(text)
        for fault in call.faults:
            if (faulty_text := apply_tool_fault(fault, text)) != text:
                return self._inject_fault(call, fault, faulty_text)
        call.record.result = "" if self.problem else text
        call.record.failed = "result" not in response or get_nested(response, "result", "isError") is True
        return None

    def _count_text(self, text: str) -> None:
        self._recorded_length += len(text)
        if self._recorded_length > MAX_RUN_BYTES:
            self._report_limit(f"The run's MCP calls are larger than the limit of {MAX_RUN_BYTES // MIB} MiB")

    def _report_limit(self, cause: str) -> None:
        self.problem = self.problem or TrialProblem("error", cause)

    def _inject_fault(self, call: ActiveCall, fault: Fault, text: str) -> JsonObject:
        self.fault_selector.fired_faults.add(fault.label)
        record = call.record
        record.result, record.injected, record.failed = text, fault.kind, fault.kind in ERROR_FAULT_KINDS
        if fault.kind == "timeout":
            return {"error": {"code": REQUEST_TIMEOUT_CODE, "message": text}}
        return self._build_response(call, text, record.failed)

    def _build_response(self, call: ActiveCall, text: str, is_error: bool) -> JsonObject:
        result: JsonObject = {"content": [{"type": "text", "text": text}], "isError": is_error}
        if call.needs_result_type:
            result["resultType"] = "complete"
        if not is_error and (schema := self._get_output_schema(call)):
            candidates, validator = list(_iter_structured_forms(text)), SchemaValidator(schema)
            valid = (value for value in candidates if not validator.find_violation(value))
            result["structuredContent"] = next(valid, candidates[0])
        return {"result": result}

    def _validate_stub(self, call: ActiveCall, result: JsonObject) -> None:
        schema = self._get_output_schema(call)
        if schema and (violation := SchemaValidator(schema).find_violation(result["structuredContent"])):
            self.problem = self.problem or TrialProblem(
                "error",
                f"The stub of `{call.record.name}` does not match the tool's outputSchema: {violation}",
                hint="Make `returns` match the schema, since MCP clients reject any other result.",
            )

    def _get_output_schema(self, call: ActiveCall) -> Any:
        return get_nested(self.tools.get((call.record.server, call.record.name)), "outputSchema")


def _is_offered_as(server: str, tool_name: str, offered_name: str, offered: Mapping[str, Any]) -> bool:
    return matches_tool_name(offered_name, tool_name, offered) or matches_tool_name(
        tool_name, offered_name, server=server
    )


def _get_parameter_names(schema: Any) -> set[str]:
    properties = get_nested(schema, "properties")
    return set(properties) if isinstance(properties, dict) else set()


def _iter_structured_forms(text: str) -> Iterator[Any]:
    """Yield the possible `structuredContent` of `text`. SDKs wrap a value that is no object in `result`."""
    value = decode_json(f"[{text}]")
    value = value[0] if isinstance(value, list) and len(value) == 1 else text
    if isinstance(value, dict):
        yield value
    yield from ({"result": value}, {"result": text}, value, text)


def _extract_result_text(response: JsonObject) -> str:
    if "result" not in response:
        code, message = (to_text(get_nested(response, "error", key)) for key in ("code", "message"))
        return f"MCP error {code}: {message}"
    texts = [
        to_text(block.get("text", get_nested(block, "resource", "text")))
        or ("" if block.get("type") == "text" else f"[{block.get('type')}]")
        for block in filter_objects(get_nested(response, "result", "content"))
    ]
    return "\n".join(texts) or to_text(get_nested(response, "result", "structuredContent"))
