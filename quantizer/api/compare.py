"""`quantizer.compare`."""

import math
from collections.abc import Sequence
from typing import get_args

from quantizer.core.errors import OptionError
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Engine
from quantizer.data.samples import Data, ImageOptions, load_samples, random_samples
from quantizer.formats.opening import ModelSource, entry_point, open_model
from quantizer.report.build import build_report
from quantizer.report.model import Report


def compare(
    float_model: ModelSource,
    quantized_model: ModelSource,
    *,
    data: Data | None = None,
    image_range: Sequence[float] | None = None,
    image_mean: float | Sequence[float] | None = None,
    image_std: float | Sequence[float] | None = None,
    signature: str | None = None,
    output_name: str | Sequence[str] | None = None,
    stateful: bool = False,
    engine: Engine = "reference",
    min_snr: float | None = None,
    progress: Progress | None = None,
) -> Report:
    """Measure how much a quantized model lost against its float original, and in which layers.

    Any tool may have quantized it. Without `data` the inputs are seeded random values, which only catch a broken
    file. With `min_snr`, `Report.passed` says whether it was reached; missing it raises nothing.
    """
    if engine not in get_args(Engine):
        raise OptionError(f"--engine is one of {', '.join(get_args(Engine))}, not {engine!r}")
    if min_snr is not None and not math.isfinite(min_snr):
        raise OptionError(f"--min-snr takes a number of decibels, such as 30, not {min_snr}")
    images = ImageOptions(image_range, image_mean, image_std)
    original, quantized = open_model(float_model), open_model(quantized_model)
    entry = entry_point(original, signature)
    if data is None:
        samples = random_samples(entry.inputs, stateful=stateful)
    else:
        samples = load_samples(data, entry.inputs, images, stateful=stateful, signature=entry.signature)
    return build_report(
        original,
        quantized,
        samples,
        signature=signature,
        output_name=output_name,
        engine=engine,
        min_snr=min_snr,
        progress=progress or silent,
    )
