"""Integer arithmetic that Python has no operator for."""


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up: for example, the number of blocks that some tokens take."""
    return -(-dividend // divisor)
