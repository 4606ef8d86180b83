"""What calibration hands to rounding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from quantizer.core.layers import Weight
from quantizer.numerics.hessian import Hessian
from quantizer.numerics.refit import Gap

#: What an algorithm takes of a layer's input: the mean and variance of each column, or their whole covariance.
Need = Literal["variance", "covariance"]


@dataclass(frozen=True)
class InputStatistics:
    """Of one input, for all the weights that multiply it."""

    corrects_bias: Mapping[Weight, bool]  # by each of those weights
    hessian: Hessian | None  # None if the samples did not reach it
    gaps: Mapping[Weight, Gap] = field(default_factory=dict)  # if the input was the quantized model's
