"""Turns a batch's logits into sampled tokens and their logprobs."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_shared.sampling import Logprobs
from baton_worker.engine.step import Draw
from baton_worker.kernels.reference.sampling import Picks, noise_key

# A forbidden token gets a very low logit instead of minus infinity, so that every row still has a token to pick. The
# three levels set the priorities. No penalty can push a token below one that `min_tokens` forbids. A token that the
# grammar forbids is lower still, so a grammar that allows only a stop token wins over `min_tokens`.
_LOGIT_LIMIT = 1e30
_TOO_EARLY = -1e34
_UNGRAMMATICAL = -1e38
_TEMPERATURES = (1e-30, 1e20)  # temperatures are clipped to this range, in which the levels stay distinct


def sample(
    logits: Tensor, draws: Sequence[Draw], pick: Callable[[Tensor, Picks], list[int]]
) -> list[tuple[int, Logprobs | None]]:
    """A token for each row of `logits`, which may be overwritten, and its logprobs if the draw asks for them."""
    logits = _finite(logits)
    counts = {
        row: draw.sampling.num_logprobs for row, draw in enumerate(draws) if draw.sampling.num_logprobs is not None
    }
    unaltered = logits[list(counts)] if counts else None
    _penalize(logits, draws)
    _forbid(logits, draws)
    token_ids = pick(logits, _picks(draws, logits.shape[1]))
    reports = {}
    if unaltered is not None:
        scores = score(unaltered, [token_ids[row] for row in counts], list(counts.values()))
        reports = dict(zip(counts, scores, strict=True))
    return [(token_id, reports.get(row)) for row, token_id in enumerate(token_ids)]


def score(logits: Tensor, token_ids: Sequence[int], num_logprobs: Sequence[int]) -> list[Logprobs]:
    """For each row, the logprob of its token and the logprobs of its `num_logprobs` likeliest tokens."""
    logprobs = _finite(logits).log_softmax(dim=-1)
    chosen = logprobs.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])[:, 0].tolist()
    top = logprobs.topk(min(max(num_logprobs), logits.shape[1]))
    return [
        Logprobs(own, list(zip(ids[:count], values[:count], strict=True)))
        for own, ids, values, count in zip(chosen, top.indices.tolist(), top.values.tolist(), num_logprobs, strict=True)
    ]


def _finite(logits: Tensor) -> Tensor:
    return logits.float().nan_to_num_(-_LOGIT_LIMIT, _LOGIT_LIMIT, -_LOGIT_LIMIT)


def _penalize(logits: Tensor, draws: Sequence[Draw]) -> None:
    """Apply the bias, then the repetition penalty, then the presence and frequency penalties."""
    biases, repetitions, penalties = _Edits(), _Edits(), _Edits()
    for row, draw in enumerate(draws):
        sampling = draw.sampling
        if sampling.logit_bias:
            biases.add(row, np.array(list(sampling.logit_bias)), np.array(list(sampling.logit_bias.values())))
        if sampling.repetition_penalty != 1:
            repetitions.add(row, np.flatnonzero(np.bincount(draw.token_ids)), sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            ids, counts = np.unique(np.array(draw.token_ids[draw.num_prompt_tokens :], np.int64), return_counts=True)
            penalties.add(row, ids, sampling.presence_penalty + sampling.frequency_penalty * counts)
    biases.apply(logits, torch.add)
    repetitions.apply(logits, lambda logit, penalty: torch.where(logit > 0, logit / penalty, logit * penalty))
    penalties.apply(logits, torch.sub)


def _forbid(logits: Tensor, draws: Sequence[Draw]) -> None:
    vocab_size = logits.shape[1]
    early = [
        (row, token_id)
        for row, draw in enumerate(draws)
        if draw.position - draw.num_prompt_tokens < draw.sampling.min_tokens
        for token_id in draw.sampling.stop_token_ids
        if token_id < vocab_size
    ]
    if early:
        logits[tuple(torch.tensor(early, device=logits.device).T)] = _TOO_EARLY
    for row, draw in enumerate(draws):
        if draw.allowed is not None:
            # The mask covers the tokenizer's vocabulary. If the model has more logits than that, they are unpacked as
            # zeros, which forbids them.
            allowed = np.unpackbits(draw.allowed.view(np.uint8), count=vocab_size, bitorder="little")
            logits[row].masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), _UNGRAMMATICAL)


def _picks(draws: Sequence[Draw], vocab_size: int) -> Picks:
    samplings = [draw.sampling for draw in draws]
    temperatures = np.array([sampling.temperature for sampling in samplings])
    return Picks(
        temperature=np.where(temperatures > 0, temperatures.clip(*_TEMPERATURES), 0).astype(np.float32),
        top_k=np.array([min(sampling.top_k or vocab_size, vocab_size) for sampling in samplings], np.int32),
        top_p=np.array([sampling.top_p for sampling in samplings], np.float32),
        min_p=np.array([sampling.min_p for sampling in samplings], np.float32),
        keys=np.array([noise_key(draw.sampling.seed, draw.choice, draw.position) for draw in draws], np.uint64),
    )


class _Edits:
    """Collects changes to single logits in many rows, so that they can be applied in one operation."""

    def __init__(self) -> None:
        self._parts: list[tuple[NDArray[np.generic], ...]] = []

    def add(self, row: int, token_ids: NDArray[np.int64], amounts: NDArray[np.float64] | float) -> None:
        self._parts.append(np.broadcast_arrays(row, token_ids, np.clip(amounts, -_LOGIT_LIMIT, _LOGIT_LIMIT)))

    def apply(self, logits: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        if not self._parts:
            return
        rows, token_ids, amounts = (np.concatenate(column) for column in zip(*self._parts, strict=True))
        known = token_ids < logits.shape[1]
        at = tuple(torch.from_numpy(index[known]).to(logits.device) for index in (rows, token_ids))
        changed = change(logits[at], torch.from_numpy(amounts[known]).to(logits))
        logits[at] = changed.clamp(-_LOGIT_LIMIT, _LOGIT_LIMIT)
