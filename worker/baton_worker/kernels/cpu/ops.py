"""The ops that a program is made of. Python and the compiled kernels share these definitions.

Every field takes eight bytes. For a pointer field, Python gives a tensor, an array or None, and the kernel gets its
address.

The right-hand matrix of a product is stored in *strips* of 16 columns. A strip is `[depth, 16]` in float32 and `[depth
/ 2, 16, 2]` in bfloat16, where the depth is the dimension that the product sums over. In both cases, one step along a
strip is one vector of 16 four-byte words.
"""

from typing import Annotated, Any, NamedTuple

LANES = 16
MAX_HEAD_SIZE = 512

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
    num_tiles: int
    tiles: Ints  # [num_tiles, 4]: first and stop entry, first and stop key
    num_entries: int
    entries: Ints  # [num_entries]: the token
    num_queries: int
    query_offsets: Ints  # [num_queries + 1]: where each query's run in `query_entries` begins
    query_entries: Ints
    partials: Floats  # [num_kv_heads, num_entries, group_size, head_size + 16]: weighted values, top score, weight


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
    """A linear layer. With GATE, the strips alternate between gate and up, and the target has the type `Operands`."""

    rows: Cell
    weight: Floats  # this and the next four as in `LookUp`
    narrow: int
    depth: int
    chunk: int
    num_strips: int
    source: Operands
    source_stride: int
    bias: Floats
    ending: int
    linear: float  # the result is `up * gate * sigmoid(linear * gate + cubic * gate**3)`
    cubic: float
    target: Floats
    target_stride: int


class Normalize(NamedTuple):
    """An RMS norm. With STORE, the target has the type `Operands`."""

    rows: Cell
    source: Floats
    source_stride: int
    width: int
    weight: Floats
    epsilon: float
    ending: int
    target: Floats
    target_stride: int


class Rotate(NamedTuple):
    """Apply rotary embedding to the query and key heads in place, after an RMS norm if a weight is given."""

    rows: Cell
    heads: Floats
    stride: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    query_weight: Floats
    key_weight: Floats
    epsilon: float
    angles: Floats  # [num_rows, 2, rotary_size]: cosines, then sines
    rotary_size: int


class Write(NamedTuple):
    """Store keys and values. A page's keys are strips of tokens, and its values are strips of dimensions."""

    batch: Cell
    pages: Pages
    page_stride: int
    num_kv_heads: int
    block_size: int
    head_size: int
    key: Floats
    value: Floats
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


class Merge(NamedTuple):
    """Join each query's partials into its output."""

    batch: Cell
    num_kv_heads: int
    head_size: int
    group_size: int
    scale: float
    sinks: Floats
    target: Operands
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


Op = LookUp | Normalize | Project | Rotate | Write | Attend | Merge | Pick
KINDS = (LookUp, Normalize, Project, Rotate, Write, Attend, Merge, Pick)

# In memory, a program is rows of int64. The first row holds the range of ops to run and the number of threads. Each
# later row is one op: two task counters on a cache line of their own, the op's index in KINDS, and its fields.
ROW_WORDS = 24
CLAIMED, DONE, KIND, FIELDS = 0, 1, 8, 9
