"""Integer arithmetic that Python has no operator for."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Integers = TypeVar("Integers", int, "NDArray[np.int32]")


def ceil_div(dividend: Integers, divisor: int) -> Integers:
    """The quotient, rounded up: for example, the number of blocks that some tokens take."""
    return -(-dividend // divisor)
