"""What one run may use. A model that wants more gets a ModelError, before the memory is taken."""

import math
from collections.abc import Iterable

from quantizer.core.errors import ModelError

TENSOR_ELEMENTS = 2**29  # in one computed tensor, or one kernel's scratch array
LIVE_BYTES = 8 * 2**30  # of the computed tensors that are alive at once, and again of the state
KEPT_CONSTANT_BYTES = 2 * 2**30  # past this, constants are decoded at each use instead of once
WINDOW_ELEMENTS = 2**20  # in the window of a pool
WHILE_ITERATIONS = 100_000  # of all loops together
SUBGRAPH_CALLS = 500_000
NESTING = 32


def checked(shape: Iterable[int]) -> tuple[int, ...]:
    """The shape of an array that is about to be made, once it is known to be within the limit."""
    lengths = tuple(map(int, shape))
    if lengths and min(lengths) < 0:
        raise ModelError(f"the shape {list(lengths)} has a negative length")
    if (math.prod(lengths) or math.prod(filter(None, lengths))) > TENSOR_ELEMENTS:
        raise ModelError(f"the shape {list(lengths)} is past the interpreter's limit of {TENSOR_ELEMENTS:,} elements")
    return lengths
