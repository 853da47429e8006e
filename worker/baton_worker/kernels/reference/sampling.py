"""The last stage of sampling: temperature, top-k, top-p, min-p and a Gumbel-max draw.

The noise is an integer hash of a row's key and a token's id, so a draw depends on no batch, device or history.
"""

import hashlib
import struct
from collections.abc import Callable

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor


class Picks(Struct, frozen=True):
    """How to pick a token from each row of logits.

    The filters apply in the order of the fields. Tokens that tie at a filter's threshold are all kept.
    """

    # 0 is greedy and picks the first of the largest logits. Any other value is at least 1e-30.
    temperature: NDArray[np.float32]
    top_k: NDArray[np.int32]  # from 1 to the vocabulary's size, which cuts nothing
    top_p: NDArray[np.float32]  # keeps a token while the likelier ones hold less than this share of what top-k left
    min_p: NDArray[np.float32]  # keeps a token that is at least this share as likely as the likeliest
    keys: NDArray[np.uint64]  # from `noise_key`


def noise_key(seed: int, choice: int, position: int) -> int:
    return int.from_bytes(hashlib.blake2b(struct.pack("<QQQ", seed, choice, position), digest_size=8).digest())


def _draw(scores: Tensor, floors: Tensor, keys: NDArray[np.uint64]) -> Tensor:
    """For each row, the token with the highest score plus noise, among those whose score reaches the row's floor."""
    noisy = scores + gumbel_noise(keys, scores.shape[1], scores.device)
    return noisy.masked_fill(scores < floors, -torch.inf).argmax(dim=-1)


def pick(
    logits: Tensor, picks: Picks, draw: Callable[[Tensor, Tensor, NDArray[np.uint64]], Tensor] = _draw
) -> list[int]:
    """A token for each row of float32 `[num_rows, vocab_size]`. A row has a finite value, and no NaN or +inf."""
    largest, token_ids = logits.max(dim=-1)
    rows = np.flatnonzero(picks.temperature)
    if len(rows):
        temperature, top_k, top_p, min_p = (
            torch.from_numpy(values[rows, None]).to(logits.device)
            for values in (picks.temperature, picks.top_k, picks.top_p, picks.min_p)
        )
        scores = (logits[rows] - largest[rows, None]) / temperature  # at most 0, so no temperature overflows it
        floor = min_p.log()
        if (picks.top_k[rows] < logits.shape[1]).any() or (picks.top_p[rows] < 1).any():
            floor = floor.maximum(_lowest_kept(scores, top_k, top_p))
        token_ids[rows] = draw(scores, floor, picks.keys[rows])
    return token_ids.tolist()


def gumbel_noise(keys: NDArray[np.uint64], vocab_size: int, device: torch.device) -> Tensor:
    """Finite float32 `[num_keys, vocab_size]`. The int32 tensors here stand for unsigned values, and wrap."""
    low, high = (
        torch.from_numpy(half[:, None].astype(np.uint32).view(np.int32)).to(device) for half in (keys, keys >> 32)
    )
    bits = _mix(_mix(torch.arange(vocab_size, dtype=torch.int32, device=device) + low) ^ high)
    # Floats are most precise near 0. log1p maps that end to the largest noise, which is what unlikely tokens need to
    # win.
    uniform = ((_shift_right(bits, 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _lowest_kept(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """`[num_rows, 1]`: the lowest score that top-k and then top-p keep."""
    ordered = scores.sort(dim=-1, descending=True).values
    kth = ordered.gather(1, top_k.long() - 1)
    mass = ordered.exp().masked_fill(ordered < kth, 0).cumsum(dim=-1)
    last = (mass < top_p * mass[:, -1:]).sum(dim=-1, keepdim=True)
    return torch.where(top_p < 1, ordered.gather(1, last), kth)


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer."""
    bits = (bits ^ _shift_right(bits, 16)) * (0x85EBCA6B - 2**32)
    bits = (bits ^ _shift_right(bits, 13)) * (0xC2B2AE35 - 2**32)
    return bits ^ _shift_right(bits, 16)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << (32 - count)) - 1)
