"""The matrix product that linear layers and both products of attention use."""

from baton_worker.kernels.cpu.ops import LANES
from baton_worker.kernels.cpu.source.language.scalars import (
    BUNDLE,
    Pointer,
    as_words,
    ceil_div,
    forget_loads,
    function,
    inline,
    per_word,
    prefetch,
    scratch,
)
from baton_worker.kernels.cpu.source.language.vectors import dot_pairs, evens, load, odds, spread, store

# A tile's sums fill three quarters of the registers. A tile with few rows is made wider, so that it still has enough
# independent sums to keep the processor busy.
TILE_ROWS = 6
_THREE_ROW_STRIPS = 1 if BUNDLE.target.has("neon") else 2  # NEON has no room for a second
_STRIPS_BY_ROWS = (0, 4, 4, 4, 4, 4, 4) if BUNDLE.target.wide else (0, 4, 2, _THREE_ROW_STRIPS, 1, 1, 1)
_registers = scratch(TILE_ROWS * 4 * LANES)

Strided = tuple[Pointer, int]


@function
def multiply(
    left: Strided, right: Strided, result: Strided, shape: tuple[int, int, int], add: bool, following: Pointer
) -> None:
    """`result = left @ right`, or `+=`. The strides are from row to row, but from strip to strip for `right`.

    `shape` is rows, strips and depth. `following` is the caller's next `right`, which is prefetched.
    """
    num_rows, num_strips, depth = shape
    strips, strip_stride = as_words(right[0]), right[1] // per_word(right[0])
    num_steps = depth // per_word(right[0])
    num_tiles = ceil_div(num_rows, TILE_ROWS)
    tile_rows = ceil_div(num_rows, num_tiles)
    num_tall_tiles = num_rows - (tile_rows - 1) * num_tiles  # the others have a row less
    widest = _STRIPS_BY_ROWS[tile_rows]
    pace = ceil_div(LANES, num_tiles)

    strip = 0
    while strip < num_strips:
        width = widest if strip + widest <= num_strips else 1
        # Each tile of these strips prefetches a part of the next strips, so that memory reads overlap with arithmetic.
        ahead = strips + (strip + width) * strip_stride if strip + width < num_strips else as_words(following)
        row = 0
        for tile in range(num_tiles):
            height = tile_rows if tile < num_tall_tiles else tile_rows - 1
            job = (
                (left[0] + row * left[1], left[1]),
                (right[0] + strip * right[1], right[1]),
                (result[0] + (row * result[1] + strip * LANES), result[1]),
                (ahead + tile * num_steps * pace, pace),
                num_steps,
                add,
            )
            _any_tile(height, width, job)
            row += height
        strip += width


Job = tuple[Strided, Strided, Strided, Strided, int, bool]


@inline
def _any_tile(height: int, width: int, job: Job) -> None:
    """Dispatch on the tile's shape, so that each branch is compiled with the shape as a constant."""
    if height == 6:
        _tile_of_height(6, width, job)
    elif height == 5:
        _tile_of_height(5, width, job)
    elif height == 4:
        _tile_of_height(4, width, job)
    elif height == 3:
        _tile_of_height(3, width, job)
    elif height == 2:
        _tile_of_height(2, width, job)
    else:
        _tile_of_height(1, width, job)


@inline
def _tile_of_height(height: int, width: int, job: Job) -> None:
    if width > 1 and _STRIPS_BY_ROWS[height] > 1:
        _tile(height, _STRIPS_BY_ROWS[height], job)
    else:
        _tile(height, 1, job)


@inline
def _tile(height: int, width: int, job: Job) -> None:
    (left, left_stride), (right, right_stride), (result, result_stride), (ahead, pace), num_steps, add = job
    rows, row_stride = as_words(left), left_stride // per_word(left)
    strips, strip_stride = as_words(right), right_stride // per_word(right)
    widens = per_word(right) > per_word(left)  # then each step is taken in two halves
    num_halves = 2 if widens else 1

    sums = _registers()
    for index in range(height * width):
        store(sums + index * LANES, spread(0.0))
    for step in range(num_steps):
        for strip in range(width):
            prefetch(ahead + (strip * strip_stride + step * pace))
        for half in range(num_halves):
            for row in range(height):
                factor = spread(rows[row * row_stride + step * num_halves + half])
                for strip in range(width):
                    column = load(strips + (strip * strip_stride + step * LANES))
                    place = sums + (row * width + strip) * LANES
                    if widens:
                        store(place, factor * (odds(column) if half else evens(column)) + load(place))
                    elif per_word(left) == 2:
                        store(place, dot_pairs(load(place), factor, column))
                    else:
                        store(place, factor * column + load(place))
            if widens:
                forget_loads()  # there is no register to keep the pairs in for their second half
    for row in range(height):
        for strip in range(width):
            place = result + (row * result_stride + strip * LANES)
            value = load(sums + (row * width + strip) * LANES)
            store(place, value + load(place) if add else value)
