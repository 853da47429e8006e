"""Turns a batch's logits into sampled tokens and their logprobs."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from baton_shared.sampling import Logprobs
from baton_worker.engine.step import Draw
from baton_worker.kernels.reference.sampling import Picks, noise_key
from baton_worker.runner.sampling.levels import LOGIT_LIMIT, TEMPERATURES, UNGRAMMATICAL
from baton_worker.runner.sampling.penalties import Penalties
from baton_worker.runner.sampling.reasoning import ReasoningBudgets
from baton_worker.runner.sampling.rules import Rules


class Sampler:
    """What it keeps between steps only saves time. A token depends on nothing but its logits and its draw."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._rules = Rules(vocab_size, device)
        self._penalties = Penalties(vocab_size, device)
        self._budgets = ReasoningBudgets()
        self._spare_ids: Tensor | None = None

    def keep_to(self, tokenizer: Tokenizer) -> None:
        """Never draw an id that the tokenizer lacks. Many models pad their logits to a round number."""
        spare_ids = [token_id for token_id in range(self._vocab_size) if tokenizer.id_to_token(token_id) is None]
        self._spare_ids = torch.tensor(spare_ids, device=self._device) if spare_ids else None
        self._budgets.decode = partial(tokenizer.decode, skip_special_tokens=False)

    def start_step(self, draws: Sequence[Draw]) -> None:
        """Forget every sequence and request that has none of the step's draws."""
        for part in (self._rules, self._penalties, self._budgets):
            part.keep_only(draws)

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], pick: Callable[[Tensor, Picks], list[int]]
    ) -> list[tuple[int, Logprobs | None]]:
        """A token for each row of `logits`, which may be overwritten, and its logprobs if the draw asks for them."""
        logits = _finite(logits).contiguous()
        counts = {
            row: draw.sampling.num_logprobs for row, draw in enumerate(draws) if draw.sampling.num_logprobs is not None
        }
        unaltered = logits[list(counts)] if counts else None

        self._rules.add_biases(logits, draws)
        self._penalties.apply(logits, draws)
        self._rules.ban(logits, draws)
        _apply_grammars(logits, draws)
        if self._spare_ids is not None:
            logits.index_fill_(1, self._spare_ids, -torch.inf)
        token_ids = pick(logits, _picks(draws, self._vocab_size))
        for row, draw in enumerate(draws):
            if (forced := self._budgets.forced_token(draw)) is not None:
                token_ids[row] = forced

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
    return logits.float().nan_to_num_(-LOGIT_LIMIT, LOGIT_LIMIT, -LOGIT_LIMIT)


def _apply_grammars(logits: Tensor, draws: Sequence[Draw]) -> None:
    for row, draw in enumerate(draws):
        if draw.allowed is not None:
            # The mask covers the tokenizer's vocabulary. If the model has more logits than that, they are unpacked as
            # zeros, which forbids them.
            allowed = np.unpackbits(draw.allowed.view(np.uint8), count=logits.shape[1], bitorder="little")
            logits[row].masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), UNGRAMMATICAL)


def _picks(draws: Sequence[Draw], vocab_size: int) -> Picks:
    samplings = [draw.sampling for draw in draws]
    temperatures = np.array([sampling.temperature for sampling in samplings])
    return Picks(
        temperature=np.where(temperatures > 0, temperatures.clip(*TEMPERATURES), 0).astype(np.float32),
        top_k=np.array([min(sampling.top_k or vocab_size, vocab_size) for sampling in samplings], np.int32),
        top_p=np.array([sampling.top_p for sampling in samplings], np.float32),
        min_p=np.array([sampling.min_p for sampling in samplings], np.float32),
        keys=np.array([noise_key(draw.sampling.seed, draw.choice, draw.position) for draw in draws], np.uint64),
    )
