"""Arrays in, arrays out: scales, rounding and packing. Knows no model format."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
