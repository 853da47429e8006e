"""The ops that a program is made of. Python and the compiled kernels share these definitions.

Every field takes eight bytes. For a pointer field, Python gives a tensor, an array or None, and the kernel gets its
address.

The right-hand matrix of a product is stored in *strips* of 16 columns. A strip is `[depth, 16]` in float32 and `[depth
/ 2, 16, 2]` in bfloat16, where the depth is the dimension that the product sums over. In both cases, one step along a
strip is one vector of 16 four-byte words.
"""

from typing import Annotated, Any, NamedTuple, get_args

LANES = 16
MAX_HEAD_SIZE = 640
MAX_EXPERTS = 1024
MAX_STATE_SIZE = 128 * 256  # the numbers in one head's recurrent state
BAND_ROWS = 132  # the most rows that a linear layer multiplies in one pass over its weight

Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int32"]
Operands = Annotated[Any, "operand"]  # the left side of a product: float32, or bfloat16 if the bundle says so
Pages = Annotated[Any, "page"]  # keys and values, in the model's dtype
Cell = Annotated[Any, "cell"]  # holds a tuple that changes between runs of one program


class Rows(NamedTuple):
    num_rows: int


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


class StateBatch(NamedTuple):
    """A step's spans, and where their recurrent states lie. A state is a range of floats in a block's pages."""

    num_spans: int
    offsets: Ints  # [num_spans + 1]: each span's first row
    starts: Ints  # [num_spans]: the position of each span's first token. At 0, the state reads as zeros
    blocks: Ints  # [num_spans, num_pages]
    num_pages: int
    pool: Floats
    page_size: int  # in floats, and a multiple of 16


# The values of `ending`: an op overwrites its target, adds to it, or applies an MLP's gate and stores the result.
STORE, ADD, GATE = range(3)


class LookUp(NamedTuple):
    """An embedding lookup. Each row of the target is one column of the weight, multiplied by `scale`."""

    rows: Cell
    weight: Floats  # for each `chunk` of the depth in turn, all strips
    narrow: int  # 1 if the weight is bfloat16
    depth: int
    chunk: int
    num_strips: int
    columns: Ints
    scale: float
    target: Floats
    target_stride: int


class Project(NamedTuple):
    """A linear layer, or a stack of them: one for each head, or one for each expert.

    With GATE, the strips alternate between gate and up, and the target has the type `Operands`.
    """

    rows: Cell
    weight: Floats  # this and the next four as in `LookUp`, for each matrix of the stack in turn
    narrow: int
    depth: int
    chunk: int
    num_strips: int
    source: Operands
    source_stride: int
    bias: Floats
    ending: int
    target: Floats
    target_stride: int
    # The fields of an `Activation`, for GATE.
    linear: float = 0.0
    cubic: float = 0.0
    limit: float = 0.0
    up_offset: float = 0.0
    # Head `i` reads the source's columns from `i * head_stride` on. The heads' results lie side by side.
    num_heads: int = 1
    head_stride: int = 0
    # For experts, the rows are the slots of a `SortByExpert`. ADD adds a slot's result to its token's row.
    bands: Ints = None
    slot_rows: Ints = None
    slot_weights: Floats = None


class Normalize(NamedTuple):
    """An RMS norm of each run of `group_size` columns. The target may be the source."""

    rows: Cell
    source: Floats
    source_stride: int
    width: int
    group_size: int
    weight: Floats  # [width]
    epsilon: float
    ending: int
    target: Floats
    narrow_target: int  # 1 if the target is bfloat16
    target_stride: int


class LayerNorm(NamedTuple):
    """A layer norm of each row, in place."""

    rows: Cell
    source: Floats
    stride: int
    width: int
    weight: Floats
    bias: Floats
    epsilon: float


# What `Multiply` makes of its factor first.
AS_IS, SIGMOID, SILU = range(3)


class Multiply(NamedTuple):
    """`target = source * function(factor)`. Without a factor, this only converts between float32 and bfloat16."""

    rows: Cell
    source: Floats
    narrow_source: int
    source_stride: int
    width: int
    target: Floats
    narrow_target: int
    target_stride: int
    factor: Floats = None
    factor_stride: int = 0
    factor_width: int = 0  # `width`, or 1 for one factor in each row
    function: int = AS_IS


class Gather(NamedTuple):
    """Row `i` of the target becomes row `indexes[i]` of the source. Widths and strides count four-byte words."""

    rows: Cell
    indexes: Ints
    source: Floats
    source_stride: int
    width: int
    target: Floats
    target_stride: int


