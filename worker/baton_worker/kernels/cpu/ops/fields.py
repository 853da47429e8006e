"""The types of the ops' fields, and the values that several sorts of op take."""

from typing import Annotated, Any, NamedTuple

LANES = 16

Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int32"]
Operands = Annotated[Any, "operand"]  # the left side of a product: float32, or bfloat16 if the bundle says so
Pages = Annotated[Any, "page"]  # keys and values, in the model's dtype
Cell = Annotated[Any, "cell"]  # holds a tuple that changes between runs of one program

# The values of `ending`: an op overwrites its target, adds to it, or applies an MLP's gate and stores the result.
STORE, ADD, GATE = range(3)


class Rows(NamedTuple):
    num_rows: int
