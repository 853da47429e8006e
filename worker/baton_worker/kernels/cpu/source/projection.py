"""Linear layers."""

from baton_worker.kernels.cpu.ops import ADD, GATE, LANES, LookUp, Project, Rows
from baton_worker.kernels.cpu.source.language import (
    BUNDLE,
    Pointer,
    as_bfloats,
    as_operands,
    ceil_div,
    function,
    inline,
    is_given,
    reader,
    scratch,
    share,
)
from baton_worker.kernels.cpu.source.product import multiply
from baton_worker.kernels.cpu.source.vectors import load, sigmoid, store

# A block of the result, with its rows of the source, stays in the second-level cache while weights stream past.
_BLOCK_ROWS = 132
_BLOCK_STRIPS = 12
_BLOCK_STRIDE = (_BLOCK_STRIPS + 1) * LANES
_TASK_WORK = 1 << 23  # in multiplications, where reading one weight from memory counts as 8
_ALWAYS_NARROW = BUNDLE.kernels == "bfloat16"

_block = scratch(_BLOCK_ROWS * _BLOCK_STRIDE)
read_rows = reader(Rows)


@inline
def _unit(op: Project, num_bands: int, num_threads: int) -> int:
    """Strips are divided among tasks in whole units.

    A unit is as wide as a wide tile if there are enough strips. A gate's strip is never separated from its up strip.
    """
    return 4 if op.num_strips * num_bands >= 16 * num_threads else 2 if op.ending == GATE else 1


@function
def count_project(op: Project, num_threads: int) -> int:
    num_rows = read_rows(op.rows).num_rows
    work = (min(num_rows, _BLOCK_ROWS) + 8) * op.depth * op.num_strips * LANES
    rounds = min(ceil_div(work, _TASK_WORK * num_threads), ceil_div(op.num_strips, _BLOCK_STRIPS * num_threads))
    return ceil_div(num_rows, _BLOCK_ROWS) * rounds * num_threads


@function
def project(op: Project, task: int, num_tasks: int, num_threads: int) -> None:
    num_rows = read_rows(op.rows).num_rows
    num_bands = ceil_div(num_rows, _BLOCK_ROWS)
    band, column = divmod(task, num_tasks // num_bands)
    first_row, stop_row = share(num_rows, band, num_bands)
    unit = _unit(op, num_bands, num_threads)
    first_unit, stop_unit = share(ceil_div(op.num_strips, unit), column, num_tasks // num_bands)
    stop_strip = min(stop_unit * unit, op.num_strips)

    sums = _block()
    for strip in range(first_unit * unit, stop_strip, _BLOCK_STRIPS):
        num_strips = min(_BLOCK_STRIPS, stop_strip - strip)
        for start in range(0, op.depth, op.chunk):
            depth = min(op.chunk, op.depth - start)
            left = (op.source + (first_row * op.source_stride + start), op.source_stride)
            shape = (stop_row - first_row, num_strips, depth)
            here = strip_place(op, start, strip)
            after = (
                strip_place(op, start + depth, strip)
                if start + depth < op.depth
                else strip_place(op, 0, strip + num_strips)
            )
            if _ALWAYS_NARROW or op.narrow:
                pairs = as_bfloats(op.weight)
                multiply(left, (pairs + here, depth * LANES), (sums, _BLOCK_STRIDE), shape, start > 0, pairs + after)
            else:
                words = op.weight
                multiply(left, (words + here, depth * LANES), (sums, _BLOCK_STRIDE), shape, start > 0, words + after)
        for row in range(first_row, stop_row):
            _finish(op, sums + (row - first_row) * _BLOCK_STRIDE, row, strip * LANES, num_strips * LANES)


@inline
def strip_place(op: LookUp | Project, start: int, strip: int) -> int:
    """Where a strip begins in the chunk that begins at depth `start`."""
    return (start * op.num_strips + strip * min(op.chunk, op.depth - start)) * LANES


@inline
def _finish(op: Project, sums: Pointer, row: int, column: int, width: int) -> None:
    if is_given(op.bias):
        for at in range(0, width, LANES):
            store(sums + at, load(sums + at) + load(op.bias + (column + at)))
    if op.ending == GATE:
        gated = as_operands(op.target) + (row * op.target_stride + column // 2)
        for at in range(0, width // 2, LANES):
            gate = load(sums + 2 * at)
            store(
                gated + at, gate * sigmoid((gate * gate * op.cubic + op.linear) * gate) * load(sums + (2 * at + LANES))
            )
    else:
        target = op.target + (row * op.target_stride + column)
        for at in range(0, width, LANES):
            store(target + at, load(sums + at) + load(target + at) if op.ending == ADD else load(sums + at))
