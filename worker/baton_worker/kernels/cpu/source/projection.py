"""Linear layers, and stacks of them for heads and for experts."""

from baton_worker.kernels.cpu.ops import ADD, BAND_ROWS, GATE, LANES, LookUp, Project, Rows
from baton_worker.kernels.cpu.source.language.scalars import (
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
from baton_worker.kernels.cpu.source.language.vectors import load, maximum, minimum, sigmoid, store
from baton_worker.kernels.cpu.source.product import multiply

# A block of the result, with its rows of the source, stays in the second-level cache while weights stream past.
_BLOCK_STRIPS = 12
_BLOCK_STRIDE = (_BLOCK_STRIPS + 1) * LANES
_TASK_WORK = 1 << 23  # in multiplications, where reading one weight from memory counts as 8
_ALWAYS_NARROW = BUNDLE.kernels == "bfloat16"

_block = scratch(BAND_ROWS * _BLOCK_STRIDE)
read_rows = reader(Rows)


# The rows that one matrix of the stack multiplies in one pass: the matrix's index, the first row and the stop row.
Band = tuple[int, int, int]


@inline
def _num_bands(op: Project) -> int:
    return op.bands[0] if is_given(op.bands) else ceil_div(read_rows(op.rows).num_rows, BAND_ROWS) * op.num_heads


@inline
def _band(op: Project, index: int, num_bands: int) -> Band:
    if is_given(op.bands):
        fields = op.bands + (1 + 3 * index)
        return fields[0] + 0, fields[1] + 0, fields[2] + 0
    head, part = divmod(index, num_bands // op.num_heads)
    first_row, stop_row = share(read_rows(op.rows).num_rows, part, num_bands // op.num_heads)
    return head, first_row, stop_row


@inline
def _unit(op: Project, num_shares: int, num_threads: int) -> int:
    """How many strips a task takes at least: a wide tile's if there are plenty, and always a gate with its up."""
    return 4 if op.num_strips * num_shares >= 16 * num_threads else 2 if op.ending == GATE else 1


@function
def count_project(op: Project, num_threads: int) -> int:
    num_bands = _num_bands(op)
    if is_given(op.slot_rows):
        return 2 * num_threads if num_bands else 0
    num_rows = read_rows(op.rows).num_rows
    num_rows = ceil_div(num_rows, max(num_bands, 1)) if is_given(op.bands) else min(num_rows, BAND_ROWS)
    work = (num_rows + 8) * op.depth * op.num_strips * LANES
    rounds = min(ceil_div(work, _TASK_WORK * num_threads), ceil_div(op.num_strips, _BLOCK_STRIPS * num_threads))
    return num_bands * rounds * num_threads


@function
def project(op: Project, task: int, num_tasks: int, num_threads: int) -> None:
    """A task takes some columns of one band.

    Where experts add to their tokens' rows, it takes those columns of all bands, so that no two tasks write one number.
    """
    num_bands = _num_bands(op)
    num_shares = 1 if is_given(op.slot_rows) else num_bands
    band_share, column_share = divmod(task, num_tasks // num_shares)
    first_band, stop_band = share(num_bands, band_share, num_shares)
    unit = _unit(op, num_shares, num_threads)
    first_unit, stop_unit = share(ceil_div(op.num_strips, unit), column_share, num_tasks // num_shares)
    first_strip, stop_strip = first_unit * unit, min(stop_unit * unit, op.num_strips)

    for index in range(first_band, stop_band):
        band = _band(op, index, num_bands)
        for strip in range(first_strip, stop_strip, _BLOCK_STRIPS):
            num_strips = min(_BLOCK_STRIPS, stop_strip - strip)
            following = _matrix_place(op, band[0]) + strip_place(op, 0, strip + num_strips)
            if strip + num_strips == stop_strip and index + 1 < stop_band:
                following = _matrix_place(op, _band(op, index + 1, num_bands)[0]) + strip_place(op, 0, first_strip)
            _project_block(op, band, strip, num_strips, following)


@inline
def _project_block(op: Project, band: Band, strip: int, num_strips: int, following: int) -> None:
    """`following` is the place of the weights that this thread will read next."""
    matrix, first_row, stop_row = band
    source = op.source + (first_row * op.source_stride + matrix * op.head_stride)
    base, sums = _matrix_place(op, matrix), _block()
    for start in range(0, op.depth, op.chunk):
        depth = min(op.chunk, op.depth - start)
        left, shape = (source + start, op.source_stride), (stop_row - first_row, num_strips, depth)
        here = base + strip_place(op, start, strip)
        after = base + strip_place(op, start + depth, strip) if start + depth < op.depth else following
        if _ALWAYS_NARROW or op.narrow:
            pairs = as_bfloats(op.weight)
            multiply(left, (pairs + here, depth * LANES), (sums, _BLOCK_STRIDE), shape, start > 0, pairs + after)
        else:
            words = op.weight
            multiply(left, (words + here, depth * LANES), (sums, _BLOCK_STRIDE), shape, start > 0, words + after)
    for row in range(first_row, stop_row):
        _finish(op, sums + (row - first_row) * _BLOCK_STRIDE, matrix, row, strip * LANES, num_strips * LANES)


@inline
def _matrix_place(op: Project, matrix: int) -> int:
    return matrix * op.depth * op.num_strips * LANES


@inline
def strip_place(op: LookUp | Project, start: int, strip: int) -> int:
    """Where a strip begins in the chunk that begins at depth `start`."""
    return (start * op.num_strips + strip * min(op.chunk, op.depth - start)) * LANES


@inline
def _finish(op: Project, sums: Pointer, matrix: int, row: int, column: int, width: int) -> None:
    stacked_column = matrix * op.num_strips * LANES + column
    if is_given(op.bias):
        for at in range(0, width, LANES):
            store(sums + at, load(sums + at) + load(op.bias + (stacked_column + at)))
    if op.ending == GATE:
        gated = as_operands(op.target) + (row * op.target_stride + column // 2)
        for at in range(0, width // 2, LANES):
            gate = minimum(load(sums + 2 * at), op.limit)
            up = maximum(minimum(load(sums + (2 * at + LANES)), op.limit), -op.limit) + op.up_offset
            store(gated + at, gate * sigmoid((gate * gate * op.cubic + op.linear) * gate) * up)
    elif is_given(op.slot_rows):
        target = op.target + (op.slot_rows[row] * op.target_stride + column)
        weight = op.slot_weights[row] if is_given(op.slot_weights) else 1.0
        for at in range(0, width, LANES):
            store(target + at, load(sums + at) * weight + load(target + at))
    else:
        target = op.target + (row * op.target_stride + (column if is_given(op.bands) else stacked_column))
        for at in range(0, width, LANES):
            store(target + at, load(sums + at) + load(target + at) if op.ending == ADD else load(sums + at))
