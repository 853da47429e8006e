"""A request's biases and bans: its `logit_bias` and `min_tokens`, and the `TokenRules` of its model."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_shared.sampling import Sampling, TokenRules
from baton_worker.engine.step import Draw
from baton_worker.runner.sampling.levels import BANNED, LOGIT_LIMIT
from baton_worker.runner.sampling.memo import Memo

TokenIds = NDArray[np.int64]

# A bias on more ids than this stays on the device as a whole row, which is then quicker to add than to send.
_MOST_SPARSE_IDS = 256


class _Bias:
    """Amounts to add to some of a row's logits."""

    def __init__(self, amounts: dict[int, float], vocab_size: int, device: torch.device) -> None:
        token_ids = np.fromiter(amounts, np.int64, len(amounts))
        is_known = token_ids < vocab_size
        self.token_ids = token_ids[is_known]
        self.amounts = np.fromiter(amounts.values(), float)[is_known].clip(-LOGIT_LIMIT, LOGIT_LIMIT).astype("f")
        self.whole_row: Tensor | None = None
        if len(self.token_ids) > _MOST_SPARSE_IDS:
            row = np.zeros(vocab_size, np.float32)
            row[self.token_ids] = self.amounts
            self.whole_row = torch.from_numpy(row).to(device)


class _RequestRules:
    """One request's biases and bans as arrays. All its choices share them."""

    def __init__(self, sampling: Sampling, vocab_size: int, device: torch.device) -> None:
        def known(token_ids: Iterable[int]) -> TokenIds:
            return np.array([token_id for token_id in token_ids if token_id < vocab_size], np.int64)

        self._rules = rules = sampling.token_rules or TokenRules()
        self._min_tokens = sampling.min_tokens
        self._logit_bias = _Bias(sampling.logit_bias, vocab_size, device)
        self._stop_ids = known(sampling.stop_token_ids)
        self._end_ids = known(rules.end_of_text_ids)
        self._banned_first = known(rules.banned_first)

        # A rule about a phrase applies to its last token, wherever the sequence ends with the tokens before that.
        biases = _by_prefix(rules.biases)
        bans = _by_prefix((phrase, 0.0) for phrase in rules.banned)
        self._biases = {prefix: _Bias(amounts, vocab_size, device) for prefix, amounts in biases.items()}
        self._bans = {prefix: known(token_ids) for prefix, token_ids in bans.items()}
        self._prefix_lengths = sorted({len(prefix) for prefix in (*biases, *bans)})

    def biases(self, draw: Draw) -> Iterator[_Bias]:
        if len(self._logit_bias.token_ids):
            yield self._logit_bias
        if self._biases:
            yield from (self._biases[ending] for ending in self._endings(draw) if ending in self._biases)

    def bans(self, draw: Draw) -> Iterator[TokenIds]:
        rules, num_output = self._rules, draw.position - draw.num_prompt_tokens
        if num_output < self._min_tokens:
            yield self._stop_ids
        if num_output < rules.min_new_tokens or draw.position < rules.min_length:
            yield self._end_ids
        if num_output == 0:
            yield self._banned_first
        if self._bans:
            yield from (self._bans[ending] for ending in self._endings(draw) if ending in self._bans)
        if 0 < rules.no_repeat_ngram_size <= draw.position:
            # The last token is read apart, because joining it to the others in Python would be slow.
            token_ids = np.append(draw.token_ids[: draw.position - 1], draw.tokens_from(draw.position - 1))
            yield _repeating(token_ids.astype(np.int64), rules.no_repeat_ngram_size)

    def _endings(self, draw: Draw) -> list[tuple[int, ...]]:
        lengths = (length for length in self._prefix_lengths if length <= draw.position)
        return [tuple(draw.tokens_from(draw.position - length)) for length in lengths]


class Rules:
    """Applies the biases and bans of a batch to its contiguous logits, in place."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._requests = Memo(attrgetter("sampling"), lambda draw: _RequestRules(draw.sampling, vocab_size, device))

    def keep_only(self, draws: Sequence[Draw]) -> None:
        self._requests.keep_only(draws)

    def add_biases(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        sparse: list[tuple[int, _Bias]] = []
        for row, draw in enumerate(draws):
            if draw.sampling.logit_bias or draw.sampling.token_rules:
                for bias in self._requests[draw].biases(draw):
                    if bias.whole_row is None:
                        sparse.append((row, bias))
                    else:
                        logits[row].add_(bias.whole_row)
        if sparse:
            # Biases on the same logit are summed here, because a device would add them in no fixed order.
            all_places = _places(logits, [(row, bias.token_ids) for row, bias in sparse])
            places, inverse = np.unique(all_places, return_inverse=True)
            amounts = np.bincount(inverse, np.concatenate([bias.amounts for _, bias in sparse]), len(places))
            index = torch.from_numpy(places).to(logits.device)
            logits.view(-1)[index] += torch.from_numpy(amounts).to(logits)

    def ban(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        bans = [
            (row, token_ids)
            for row, draw in enumerate(draws)
            if draw.sampling.token_rules or draw.position - draw.num_prompt_tokens < draw.sampling.min_tokens
            for token_ids in self._requests[draw].bans(draw)
        ]
        if bans:
            logits.view(-1).index_fill_(0, torch.from_numpy(_places(logits, bans)).to(logits.device), BANNED)


def _places(logits: Tensor, rows: Sequence[tuple[int, TokenIds]]) -> NDArray[np.int64]:
    """Where some tokens of some rows are in the flattened logits."""
    vocab_size = logits.shape[1]
    return np.concatenate([token_ids + row * vocab_size for row, token_ids in rows])


def _by_prefix(phrases: Iterable[tuple[tuple[int, ...], float]]) -> dict[tuple[int, ...], dict[int, float]]:
    grouped: dict[tuple[int, ...], dict[int, float]] = {}
    for phrase, amount in phrases:
        grouped.setdefault(phrase[:-1], {})[phrase[-1]] = amount
    return grouped


def _repeating(token_ids: TokenIds, size: int) -> TokenIds:
    """The tokens that would complete an n-gram that the sequence already has."""
    if size == 1:
        return np.unique(token_ids)
    ends = np.flatnonzero(token_ids[size - 2 : -1] == token_ids[-1]) + size - 1
    for distance in range(2, size):
        ends = ends[token_ids[ends - distance] == token_ids[-distance]]
    return token_ids[ends]
