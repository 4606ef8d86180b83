"""Loading samples, for a model or for bare ports."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from quantizer.core.model import EntryPoint
from quantizer.data.generators.source import Drawn
from quantizer.data.options import SampleOptions
from quantizer.data.roles import Role
from quantizer.formats.opening import open_model
from quantizer.workloads.calls import Calls
from quantizer.workloads.registry import load_samples


class BarePorts(NamedTuple):
    entry_points: tuple
    name: str = "model"
    format: str = "none"
    layers: tuple = ()


def samples_for(data, inputs, **options):
    entry = EntryPoint(options.get("signature"), tuple(inputs), ())
    return load_samples(data, BarePorts((entry,)), SampleOptions(**options))


def load(data, model, **options):
    """For a real model, given as bytes."""
    return load_samples(data, open_model(model), SampleOptions(**options))


def stacked(samples, name="x"):
    return np.stack([sample.feeds[name] for sample in samples])


def paint(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels)).save(path)


def random_samples(inputs, count=16):
    """Floats from 0 to 1, and 0 or 1 for integers."""
    return Drawn([Role(port, "uniform") for port in inputs], None, Calls()).to_measure(count)
