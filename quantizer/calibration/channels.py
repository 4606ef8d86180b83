"""The values that each channel of a model's activations takes on the calibration samples."""

from collections import defaultdict

import numpy as np

from quantizer.core.flow import Flow
from quantizer.core.progress import Progress
from quantizer.core.runner import Executor
from quantizer.data.samples import Samples
from quantizer.numerics import Array
from quantizer.numerics.channels import ChannelObserver, Channels


def collect_channels(executor: Executor, samples: Samples, flow: Flow, progress: Progress) -> dict[str, Channels]:
    """By label. A tensor has no entry if no sample reaches it, or if it is not finite or has other channels than the
    model states."""
    observers, misshapen = defaultdict[str, ChannelObserver](ChannelObserver), set[str]()

    def on_tap(label: str, values: Array) -> None:
        is_real = values.dtype == np.float32 and values.ndim == len(flow.shapes[label])
        if not is_real or values.shape[flow.axis] != flow.channels(label):
            misshapen.add(label)
        elif values.size:
            observers[label].add(values, flow.axis)

    with np.errstate(all="ignore"):
        for _ in samples.run(executor, progress, "Measuring channels", flow.shapes.keys(), on_tap):
            pass
        found = {label: observer.finish() for label, observer in observers.items() if label not in misshapen}
    executor.reset()
    return {label: channels for label, channels in found.items() if np.isfinite(channels.variance).all()}
