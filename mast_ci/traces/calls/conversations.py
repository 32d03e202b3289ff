"""Grouping of model calls into conversations, and matching of each to the tool call that started it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from mast_ci.json_values import decode_json
from mast_ci.traces.calls.activity import ModelCall
from mast_ci.traces.calls.call_graph import (
    embeds_fragment,
    expand_json_text,
    extract_fragments,
    extract_strings,
    find_predecessors,
    get_reply_text,
    get_user_texts,
    is_same_agent,
)
from mast_ci.traces.events import ToolCallEvent, ToolResultEvent, get_handoff_target
from mast_ci.traces.model import Step

_MAX_CANDIDATES = 256
"""The number of most recent tool calls that may have started a conversation."""
_MIN_ARGUMENT_LENGTH = 4


@dataclass(eq=False, slots=True)
class ToolInvocation:
    """A tool call, with the interval of model calls during which it ran."""

    event: ToolCallEvent
    start: int
    """The index of the model call that requested it."""
    end: int
    """The index of the model call that continued after it, or the number of calls."""
    result: str | None = None

    @property
    def handoff_target(self) -> str | None:
        # A handoff that filters the history has no result to confirm it.
        result = '{"assistant":' if self.result is None else self.result
        arguments = decode_json(self.event.arguments)
        return get_handoff_target(Step("tool", result, name=self.event.name, arguments=arguments))


@dataclass(eq=False, slots=True)
class CallChain:
    """Model calls that continue one history."""

    indexes: list[int] = field(default_factory=list)
    invocations: list[ToolInvocation] = field(default_factory=list)
    """The tool call that started the chain, or all equally likely ones."""


class ConversationGraph:
    """The chains of a run's `calls`. Its constructor sets the `conversation` of each call."""

    def __init__(self, calls: Sequence[ModelCall]) -> None:
        self.calls = calls
        self.predecessors = find_predecessors(calls)
        self.invocations = self._collect_invocations()
        """The tool calls by the index of the model call that requested them."""
        self.chains: list[CallChain] = []
        self._chain_by_index: dict[int, CallChain] = {}
        for index, predecessor in enumerate(self.predecessors):
            if predecessor is None:
                self.chains.append(CallChain())
            chain = self.chains[-1] if predecessor is None else self._chain_by_index[predecessor]
            self._chain_by_index[index] = chain
            chain.indexes.append(index)
        self._link_chains()
        self._assign_conversations()

    def _collect_invocations(self) -> dict[int, list[ToolInvocation]]:
        invocations = {
            index: [
                ToolInvocation(event, index, len(self.calls))
                for event in call.outputs
                if isinstance(event, ToolCallEvent)
            ]
            for index, call in enumerate(self.calls)
        }
        for index, predecessor in enumerate(self.predecessors):
            if predecessor is None or not (pending := invocations[predecessor]):
                continue
            results = [event for event in self.calls[index].inputs if isinstance(event, ToolResultEvent)]
            results = results[-len(pending) :]
            for position, invocation in enumerate(pending):
                if invocation.result is None:
                    ordered = [*results[position:], *results[:position]]
                    matches = (result for result in ordered if result.id in (invocation.event.id, None))
                    invocation.result = next((result.text for result in matches), None)
                    if invocation.result is not None or is_same_agent(
                        self.calls[predecessor], self.calls[index]
                    ):
                        invocation.end = min(invocation.end, index)
        return invocations

    def _link_chains(self) -> None:
        """Set the `invocations` of each chain, or its predecessor if it continues an earlier chain."""
        invocations = [invocation for group in self.invocations.values() for invocation in group]
        for chain in self.chains[1:]:
            earlier = [invocation for invocation in invocations if invocation.start < chain.indexes[0]]
            scores = {item: self._score_invocation(chain, item) for item in earlier[-_MAX_CANDIDATES:]}
            best_score = max(scores.values(), default=0)
            chain.invocations = [item for item, score in scores.items() if score == best_score > 0]
        claimed = {chain.invocations[0] for chain in self.chains if len(chain.invocations) == 1}
        for chain in self.chains[1:]:
            if len(chain.invocations) > 1:
                chain.invocations = [
                    item for item in chain.invocations if item not in claimed
                ] or chain.invocations
            self._link_predecessor(chain)

    def _score_invocation(self, chain: CallChain, invocation: ToolInvocation) -> int:
        """Return the strength of the evidence that `invocation` started `chain`, or 0 if there is none.

        The evidence is a result that contains the chain's answer, or an argument in its first request.
        """
        opening, parent = self.calls[chain.indexes[0]], self.calls[invocation.start]
        is_running = chain.indexes[0] < invocation.end
        score = 0
        if is_running and invocation.result:
            last_index = max(index for index in chain.indexes if index < invocation.end)
            answer, result = get_reply_text(self.calls[last_index]), expand_json_text(invocation.result)
            if not self.calls[last_index].has_tool_call or last_index == chain.indexes[-1]:
                if answer and (
                    answer in result.splitlines() or decode_json(answer) == decode_json(invocation.result)
                ):
                    score = 8
                elif any(embeds_fragment(result, fragment) for fragment in extract_fragments(answer)):
                    score = 4
        if not score and is_same_agent(opening, parent):
            return 0
        requests = get_user_texts(opening)
        arguments = list(extract_strings(decode_json(invocation.event.arguments)))
        if any(argument in requests for argument in arguments):
            # A background agent may start after the call has returned.
            return score + (3 if is_running else 1)
        if not is_running:
            return 0
        # An argument from the parent's own request, such as a file name, may have reached both separately.
        parent_request = "" if score else "\n".join(get_user_texts(parent))
        request = "\n".join([opening.system_prompt, *requests])
        return score + 2 * any(
            len(argument) >= _MIN_ARGUMENT_LENGTH and argument in request and argument not in parent_request
            for argument in arguments
        )

    def _link_predecessor(self, chain: CallChain) -> None:
        """Join `chain` to the call that it continues, if a handoff or a compaction removed its history."""
        start = chain.indexes[0]
        opening = self.calls[start]
        recent = range(start - 1, max(-1, start - 1 - _MAX_CANDIDATES), -1)
        for index in recent:
            if (
                any(
                    item.result is None and item.end > start and item.handoff_target
                    for item in self.invocations[index]
                )
                and index not in self.predecessors
            ):
                self.predecessors[start], chain.invocations = index, []
                return
        for index in recent:
            other = self._chain_by_index[index]
            if other.indexes[-1] == index and is_same_agent(self.calls[index], opening):
                # A sibling that has answered is complete. One that awaits or holds a tool result is not.
                is_unfinished = self.calls[index].has_tool_call or not self.calls[index].outputs
                if not chain.invocations or (is_unfinished and other.invocations == chain.invocations):
                    self.predecessors[start], chain.invocations = index, []
                    return

    def _assign_conversations(self) -> None:
        """Give each sub-agent invocation a path such as `2.1`. The conversation that answers has none."""
        root_by_index: dict[int, CallChain] = {}
        for index, predecessor in enumerate(self.predecessors):
            root_by_index[index] = (
                self._chain_by_index[index] if predecessor is None else root_by_index[predecessor]
            )
        top_level = [index for index, root in root_by_index.items() if not root.invocations]
        replies = {get_reply_text(self.calls[index]) for index in top_level} - {""}
        is_group_chat = any(not replies.isdisjoint(get_user_texts(self.calls[index])) for index in top_level)
        main_root = root_by_index[top_level[-1]]
        workers = [
            self.calls[index]
            for index in top_level
            if self.predecessors[index] is None and self.calls[index].tools
        ]
        has_several_workers = any(not is_same_agent(call, workers[0]) for call in workers)
        child_counts: dict[str | None, int] = defaultdict(int)
        for index, call in enumerate(self.calls):
            root = root_by_index[index]
            if index != root.indexes[0]:
                call.conversation = self.calls[root.indexes[0]].conversation
            elif root.invocations or (
                call.tools
                and has_several_workers
                and not is_group_chat
                and not is_same_agent(call, self.calls[main_root.indexes[0]])
            ):
                parent = self.calls[root.invocations[0].start].conversation if root.invocations else None
                child_counts[parent] += 1
                call.conversation = ".".join(filter(None, (parent, str(child_counts[parent]))))

    def get_chain(self, index: int) -> CallChain:
        return self._chain_by_index[index]
