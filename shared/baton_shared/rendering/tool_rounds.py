"""Puts each tool result where a template will show it as the answer to its own call.

The APIs match a result to its call by id, in any order. Most templates print no ids, so the model can only match them
by position. A round is an assistant's turn with calls, followed by one result for each call, in the calls' order.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count

import msgspec

from baton_shared.rendering.templates.dialect import Dialect
from baton_shared.rendering.turns import Call, Turn

NO_RESULT = "(no result)"


class _Round:
    def __init__(self, turn: Turn, calls: list[Call]) -> None:
        self.turn = turn
        self.calls = calls
        self.results: list[Turn | None] = [None] * len(calls)

    def make_ids_clear(self, number: int, tool_names: dict[str | None, str]) -> None:
        """Replace ids that are missing, repeated, or earlier stood for another tool: templates look tools up by id.

        `number` is unique within the chat. `tool_names` holds the earlier rounds' tools by id, and is updated.
        """
        ids = [call.id for call in self.calls]
        is_clash = any(tool_names.setdefault(call.id, call.function.name) != call.function.name for call in self.calls)
        if is_clash or not all(ids) or len(set(ids)) < len(ids):
            for index, call in enumerate(self.calls):
                call.id = f"call_{number}_{index}"

    def put_names_in_ids(self, numbers: Iterator[int]) -> None:
        """Give the calls the ids that Kimi writes, which count all the calls of a chat from 0."""
        for call in self.calls:
            call.id = f"functions.{call.function.name}:{next(numbers)}"

    def turns(self, dialect: Dialect) -> list[Turn]:
        is_split = len(self.calls) > 1 and not dialect.takes_parallel_calls
        if not (is_split or any(self.results)):
            return [self.turn]
        # A call without a result gets one, so that the results after it keep their positions.
        results = [result or Turn("tool", NO_RESULT) for result in self.results]
        for call, result in zip(self.calls, results, strict=True):
            result.tool_call_id = call.id
        if not is_split:
            return [self.turn, *results]
        first = msgspec.structs.replace(self.turn, tool_calls=self.calls[:1])
        calling = [first, *(Turn("assistant", tool_calls=[call]) for call in self.calls[1:])]
        return [turn for pair in zip(calling, results, strict=True) for turn in pair]


def arrange_rounds(turns: list[Turn], dialect: Dialect) -> list[Turn]:
    """Move each result into its call's round. It may change the turns."""
    if not any(turn.tool_calls or turn.role == "tool" for turn in turns):
        return turns
    arranged: list[Turn] = []
    tool_names: dict[str | None, str] = {}
    call_numbers = count()
    for number, item in enumerate(_match_results(turns)):
        if isinstance(item, _Round):
            if dialect.needs_names_in_ids:
                item.put_names_in_ids(call_numbers)
            else:
                item.make_ids_clear(number, tool_names)
            arranged += item.turns(dialect)
        elif item.role == "tool" and dialect.call_style and not dialect.takes_lone_results:
            # Its call is gone, as after a compaction. This template would drop it, or give it to another call.
            arranged.append(Turn("user", f"Tool result:\n{item.text}"))
        else:
            arranged.append(item)
    return arranged


def _match_results(turns: list[Turn]) -> list[Turn | _Round]:
    """Replace each turn that has calls by its round, and take the results that belong to a round out of the list."""
    items: list[Turn | _Round] = []
    # By id, the calls that have no result yet. Some clients reuse ids, so the latest round with an id wins.
    unanswered: dict[str | None, deque[tuple[_Round, int]]] = {}
    unmatched: dict[_Round, deque[Turn]] = defaultdict(deque)
    for turn in turns:
        if turn.tool_calls:
            new_round = _Round(turn, turn.tool_calls)
            items.append(new_round)
            unanswered.update((call.id, deque()) for call in turn.tool_calls)
            for index, call in enumerate(turn.tool_calls):
                unanswered[call.id].append((new_round, index))
        elif turn.role != "tool":
            items.append(turn)
        elif waiting := unanswered.get(turn.tool_call_id):
            its_round, index = waiting.popleft()
            its_round.results[index] = turn
        elif items and isinstance(items[-1], _Round):
            unmatched[items[-1]].append(turn)
        else:
            items.append(turn)
    return [each for item in items for each in _with_unmatched(item, unmatched)] if unmatched else items


def _with_unmatched(item: Turn | _Round, unmatched: dict[_Round, deque[Turn]]) -> list[Turn | _Round]:
    """Results whose ids match no call answer the open calls of the round that they follow. Any others stay after it."""
    if not isinstance(item, _Round):
        return [item]
    rest = unmatched[item]
    item.results = [result or (rest.popleft() if rest else None) for result in item.results]
    return [item, *rest]
