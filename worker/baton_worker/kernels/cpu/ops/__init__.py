"""The ops that a program is made of. Python and the compiled kernels share these definitions.

Every field takes eight bytes. For a pointer field, Python gives a tensor, an array or None, and the kernel gets its
address.
"""

from typing import get_args

from baton_worker.kernels.cpu.ops.attention import (
    MAX_HEAD_SIZE,
    Attend,
    AttendSelected,
    AttentionBatch,
    Merge,
    Select,
    Write,
)
from baton_worker.kernels.cpu.ops.fields import ADD, GATE, LANES, STORE, Rows
from baton_worker.kernels.cpu.ops.projection import BAND_ROWS, LookUp, Project
from baton_worker.kernels.cpu.ops.recurrence import MAX_STATE_SIZE, Convolve, Scan, StateBatch
from baton_worker.kernels.cpu.ops.routing import MAX_EXPERTS, Route, SortByExpert
from baton_worker.kernels.cpu.ops.rowwise import AS_IS, SIGMOID, SILU, Gather, LayerNorm, Multiply, Normalize, Rotate
from baton_worker.kernels.cpu.ops.sampling import Pick
from baton_worker.kernels.cpu.ops.streams import AddToStreams, MatchStreams, MixStreams

__all__ = [
    "ADD",
    "AS_IS",
    "BAND_ROWS",
    "CLAIMED",
    "DONE",
    "FIELDS",
    "GATE",
    "KIND",
    "KINDS",
    "LANES",
    "MAX_EXPERTS",
    "MAX_HEAD_SIZE",
    "MAX_STATE_SIZE",
    "ROW_WORDS",
    "SIGMOID",
    "SILU",
    "STORE",
    "AddToStreams",
    "Attend",
    "AttendSelected",
    "AttentionBatch",
    "Convolve",
    "Gather",
    "LayerNorm",
    "LookUp",
    "MatchStreams",
    "Merge",
    "MixStreams",
    "Multiply",
    "Normalize",
    "Op",
    "Pick",
    "Project",
    "Rotate",
    "Route",
    "Rows",
    "Scan",
    "Select",
    "SortByExpert",
    "StateBatch",
    "Write",
]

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
