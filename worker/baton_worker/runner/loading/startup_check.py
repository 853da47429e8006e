"""The start-up check: a forward path must give the same logits as the model's own forward pass.

A few sequences run in one batch, first in chunks of unequal length and then one token at a time. One of them crosses a
block boundary, and is given the model's last positions.

The pool is filled with NaN beforehand, and the first span of every batch reads that NaN on purpose. If anything leaks
from one sequence into another, the NaN spreads. That shows in any dtype, however small the leak is.

The model's own pass runs in float32, whatever the dtype that is served. docs/startup-check.md explains the limits.
"""

import logging

import numpy as np
import torch
from msgspec import structs
from torch import Tensor
from transformers import PreTrainedModel

from baton_worker.engine.step import Span
from baton_worker.kernels.paged import PagedAttention
from baton_worker.runner.decoder.families import FAMILIES
from baton_worker.runner.forward.batch import Forward, ForwardBatch
from baton_worker.runner.kv.layout import KVLayout
from baton_worker.runner.kv.store import BlockStore
from baton_worker.runner.loading import reference
from baton_worker.runner.loading.config import UnservableError

log = logging.getLogger(__name__)

# The chunk boundaries of each short sequence. The long sequence ends with the same chunks as the first short one.
_CUTS = ((0, 2, 7, 8, 9), (0, 1, 7, 8, 9), (0, 6, 7, 8, 9), (0, 2, 7, 8, 9))
_SHORT_LENGTH = 9
# The limits for `row_errors` where nothing is known of how much the model amplifies rounding.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
# In a 16-bit dtype, a forward path may round this many times as much as the model's own forward pass does.
_ROUNDING_FACTOR = 3


