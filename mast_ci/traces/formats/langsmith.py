"""Reader for LangSmith runs: a list, a tree, or the client's `post` and `patch` payloads."""

from collections.abc import Iterator
from typing import Any

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    to_list,
    to_optional_text,
    to_text,
)
from mast_ci.traces.model import Trace
from mast_ci.traces.spans.dialects import KIND_ATTRIBUTE
from mast_ci.traces.spans.runs import build_span_traces
from mast_ci.traces.spans.span import MAX_ANCESTORS, Span, to_nanoseconds


def matches(data: Any) -> bool:
    return any(
        "run_type" in run or "dotted_order" in run or {"inputs", "langsmith"} <= run.keys()
        for run in filter_objects(_get_run_records(data)[:2])
    )


def read(data: Any) -> list[Trace]:
    runs: dict[Any, JsonObject] = {}
    for index, run in enumerate(
        _flatten_run_tree(
            filter_objects([*_get_run_records(data), *filter_objects(get_nested(data, "patch"))])
        )
    ):
        set_fields = {key: value for key, value in run.items() if value not in (None, {})}
        runs.setdefault(get_first(run, "id", "run_id") or index, {}).update(set_fields)
    trace_ids: dict[Any, str] = {}
    for run_id, run in runs.items():
        root_id = to_text(run.get("dotted_order")).partition(".")[0].partition("Z")[2]
        trace_ids[run_id] = (
            to_optional_text(run.get("trace_id")) or root_id or _find_root_id(run_id, runs, trace_ids)
        )
    traces = build_span_traces(
        _parse_run(to_text(run_id), trace_ids[run_id], run) for run_id, run in runs.items()
    )
    incomplete_trace_ids = {
        trace_ids[run_id] for run_id, run in runs.items() if _has_missing_children(run, runs)
    }
    for trace in traces:
        if trace.id in incomplete_trace_ids and trace.detail == "full":
            trace.gaps.append("A run names child runs that the file does not contain.")
    return traces


def _has_missing_children(run: JsonObject, runs: dict[Any, JsonObject]) -> bool:
    return any(to_text(child) not in runs for child in to_list(run.get("child_run_ids") or []))


def _get_run_records(data: Any) -> list[Any]:
    return to_list(get_first(data, "runs", "post", "traces") or data if isinstance(data, dict) else data)


def _flatten_run_tree(runs: list[JsonObject]) -> Iterator[JsonObject]:
    pending = runs[::-1]
    while pending:
        yield (run := pending.pop())
        children = reversed(filter_objects(get_first(run, "child_runs", "children")))
        pending += (child | {"parent_run_id": get_first(run, "id", "run_id")} for child in children)


def _find_root_id(run_id: Any, runs: dict[Any, JsonObject], trace_ids: dict[Any, str]) -> str:
    for _ in range(MAX_ANCESTORS):
        if run_id in trace_ids or not get_nested(runs, run_id, "parent_run_id"):
            break
        run_id = runs[run_id]["parent_run_id"]
    return trace_ids.get(run_id) or to_text(run_id)


def _parse_run(run_id: str, trace_id: str, run: JsonObject) -> Span:
    output = decode_json(run.get("outputs"))
    attributes = {
        KIND_ATTRIBUTE: to_text(run.get("run_type")).upper(),
        "input.value": run.get("inputs"),
        # A value that is not an object is saved under this key.
        "output.value": output["output"]
        if isinstance(output, dict) and list(output) == ["output"]
        else output,
        "metadata": get_nested(run, "extra", "metadata"),
        "gen_ai.tool.definitions": get_nested(run, "extra", "invocation_params", "tools"),
        "gen_ai.tool.call.id": get_nested(run, "extra", "tool_call_id")
        if run.get("run_type") == "tool"
        else None,
        "llm.token_count.total": run.get("total_tokens"),
    }
    return Span(
        trace_id=trace_id,
        id=run_id,
        parent_id=to_optional_text(run.get("parent_run_id")),
        name=to_text(run.get("name")),
        start=to_nanoseconds(run.get("start_time")),
        end=to_nanoseconds(run.get("end_time")),
        attributes={key: value for key, value in attributes.items() if value is not None},
        error=to_optional_text(run.get("error")) or ("" if run.get("status") == "error" else None),
    )
