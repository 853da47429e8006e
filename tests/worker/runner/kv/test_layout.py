import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_worker.kernels.reference.attention import ReferenceAttention
from baton_worker.runner.kv.layout import AttentionLayer, KVLayout, RecurrentLayer, StateSpec
from baton_worker.runner.kv.store import BlockStore

attention_layers = st.builds(
    AttentionLayer, st.integers(1, 3), st.sampled_from([2, 6, 16]), st.sampled_from([None, 8, 40])
)
states = st.builds(StateSpec, st.tuples(st.integers(1, 900)), st.just(torch.float32))
recurrent_layers = st.builds(RecurrentLayer, st.tuples(states, states))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(attention_layers, min_size=1, max_size=12), st.lists(recurrent_layers, max_size=3), st.randoms())
def test_blocks_of_every_kind_share_a_pool_without_overlap(attention, recurrent, rng):
    layout = KVLayout.plan(attention, recurrent, 16, torch.bfloat16)
    num_pages = 2 * sum(kind.num_pages for kind in layout.kinds)
    store = BlockStore.allocate(layout, num_pages, torch.device("cpu"), ReferenceAttention)
    free = rng.sample(range(num_pages), num_pages)
    blocks = [
        (index, tuple(free.pop() for _ in range(kind.num_pages)), torch.randint(256, [store.block_bytes(index)]).byte())
        for index, kind in [*enumerate(layout.kinds)] * 2
    ]

    for kind, pages, data in blocks:
        store.write_block(kind, pages, data.numpy().data)

    assert all(store.read_block(kind, pages, 16) == data.numpy().tobytes() for kind, pages, data in blocks)
    kept = sum(2 * 16 * layer.num_kv_heads * layer.head_size * 2 for layer in attention)
    kept += sum(math.prod(state.shape) * 4 for layer in recurrent for state in layer.states)
    assert sum(map(store.block_bytes, range(len(layout.kinds)))) == kept


def test_a_model_of_one_kind_has_one_page_to_a_block():
    layout = KVLayout.plan([AttentionLayer(3, 64, None)] * 30, [], 64, torch.bfloat16)
    assert [kind.num_pages for kind in layout.kinds] == [1]
    assert layout.page_bytes == 30 * 2 * 3 * 64 * 64 * 2


def test_uneven_kinds_waste_little():
    layers = [AttentionLayer(16, 128, 1024)] * 52 + [AttentionLayer(16, 128, None)] * 10
    layout = KVLayout.plan(layers, [], 64, torch.bfloat16)
    assert [kind.window for kind in layout.kinds] == [None, 1024]
    assert sum(kind.num_pages for kind in layout.kinds) * layout.page_bytes <= 1.07 * 62 * 2 * 16 * 64 * 128 * 2


def test_a_layer_that_shares_keys_takes_no_room():
    alone = KVLayout.plan([AttentionLayer(2, 16, None)], [], 16, torch.float32)
    shared = KVLayout.plan([AttentionLayer(2, 16, None), AttentionLayer(2, 16, None, source=0)], [], 16, torch.float32)
    assert (shared.page_bytes, shared.kinds) == (alone.page_bytes, alone.kinds)