class StartupCheck:
    def __init__(self, model: PreTrainedModel, block_size: int, num_positions: int) -> None:
        """Record the model's own logits. Call this before the general path changes the model."""
        self._model_type = model.config.model_type
        self._device = model.device
        self.block_size = block_size
        self.dtype = reference.dtype_of(model)
        length = min(block_size + 4, num_positions)
        self._cuts = [*_CUTS, (0, *(length - _SHORT_LENGTH + cut for cut in _CUTS[0][1:]))]

        random = np.random.default_rng(0)
        vocab_size = model.config.vocab_size
        short, long = (
            random.integers(vocab_size, size=(len(_CUTS), _SHORT_LENGTH)),
            random.integers(vocab_size, size=(1, length)),
        )
        self._token_ids: list[list[int]] = [*short.tolist(), *long.tolist()]
        short_ids, long_ids = (torch.from_numpy(token_ids).to(self._device) for token_ids in (short, long))
        near = torch.arange(_SHORT_LENGTH, device=self._device).expand_as(short_ids)
        far = torch.arange(num_positions - length, num_positions, device=self._device)[None]
        self._positions = [*near, *far]

        # The general path takes its windows from the masks, so only the decoder's need to be compared with them.
        layers = list(model.get_submodule("model.layers").children()) if self._model_type in FAMILIES else []
        with reference.watching_masks(layers, num_positions, self._device) as self.first_seen:
            of_short = reference.run(model, torch.float32, short_ids, near, _SHORT_LENGTH)
        of_long = reference.run(model, torch.float32, long_ids, far, _SHORT_LENGTH)
        self._expected = torch.cat([of_short.logits, of_long.logits])
        self._follows_tie = torch.cat([of_short.follows_tie, of_long.follows_tie]).cpu()
        self._chooses = of_long.chooses
        self.vocab_size: int = self._expected.shape[-1]

        self._own_rounding = 0.0
        if self.dtype != torch.float32:
            rounded = reference.run(model, self.dtype, short_ids, near, _SHORT_LENGTH)
            self._own_rounding = float(row_errors(rounded.logits, of_short.logits).median())

    def move(self, device: torch.device) -> None:
        """From now on, check one rank's shard of the same model, on that rank's device."""
        self._device = device
        self._positions = [positions.to(device) for positions in self._positions]
        self._expected = self._expected.to(device)

    def refusal(self, cause: str) -> UnservableError:
        return UnservableError(self._model_type, cause)

    def verify(self, forward: Forward, layout: KVLayout, kernel: type[PagedAttention]) -> None:
        errors = self._errors(forward, layout, kernel).cpu()
        if errors.isinf().any():
            raise self.refusal("in a packed batch its sequences leak into each other, or it gives NaN")
        for error, limit in self._measures(errors, layout.dtype):
            log.debug("In %s the check found an error of %.2g, with a limit of %.2g", layout.dtype, error, limit)
            if error > limit:
                raise self.refusal(f"in a packed batch its logits differ from its own forward pass's by {error:.1%}")

    def _measures(self, errors: Tensor, dtype: torch.dtype) -> list[tuple[float, float]]:
        """Measures of the errors, each with its limit.

        Rounding alone may send a token to another expert, and that can spoil the rest of its sequence. No measure lets
        one such token fail the check.
        """
        # These medians are large if a fault spoils a whole sequence, or one position of all sequences.
        of_sequences = errors.median(dim=1).values.sort().values[-2 if self._chooses else -1]
        worst_median = float(max(of_sequences, errors.median(dim=0).values.max()))
        if dtype == torch.float32:
            sure = errors.masked_fill(self._follows_tie, 0)
            in_two_sequences = sure.amax(dim=1).sort().values[-2]
            worst_sure = float(max(in_two_sequences, sure.median(dim=1).values.max()))
            return [(worst_sure, TOLERANCES[dtype]), (worst_median, TOLERANCES[torch.bfloat16])]
        limit = _ROUNDING_FACTOR * max(self._own_rounding, torch.finfo(dtype).eps)
        return [(float(errors.quantile(0.25)), limit), (worst_median, max(TOLERANCES[dtype], 2 * limit))]

    def _errors(self, forward: Forward, layout: KVLayout, kernel: type[PagedAttention]) -> Tensor:
        """The errors of the last tokens of each sequence, `[num_sequences, _SHORT_LENGTH]`."""
        widths = [kind.num_pages for kind in layout.kinds]
        pages = np.arange(2 * (len(self._cuts) + 1) * sum(widths), dtype=np.int32)
        *tables, nan_tables = (
            np.split(blocks, np.cumsum(widths)[:-1], axis=1) for blocks in pages[::-1].reshape(-1, 2, sum(widths))
        )
        store = BlockStore.allocate(layout, len(pages), self._device, kernel)
        store.pool.fill_(0xFF)

        pieces: list[list[Tensor]] = [[] for _ in self._cuts]
        for step in range(len(_CUTS[0]) - 1):
            spans, positions = [Span([0], 1, nan_tables)], [self._positions[0][1:2]]
            wanted: list[int] = []
            counts = []
            for sequence, cuts in enumerate(self._cuts):
                start, end = cuts[step : step + 2]
                spans.append(Span(self._token_ids[sequence][start:end], start, tables[sequence]))
                positions.append(self._positions[sequence][start:end])
                counts.append(end - max(start, cuts[-1] - _SHORT_LENGTH))
                num_rows = sum(map(len, positions))
                wanted += range(num_rows - counts[-1], num_rows)
            batch = structs.replace(ForwardBatch.pack(spans, wanted, store), positions=torch.cat(positions))
            for piece, logits in zip(pieces, forward(batch).float().split(counts), strict=True):
                piece.append(logits)
        return row_errors(torch.stack([torch.cat(piece) for piece in pieces]), self._expected)


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For each row of logits, the standard deviation of its errors divided by that of the expected logits."""
    return ((actual - expected).std(dim=-1) / expected.std(dim=-1)).nan_to_num(torch.inf, torch.inf)
