"""The second part of the start-up check on a GPU, which compares the compiled kernels with the reference kernels.

The sequences of the first part are too short to fill a tile, to outgrow a sliding window, or to have their keys split
among several programs. This part covers those cases.
"""

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from baton_shared.errors import StartupError
from baton_worker.kernels.cuda import sampling
from baton_worker.kernels.cuda.attention import TritonAttention
from baton_worker.kernels.paged import Spans
from baton_worker.kernels.reference import sampling as reference
from baton_worker.kernels.reference.attention import ReferenceAttention
from baton_worker.runner.forward.batch import Forward
from baton_worker.runner.kv.layout import KVLayout
from baton_worker.runner.loading.startup_check import StartupCheck

_PROMPT_TOKENS = 130
_NUM_DRAWS = 8


class Variant(Struct, frozen=True):
    """One way in which the model calls the attention kernel: the constants it is compiled for, and the scale."""

    page_shape: tuple[int, ...]
    dtype: torch.dtype
    num_heads: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    value_size: int | None = None  # This is set if the pages hold only keys.
    is_chunked: bool = False


def verify(check: StartupCheck, forward: Forward, layout: KVLayout, device: torch.device) -> None:
    """Run both parts of the start-up check. The first part records the variants that the second must check."""
    variants = set()

    class RecordingAttention(TritonAttention):
        def attend(
            self,
            pages: Tensor,
            query: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None,
            value_size: int | None = None,
        ) -> Tensor:
            options = self.window, softcap, sinks is not None, value_size, self.is_chunked
            variants.add(Variant(pages.shape[1:], pages.dtype, query.shape[1], scale, *options))
            return super().attend(pages, query, scale, softcap, sinks, value_size)

    check.verify(forward, layout, RecordingAttention)
    for variant in variants:
        if not attends_right(variant, device):
            raise _refusal(f"attention kernel is wrong for {variant}")
    if not picks_right(check.vocab_size, device):
        raise _refusal("sampling kernel is wrong")


def attends_right(variant: Variant, device: torch.device) -> bool:
    """Whether the kernel matches the reference on a chunk of a prompt and on two generating sequences.

    It runs once with the keys split among programs and once without. Every slot that it must not read holds NaN.
    """
    num_sides, num_kv_heads, block_size, head_size = variant.page_shape
    random = torch.Generator().manual_seed(0)
    reach = variant.window or 0
    prompt_start = max(0, reach - 37) if variant.is_chunked else reach + 37  # The prompt crosses into a new chunk.
    starts, lengths = np.array([0, prompt_start, reach + 200], np.int32), np.array([1, _PROMPT_TOKENS, 1], np.int32)
    num_blocks = int(starts[-1]) // block_size + 1
    tables = torch.randperm(3 * num_blocks, generator=random, dtype=torch.int32).view(3, -1)
    spans = Spans(
        np.array([0, *lengths.cumsum()], np.int32), starts, tables.numpy(), variant.window, variant.is_chunked
    )

    def normal(*shape: int, spread: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=random) * spread).to(variant.dtype)

    pages = torch.full((3 * num_blocks, *variant.page_shape), torch.nan, dtype=variant.dtype)
    for table, start, length in zip(tables, starts, lengths, strict=True):
        seen = torch.arange(spans.first_seen(start), start + length)
        pages[table[seen // block_size], :, :, seen % block_size] = normal(
            len(seen), num_sides, num_kv_heads, head_size
        )
    query = normal(int(lengths.sum()), variant.num_heads, head_size, spread=2 / variant.scale / head_size**0.5)
    sinks = normal(variant.num_heads, spread=3) if variant.has_sinks else None
    exact = ReferenceAttention.plan(spans, pages).attend(
        pages.double(), query.double(), variant.scale, variant.softcap, sinks, variant.value_size
    )

    pages, query, sinks = pages.to(device), query.to(device), None if sinks is None else sinks.to(device)
    plans = [TritonAttention(spans, pages, num_programs) for num_programs in (1, _programs_to_split(variant))]
    outputs = torch.stack(
        [plan.attend(pages, query, variant.scale, variant.softcap, sinks, variant.value_size) for plan in plans]
    )
    return bool((outputs.cpu() - exact).abs().max() <= 1e-4 + 8 * torch.finfo(variant.dtype).eps)


def _programs_to_split(variant: Variant) -> int:
    """Enough to split the keys of the generating sequences. Many query heads on one key head take several programs."""
    return 10 * max(variant.page_shape[1], variant.num_heads // 16)


def picks_right(vocab_size: int, device: torch.device) -> bool:
    logits = torch.randn(_NUM_DRAWS, vocab_size, generator=torch.Generator().manual_seed(0))
    picks = reference.Picks(
        temperature=np.linspace(0, 2, _NUM_DRAWS, dtype=np.float32),
        top_k=np.resize(np.array([vocab_size, min(vocab_size, 20)], np.int32), _NUM_DRAWS),
        top_p=np.ones(_NUM_DRAWS, np.float32),
        min_p=np.zeros(_NUM_DRAWS, np.float32),
        keys=np.array([reference.noise_key(0, 0, position) for position in range(_NUM_DRAWS)], np.uint64),
    )
    return sampling.pick(logits.to(device), picks) == reference.pick(logits, picks)


def _refusal(fault: str) -> StartupError:
    return StartupError(f"On this device the {fault}. Please report that, and meanwhile pass --device cpu.")