class Rotate(NamedTuple):
    """Apply rotary embedding to the query and key heads in place, after an RMS norm if a weight is given."""

    rows: Cell
    query: Floats
    query_stride: int
    key: Floats
    key_stride: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    query_weight: Floats
    key_weight: Floats
    epsilon: float
    angles: Floats  # each row has `rotary_size / 2` cosines, and then as many sines
    angle_stride: int
    rotary_size: int


class Route(NamedTuple):
    """Choose each row's experts from its router logits. The middle fields are those of a `Routing`."""

    rows: Cell
    logits: Floats
    stride: int
    num_experts: int
    top_k: int
    is_sigmoid: int
    bias: Floats
    num_groups: int
    top_groups: int
    normalizes: int
    epsilon: float
    scale: float
    choices: Ints  # [num_rows, top_k]
    weights: Floats  # [num_rows, top_k]


class SortByExpert(NamedTuple):
    """Give each choice a slot, such that each expert's slots are consecutive. A band is a run of one expert's slots."""

    rows: Cell
    num_experts: int
    top_k: int
    choices: Ints
    choice_stride: int
    weights: Floats
    weight_stride: int
    slots: Cell  # gets the number of slots, as `Rows`
    slot_rows: Ints
    slot_weights: Floats
    bands: Ints  # the number of bands, and then for each its expert, its first slot and its stop slot


class Convolve(NamedTuple):
    """A causal convolution of each channel by itself. Its state is the last `num_taps - 1` rows of its input."""

    batch: Cell
    state_offset: int
    source: Floats
    source_stride: int
    width: int
    num_taps: int
    weight: Floats  # [num_taps, width], for the oldest token first
    bias: Floats
    has_silu: int
    target: Floats
    target_stride: int


class Scan(NamedTuple):
    """Run a `Recurrence` over each span. Its state is `[num_heads, key_size, value_size]`."""

    batch: Cell
    state_offset: int
    query: Floats
    key: Floats
    value: Floats
    stride: int
    step: Floats
    strength: Floats  # given for the gated delta rule, and not for Mamba-2
    gate_stride: int
    num_heads: int
    num_key_heads: int
    key_size: int
    value_size: int
    decay_rate: Floats
    step_bias: Floats
    skip: Floats
    target: Floats
    target_stride: int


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


class AddToStreams(NamedTuple):
    """Add to `num_streams` residual streams, which lie side by side. `width` is that of one stream."""

    rows: Cell
    num_streams: int
    width: int
    streams: Floats
    stride: int
    source: Floats
    source_stride: int
    is_shared: int  # 1 if the source is one stream wide. It then goes to every stream, and is left as zeros.
    ending: int
    injection: Floats = None  # Each stream's part is multiplied by twice the sigmoid of its number here.
    injection_stride: int = 0


class MixStreams(NamedTuple):
    """The target is the mean over the streams of `source * sigmoid(gates)`."""

    rows: Cell
    num_streams: int
    width: int
    source: Floats
    source_stride: int
    gates: Floats
    gate_stride: int
    target: Floats
    target_stride: int


class MatchStreams(NamedTuple):
    """Each stream of the target is the value, gated by how well that stream's query matches its key."""

    rows: Cell
    num_streams: int
    width: int
    query: Floats
    query_stride: int
    key: Floats
    key_stride: int
    value: Floats
    value_stride: int
    target: Floats
    target_stride: int


class Pick(NamedTuple):
    """Draw a token for each row, as the reference `pick` does."""

    num_rows: int
    logits: Floats  # overwritten
    weights: Floats  # scratch of the same shape
    vocab_size: int  # a multiple of 16
    temperature: Floats
    top_k: Ints  # 0 cuts nothing
    top_p: Floats
    min_p: Floats
    keys: Ints  # [num_rows, 2]: the low half, then the high
    token_ids: Ints


Op = (
    LookUp
    | Normalize
    | Multiply
    | Gather
    | Project
    | Rotate
    | Write
    | Attend
    | Merge
    | Route
    | SortByExpert
    | Convolve
    | Scan
    | LayerNorm
    | Select
    | AttendSelected
    | AddToStreams
    | MixStreams
    | MatchStreams
    | Pick
)
KINDS = get_args(Op)

# In memory, a program is rows of int64. The first row holds the range of ops to run and the number of threads. Each
# later row is one op: two task counters on a cache line of their own, the op's index in KINDS, and its fields.
ROW_WORDS = 32
CLAIMED, DONE, KIND, FIELDS = 0, 1, 8, 9
