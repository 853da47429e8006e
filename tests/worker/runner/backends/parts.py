"""Random parts of a decoder, which any backend can build, and a way to run them over several steps."""

import numpy as np
import torch

from baton_worker.engine.step import Span
from baton_worker.runner.decoder.feed_forwards import Experts, RoutedExperts
from baton_worker.runner.decoder.interface import Weights
from baton_worker.runner.decoder.mixers import GatedDeltaRule, LatentAttention, Mamba2, ShortConvolution
from baton_worker.runner.decoder.specs import Activation, Convolution, Heads, Norm, Recurrence, Routing
from baton_worker.runner.decoder.walk import Decoder, Layer
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.kv.layout import AttentionLayer, KVLayout
from baton_worker.runner.kv.store import BlockStore

HIDDEN, BLOCK = 48, 32


class Maker:
    """Draws the same weights for every backend. bfloat16 holds them exactly, so that only arithmetic differs."""

    def __init__(self, backend, device="cpu"):
        self.backend, self.device, self.random = backend, device, torch.Generator().manual_seed(0)

    def normal(self, *shape, spread=1.0):
        return (torch.randn(shape, generator=self.random) * spread).bfloat16().float().to(self.device)

    def linear(self, *shape, bias=False, gated=False, spread=1.0):
        weight = self.normal(*shape, spread=spread * shape[-1] ** -0.5)
        return self.backend.linear(Weights(weight, self.normal(*shape[:-1]) if bias else None), gated=gated)

    def norm(self, width, group_size=None):
        return Norm(1 + self.normal(width, spread=0.1), 1e-5, group_size)

    def experts(self, count, routing, activation=None, bias=False):
        stacks = self.linear(count, 2 * 112, HIDDEN, bias=bias, gated=True), self.linear(count, HIDDEN, 112, bias=bias)
        return RoutedExperts(
            self.linear(count, HIDDEN, bias=bias), routing, Experts(*stacks, activation or Activation())
        )

    def convolution(self, width, num_taps, has_silu):
        return Convolution(0, self.normal(num_taps, width, spread=0.5), self.normal(width), has_silu)

    def scanning(self, kind, **fields):
        """A value of 80 takes a tile of four vectors and then a single one."""
        skip = self.normal(4) if kind is Mamba2 else None
        rates, biases = self.normal(4).abs() / 30, self.normal(4)
        recurrence = Recurrence(
            index=0, num_key_heads=2, key_size=32, value_size=80, decay_rate=rates, step_bias=biases, skip=skip
        )
        width = sum(recurrence.input_widths)
        return kind(
            projection=self.linear(width + 320 + (4 if kind is Mamba2 else 8), HIDDEN),
            convolution=self.convolution(width, 4, has_silu=True),
            recurrence=recurrence,
            norm=self.norm(320, 80),
            output=self.linear(HIDDEN, 320),
            **fields,
        )

    def latent(self, num_heads, latent_size, rotary_size):
        def rotary(positions):
            angles = positions[:, None] * 0.8 ** torch.arange(rotary_size // 2, device=positions.device)
            return torch.cat([angles.cos(), angles.sin()], dim=1)

        size = rotary_size + latent_size
        return LatentAttention(
            projection=self.linear(32 + size, HIDDEN),
            query_norm=self.norm(32),
            query_up=self.linear(num_heads * 48, 32),
            query_to_latent=self.linear(num_heads, size, 48),
            latent_norm=self.norm(latent_size),
            heads=Heads(
                index=0, num_kv_heads=1, head_size=size, scale=2 * size**-0.5, rotary=rotary, latent_size=latent_size
            ),
            latent_to_value=self.linear(num_heads, 16, latent_size),
            output=self.linear(HIDDEN, num_heads * 16),
        )


FEED_FORWARDS = {
    "softmax": lambda make: make.experts(20, Routing(4)),
    "not normalized": lambda make: make.experts(3, Routing(2, normalizes=False)),
    "groups": lambda make: make.experts(24, Routing(5, True, make.normal(24, spread=0.2), 4, 2, True, 1e-20, 2.5)),
    "clamped": lambda make: make.experts(5, Routing(2), Activation(1.702, 0.0, 1.5, 1.0), bias=True),
}
MIXERS = {
    "short convolution": lambda make: ShortConvolution(
        make.linear(3 * 1040, HIDDEN), make.convolution(1040, 3, has_silu=False), make.linear(HIDDEN, 1040)
    ),
    "gated delta rule": lambda make: make.scanning(GatedDeltaRule, gate_function="silu"),
    "Mamba-2": lambda make: make.scanning(Mamba2),
    "latent": lambda make: make.latent(3, 80, 16),
    "latent of DeepSeek's size": lambda make: make.latent(2, 512, 64),
}


def run_steps(part, make, dtype, attention, steps):
    """All results of a part over `steps`, each of which gives every sequence's number of new tokens.

    The pool starts full of NaN. Its pages are small, so that some recurrent states continue from one into the next.
    """
    is_mixer = not isinstance(part, RoutedExperts)
    layers, recurrent = Decoder(None, 1, [Layer(None, part, None, [])] * is_mixer, None, None, None).cached_layers()
    layout = KVLayout.plan(layers or [AttentionLayer(3, 48, None)], recurrent, BLOCK, dtype)
    widths, num_blocks = [kind.num_pages for kind in layout.kinds], sum(map(max, steps)) // BLOCK + 1
    pages = np.random.default_rng(0).permutation(len(steps[0]) * num_blocks * sum(widths)).astype(np.int32)
    tables = [np.split(own, np.cumsum(widths)[:-1], axis=1) for own in pages.reshape(len(steps[0]), num_blocks, -1)]
    store = BlockStore.allocate(layout, len(pages), torch.device(make.device), attention)
    store.pool.fill_(0xFF)

    run, starts, results = make.backend.compile_part(part), np.zeros(len(steps[0]), int), []
    for counts in steps:
        spans = [
            Span([0] * count, start, own) for count, start, own in zip(counts, starts, tables, strict=True) if count
        ]
        source = make.normal(sum(counts), HIDDEN).to(dtype)
        results.append(run(ForwardBatch.pack(spans, [], store), source).double().cpu())
        starts += counts
    return torch.cat(results)
