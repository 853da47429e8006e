"""The ops that a program is made of, as both Python and the compiled kernels see them.

Every field takes eight bytes. Python gives a pointer as a tensor, an array or None, and a kernel gets its address.

The right side of a product is stored in *strips* of 16 columns, each `[depth, 16]` float32 or `[depth / 2, 16, 2]`
bfloat16. Either way, one step along a strip is one vector of 16 words.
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
    """A step's attention, cut into tiles. An entry is one query token of one tile."""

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


STORE, ADD, GATE = range(3)  # how an op's result enters its target


class LookUp(NamedTuple):
    """Columns of a weight, scaled, as rows."""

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
    """A linear layer. With GATE, strips alternate between gate and up, and the target takes operands."""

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
    """RMS norm. With STORE, the target takes operands."""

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
    """In place, for each query head and then each key head: an RMS norm if it has a weight, and rotary embedding."""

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
    """Fill the batch's partials."""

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

# A program is rows of int64. The first has the range of ops to run and the number of threads. Each other has two
# counters on a cache line of their own, then the op's index in KINDS, then its fields.
ROW_WORDS = 24
CLAIMED, DONE, KIND, FIELDS = 0, 1, 8, 9
