"""The repetition, presence and frequency penalties.

The tokens that each sequence has used are listed on the device. A step sends it only each sequence's newest token, so
the host's work depends neither on the vocabulary's size nor on the sequences' lengths.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from baton_worker.engine.step import Draw
from baton_worker.runner.sampling.levels import LOGIT_LIMIT
from baton_worker.runner.sampling.memo import Memo


class _History:
    """The host's index of one slot, which is a row of the tables in `Penalties`."""

    def __init__(self, slot: int, draw: Draw, vocab_size: int) -> None:
        """Start at the end of the prompt, whose tokens only the repetition penalty counts."""
        penalty = draw.sampling.repetition_penalty
        is_used = np.zeros(vocab_size, bool)
        if penalty != 1:
            is_used[np.asarray(draw.token_ids[: draw.num_prompt_tokens])] = True
        prompt_ids = np.flatnonzero(is_used)
        columns = np.full(vocab_size, -1, np.int32)
        columns[prompt_ids] = np.arange(len(prompt_ids))

        self.slot = slot
        self.repetition_penalty = min(max(penalty, 1 / LOGIT_LIMIT), LOGIT_LIMIT)
        self.columns = columns.data  # For each token id, its column in the slot, or -1 if it has none.
        self.num_columns = len(prompt_ids)
        self.num_read = draw.num_prompt_tokens
        self.counts: Counter[int] = Counter()  # Of the output's tokens.

    def add(self, token_id: int) -> int:
        """Count one token of the output, and return its column."""
        self.num_read += 1
        self.counts[token_id] = self.counts.get(token_id, 0) + 1
        column = self.columns[token_id]
        if column < 0:
            column = self.columns[token_id] = self.num_columns
            self.num_columns += 1
        return column


class Penalties:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._histories = Memo(attrgetter("token_ids"), self._start_history)
        # Both are `[num_slots, num_columns]`: each distinct token of a sequence, and how often its output has it.
        self._token_ids = torch.empty(0, 0, dtype=torch.int32, device=device)
        self._counts = torch.empty_like(self._token_ids)

    def keep_only(self, draws: Sequence[Draw]) -> None:
        self._histories.keep_only(draws)

    def apply(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        """Change contiguous `logits` in place: the repetition penalty first, and then the other two."""
        rows = [
            (row, draw, self._histories[draw])
            for row, draw in enumerate(draws)
            if draw.sampling.repetition_penalty != 1
            or draw.sampling.presence_penalty
            or draw.sampling.frequency_penalty
        ]
        if not rows:
            return
        self._catch_up(rows)

        # The rows' columns are laid end to end, so that one long history does not add work for the short ones.
        layout: list[int] = []
        strengths: list[float] = []
        total, width = 0, self._token_ids.shape[1]
        for row, draw, history in rows:
            layout += history.num_columns, history.slot * width - total, row * self._vocab_size
            strengths += history.repetition_penalty, draw.sampling.presence_penalty, draw.sampling.frequency_penalty
            total += history.num_columns
        lengths, table_starts, row_starts = self._send(np.array(layout), 3)
        repetition, presence, frequency = self._send(np.clip(strengths, -LOGIT_LIMIT, LOGIT_LIMIT).astype("f"), 3)

        owners = torch.repeat_interleave(lengths, output_size=total)
        cells = table_starts.index_select(0, owners).add_(torch.arange(total, device=self._device))
        places = row_starts.index_select(0, owners).add_(self._token_ids.view(-1).index_select(0, cells))
        values = logits.view(-1).index_select(0, places)
        if any(strength != 1 for strength in strengths[::3]):
            factors = repetition.index_select(0, owners)
            values = (values.clamp(min=0) / factors).addcmul_(values.clamp(max=0), factors)
            values.clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
        if any(strengths[1::3]) or any(strengths[2::3]):
            counts = self._counts.view(-1).index_select(0, cells).float()
            values -= (presence.index_select(0, owners) * counts.sign()).add_(
                frequency.index_select(0, owners) * counts
            )
            values.clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
        logits.view(-1)[places] = values

    def _start_history(self, draw: Draw) -> _History:
        taken = {history.slot for history in self._histories.values()}
        history = _History(next(slot for slot in count() if slot not in taken), draw, self._vocab_size)
        self._make_room(history.slot + 1, history.num_columns)
        prompt_ids = np.flatnonzero(np.asarray(history.columns) >= 0)
        self._token_ids[history.slot, : len(prompt_ids)] = torch.from_numpy(prompt_ids.astype(np.int32))
        self._counts[history.slot, : len(prompt_ids)] = 0
        return history

    def _catch_up(self, rows: Sequence[tuple[int, Draw, _History]]) -> None:
        """Enter the tokens that the histories have not read yet, which is usually one for each."""
        changes: list[int] = []
        for _, draw, history in rows:
            # A device does not order two writes to one cell, so a token that repeats is written once.
            columns = {}
            for token_id in draw.tokens_from(history.num_read):
                columns[token_id] = history.add(token_id)
            for token_id, column in columns.items():
                changes += history.slot, column, token_id, history.counts[token_id]
        if changes:
            self._make_room(0, max(changes[1::4]) + 1)
            slots, columns_sent, token_ids, counts = self._send(np.array(changes, np.int32), 4)
            self._token_ids[slots, columns_sent] = token_ids
            self._counts[slots, columns_sent] = counts

    def _make_room(self, num_slots: int, num_columns: int) -> None:
        """Grow the tables to the next power of two. No slot needs more columns than the vocabulary has ids."""
        height, width = self._token_ids.shape
        if num_slots > height or num_columns > width:
            more_slots = max(0, _power_of_two(num_slots) - height)
            more_columns = max(0, min(_power_of_two(num_columns), self._vocab_size) - width)
            self._token_ids, self._counts = (
                torch.nn.functional.pad(table, (0, more_columns, 0, more_slots))
                for table in (self._token_ids, self._counts)
            )

    def _send(self, records: np.ndarray, num_fields: int) -> tuple[Tensor, ...]:
        """Copy records to the device in one piece, and return each of their fields as a tensor."""
        return torch.from_numpy(records.reshape(-1, num_fields).T.copy()).to(self._device).unbind()


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()
