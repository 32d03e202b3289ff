"""Reinserts withheld tool calls into the agent's later requests, so that the model's history is complete.

The calls belong just before the reply that the agent received, called the anchor. Agents trim their history,
rewrite ids and reword replies, so the anchor is located by several ranked criteria.
"""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from mast_ci.json_values import JsonObject, decode_json, filter_objects
from mast_ci.providers.base import ProviderFormat, WithheldCall
from mast_ci.traces.calls.activity import parse_history_items
from mast_ci.traces.events import MessageEvent, ToolCallEvent, ToolResultEvent

_MIN_DISTINCTIVE_LENGTH = 20
"""A shorter text, such as "Done.", may belong to another conversation."""

type _Features = frozenset[tuple[str, Hashable]]


@dataclass(frozen=True)
class _ModelTurn:
    """A sequence of consecutive model items in a history."""

    start: int
    end: int
    features: _Features
    preceding_features: _Features
    """The features of the items since the previous model turn."""
    prefix_hash: int
    """A hash of all preceding items."""


@dataclass(frozen=True)
class _StubbedTurn:
    provider: ProviderFormat
    anchor: _ModelTurn
    """The reply that the agent received."""
    duplicate_contexts: set[_Features]
    """The preceding features of each earlier turn that resembles the anchor."""
    system: Any
    items: list[JsonObject]
    """The fully withheld turns, which precede the anchor."""
    withheld: Sequence[WithheldCall]
    """The calls that were removed from the anchor itself."""
    standalone_items: list[JsonObject]
    """Those calls as a separate turn, for an agent that omits tool calls from its history."""

    def find_candidates(self, turns_by_key: Mapping[Hashable, list[_ModelTurn]]) -> list[_ModelTurn]:
        """Return the turns in `turns_by_key` that may be the anchor, to avoid ranking hundreds of turns."""
        same_position = turns_by_key.get(self.anchor.prefix_hash, [])
        if any(turn.features & self.anchor.features for turn in same_position):
            return same_position
        return [
            *same_position,
            *(turn for feature in self.anchor.features for turn in turns_by_key.get(feature, ())),
        ]

    def rank_match(self, turn: _ModelTurn, system_prompt: Any) -> int | None:
        """Return the rank of `turn` as a match for the anchor, where 1 is best; None if it is no match."""
        shared, is_same_position = (
            self.anchor.features & turn.features,
            self.anchor.prefix_hash == turn.prefix_hash,
        )
        is_distinctive = any(
            kind != "text" or len(str(text)) >= _MIN_DISTINCTIVE_LENGTH for kind, text in shared
        )
        criteria = (
            shared and is_same_position,
            shared
            and self.anchor.preceding_features == turn.preceding_features
            and turn.preceding_features not in self.duplicate_contexts,
            is_distinctive and not self.duplicate_contexts,
            is_same_position and self.system == system_prompt,
        )
        return next((rank for rank, is_met in enumerate(criteria, 1) if is_met), None)


@dataclass
class RequestHistory:
    """The history of a request as the agent sent it."""

    provider: ProviderFormat
    request: JsonObject
    items_by_id: Mapping[str | None, JsonObject]
    """The items of earlier replies, which the request may contain as references."""

    @cached_property
    def turns(self) -> list[_ModelTurn]:
        history = [
            self.items_by_id.get(self.provider.get_referenced_id(item), item)
            for item in self.provider.get_history(self.request)
        ]
        return _split_model_turns(self.provider, history)

    @property
    def system_prompt(self) -> Any:
        return self.provider.get_system_prompt(self.request)


class StubbedTurnStore:
    def __init__(self) -> None:
        self._turns: dict[tuple[ProviderFormat, _ModelTurn], _StubbedTurn] = {}
        self._items_by_id: dict[str | None, JsonObject] = {}

    def record_turn(
        self,
        history: RequestHistory,
        visible_reply: JsonObject,
        items: list[JsonObject],
        withheld: Sequence[WithheldCall],
        standalone_items: list[JsonObject],
    ) -> None:
        """Record `visible_reply` and its withheld calls. A reply without any is recorded to prevent
        mismatches.
        """
        reply_items = history.provider.get_reply_items(visible_reply)
        self._items_by_id |= {item["id"]: item for item in reply_items if isinstance(item.get("id"), str)}
        if not (items or withheld or self._turns):
            return
        features = _extract_features(history.provider, reply_items)
        features = frozenset(feature for feature in features if feature[0] != "text") or features
        *earlier, last = history.turns
        if earlier and earlier[-1].end == last.start:
            # The request ends with a prefilled model message, which the reply continues.
            last = earlier.pop()
        duplicate_contexts = {turn.preceding_features for turn in earlier if turn.features & features}
        anchor = _ModelTurn(0, 0, features, last.preceding_features, last.prefix_hash)
        stubbed_turn = _StubbedTurn(
            history.provider,
            anchor,
            duplicate_contexts,
            history.system_prompt,
            items,
            withheld,
            standalone_items,
        )
        # Of two identical replies to the same history, the agent continues with the later one.
        self._turns.pop((history.provider, anchor), None)
        self._turns[history.provider, anchor] = stubbed_turn

    def restore_stubbed_turns(
        self, provider: ProviderFormat, request: JsonObject
    ) -> tuple[JsonObject, RequestHistory]:
        """Return `request` with the stubbed tool calls reinserted, and its original history.

        The same object is returned if there is nothing to reinsert.
        """
        original_history = RequestHistory(provider, request, self._items_by_id)
        latest_first = [
            candidate for candidate in reversed(self._turns.values()) if candidate.provider is provider
        ]
        history = list(provider.get_history(request))
        if provider.has_server_side_history(request):
            _insert_stub_results(provider, history, latest_first)
        elif latest_first:
            matches = _match_stubbed_turns(
                latest_first, original_history.turns[:-1], original_history.system_prompt
            )
            for turn, stubbed_turn in sorted(matches.items(), key=lambda pair: -pair[0].start):
                _reinsert_turn(provider, history, turn, stubbed_turn)
        return request if history == provider.get_history(request) else request | {
            provider.history_key: history
        }, original_history


