"""The ops of paged attention, with and without an index."""

from typing import NamedTuple

from baton_worker.kernels.cpu.ops.fields import Cell, Floats, Ints, Operands, Pages

MAX_HEAD_SIZE = 640


class AttentionBatch(NamedTuple):
    """A step's attention, cut into tiles.

    A tile is a few query tokens against a range of keys. An entry is one query token of one tile, and a partial is an
    entry's result before it is merged with the token's other entries.
    """

    num_tokens: int
    positions: Ints  # [num_tokens]
    spans: Ints  # [num_tokens]: the token's row of `tables`
    tables: Ints
    table_stride: int
    window: int
    is_chunked: int
    num_tiles: int
    tiles: Ints  # [num_tiles, 4]: first and stop entry, first and stop key
    num_entries: int
    entries: Ints  # [num_entries]: the token
    num_queries: int
    query_offsets: Ints  # [num_queries + 1]: where each query's run in `query_entries` begins
    query_entries: Ints
    partials: Floats  # [num_kv_heads, num_entries, group_size, value_size + 16]: weighted values, top score, weight


class Write(NamedTuple):
    """Store keys and values. A page's keys are strips of tokens, and its values are strips of dimensions."""

    batch: Cell
    pages: Pages
    page_stride: int
    num_kv_heads: int
    block_size: int
    head_size: int
    key: Floats
    value: Floats  # None if the pages hold only keys
    stride: int


class Attend(NamedTuple):
    """Compute attention for each tile, and write the results to the batch's `partials`."""

    batch: Cell
    pages: Pages
    page_stride: int
    num_kv_heads: int
    block_size: int
    head_size: int
    group_size: int
    query: Floats
    stride: int
    scale: float
    softcap: float  # 0 is none
    value_size: int
    keys_only: int  # 1 if the pages hold no values, and a token's value is the end of its key


class Merge(NamedTuple):
    """Join each query's partials into its token's row of the target."""

    batch: Cell
    num_kv_heads: int
    value_size: int
    group_size: int
    scale: float
    sinks: Floats
    target: Operands
    target_stride: int


class Select(NamedTuple):
    """For each query of the batch, list the positions that an `Index` selects, in ascending order.

    The batch's `partials` have a row of scores for each task and selection, as long as a row of its block tables.
    """

    batch: Cell
    pages: Pages  # the index's keys
    page_stride: int
    block_size: int
    head_size: int
    num_heads: int
    query: Floats
    stride: int
    weights: Floats  # None if all heads count the same
    weight_stride: int
    budget: int
    group_size: int
    num_recent: int
    is_per_head: int
    selection: Ints  # [num_tokens, num_heads if `is_per_head` or else 1, max_selected]
    max_selected: int
    max_tasks: int


class AttendSelected(NamedTuple):
    """`Attend`, where a tile has one query and its range of keys counts places in that query's selection.

    A task copies the selected keys and values from `pages` into scratch pages of its own, and attends to those.
    """

    attend: Cell  # an `Attend` on the scratch pages
    pages: Pages
    page_stride: int
    selection: Ints
    token_stride: int
    head_stride: int  # 0 if all KV heads share a selection
    scratch_tables: Ints  # [max_tasks, num_blocks]
    num_blocks: int
    max_tasks: int
