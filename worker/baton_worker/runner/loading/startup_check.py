"""The start-up check: a forward path must give the same logits as the model's own forward pass.

A few sequences run in one batch, first in chunks of unequal length and then one token at a time. One of them crosses a
block boundary, and is given the model's last positions.

The pool is filled with NaN beforehand, and the first span of every batch reads that NaN on purpose. If anything leaks
from one sequence into another, the NaN spreads. That shows in any dtype, however small the leak is.
"""

import numpy as np
import torch
from msgspec import structs
from torch import Tensor
from transformers import PreTrainedModel

from baton_worker.engine.step import Span
from baton_worker.kernels.paged import PagedAttention
from baton_worker.runner.forward.batch import Forward, ForwardBatch
from baton_worker.runner.kv.layout import KVLayout
from baton_worker.runner.kv.store import BlockStore
from baton_worker.runner.loading.config import UnservableError

# The chunk boundaries of each short sequence. The long sequence ends with the same chunks as the first short one.
_CUTS = ((0, 2, 7, 8, 9), (0, 1, 7, 8, 9), (0, 6, 7, 8, 9), (0, 2, 7, 8, 9))
_SHORT_LENGTH = 9
# The limits for `row_errors`. Rounding stays several times below them, and a wrong path is far above them.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25}


class StartupCheck:
    def __init__(self, model: PreTrainedModel, block_size: int, num_positions: int) -> None:
        """Record the model's own logits. Call this before the general path changes the model."""
        self._model_type = model.config.model_type
        self._device = model.device
        length = min(block_size + 4, num_positions)
        self._cuts = [*_CUTS, (0, *(length - _SHORT_LENGTH + cut for cut in _CUTS[0][1:]))]

        random = np.random.default_rng(0)
        vocab_size = model.config.vocab_size
        short, long = (
            random.integers(vocab_size, size=(len(_CUTS), _SHORT_LENGTH)),
            random.integers(vocab_size, size=(1, length)),
        )
        self._token_ids: list[list[int]] = [*short.tolist(), *long.tolist()]
        self._positions: list[Tensor] = []
        self._expected: list[Tensor] = []
        for token_ids, first in ((short, 0), (long, num_positions - length)):
            inputs = torch.from_numpy(token_ids).to(self._device)
            positions = (first + torch.arange(inputs.shape[1], device=self._device)).expand_as(inputs)
            logits = model(input_ids=inputs, position_ids=positions, use_cache=False).logits
            self._positions += positions
            self._expected += logits[:, -_SHORT_LENGTH:].float()
        self.vocab_size: int = logits.shape[-1]

    def move(self, device: torch.device) -> None:
        """From now on, check one rank's shard of the same model, on that rank's device."""
        self._device = device
        self._positions = [positions.to(device) for positions in self._positions]
        self._expected = [logits.to(device) for logits in self._expected]

    def verify(self, forward: Forward, layout: KVLayout, kernel: type[PagedAttention]) -> None:
        errors = self._errors(forward, layout, kernel)
        # We take medians, because rounding alone may send a single token to another expert. A real fault spoils a whole
        # sequence, or one position of all sequences.
        worst = float(torch.cat([errors.median(dim=0).values, errors.median(dim=1).values]).max())
        if worst == torch.inf:
            raise UnservableError(
                self._model_type, "in a packed batch its sequences leak into each other, or it gives NaN"
            )
        if worst > TOLERANCES[layout.dtype]:
            raise UnservableError(
                self._model_type, f"in a packed batch its logits differ from its own forward pass's by {worst:.1%}"
            )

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
        return row_errors(torch.stack([torch.cat(piece) for piece in pieces]), torch.stack(self._expected))


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For each row of logits, the standard deviation of its errors divided by that of the expected logits."""
    return ((actual - expected).std(dim=-1) / expected.std(dim=-1)).nan_to_num(torch.inf, torch.inf)