def _match_stubbed_turns(
    stubbed_turns: list[_StubbedTurn], turns: list[_ModelTurn], system_prompt: Any
) -> dict[_ModelTurn, _StubbedTurn]:
    """Pair `stubbed_turns`, ordered latest first, with `turns` by rank. The latest wins a tie."""
    turns_by_key: dict[Hashable, list[_ModelTurn]] = defaultdict(list)
    for turn in turns:
        for key in (turn.prefix_hash, *turn.features):
            turns_by_key[key].append(turn)
    ranked_pairs = [
        (rank, index, turn)
        for index, stubbed_turn in enumerate(stubbed_turns)
        for turn in stubbed_turn.find_candidates(turns_by_key)
        if (rank := stubbed_turn.rank_match(turn, system_prompt))
    ]
    matches: dict[_ModelTurn, _StubbedTurn] = {}
    matched_indexes = set()
    for _, index, turn in sorted(ranked_pairs, key=lambda pair: (*pair[:2], pair[2].start)):
        if index not in matched_indexes and turn not in matches:
            matches[turn] = stubbed_turns[index]
            matched_indexes.add(index)
    return matches


def _reinsert_turn(
    provider: ProviderFormat, history: list[Any], turn: _ModelTurn, stubbed_turn: _StubbedTurn
) -> None:
    call_indexes = (
        item_index
        for item_index in range(turn.start, turn.end)
        if any(map(provider.parse_tool_call, provider.get_item_parts(history[item_index])))
    )
    items = stubbed_turn.items
    if stubbed_turn.withheld and (index := next(call_indexes, None)) is not None:
        history[index : index + 2] = deepcopy(history[index : index + 2])
        provider.reinsert_calls(history, index, stubbed_turn.withheld)
    else:
        items = [*items, *stubbed_turn.standalone_items]
    history[turn.start : turn.start] = items


def _insert_stub_results(
    provider: ProviderFormat, history: list[Any], latest_first: list[_StubbedTurn]
) -> None:
    """Insert only the stub results into `history`, since the provider has stored the calls."""
    for index, item in enumerate(filter_objects(history)):
        result_ids = {
            ("id", result.id)
            for result in map(provider.parse_tool_result, provider.get_item_parts(item))
            if result
        }
        if stubbed_turn := next(
            (candidate for candidate in latest_first if candidate.anchor.features & result_ids), None
        ):
            history[index] = deepcopy(item)
            provider.insert_results(history, index, stubbed_turn.withheld)
            return


def _split_model_turns(provider: ProviderFormat, history: list[Any]) -> list[_ModelTurn]:
    """Return the model turns in `history`, followed by an empty turn for the pending reply."""
    turns, start, prefix_hash = [], 0, 0
    preceding_features: _Features = frozenset()
    for is_model_turn, group in groupby(
        history, lambda item: isinstance(item, dict) and provider.is_model_item(item)
    ):
        items = list(group)
        features = _extract_features(provider, items)
        if is_model_turn:
            turns.append(_ModelTurn(start, start + len(items), features, preceding_features, prefix_hash))
        preceding_features = frozenset() if is_model_turn else features
        start, prefix_hash = start + len(items), hash((prefix_hash, features))
    return [*turns, _ModelTurn(start, start, frozenset(), preceding_features, prefix_hash)]


def _extract_features(provider: ProviderFormat, items: list[Any]) -> _Features:
    def iter_features() -> Iterator[tuple[str, Hashable]]:
        for event in parse_history_items(provider, items):
            if isinstance(event, ToolCallEvent):
                yield "call", (event.name, json.dumps(decode_json(event.arguments) or {}, sort_keys=True))
                yield from [("id", event.id)] if event.id else []
            elif isinstance(event, ToolResultEvent):
                yield "result", event.id or event.name
            elif isinstance(event, MessageEvent) and event.role in ("user", "assistant"):
                yield "text", "".join(event.text.rpartition("</think>")[2].split())

    return frozenset(iter_features())
