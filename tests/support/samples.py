"""Loading samples for bare ports, with no model file."""

from types import SimpleNamespace

from quantizer.core.model import EntryPoint
from quantizer.data.loading import load_samples
from quantizer.data.options import SampleOptions


def samples_for(data, inputs, **options):
    entry = EntryPoint(options.get("signature"), tuple(inputs), ())
    return load_samples(
        data, SimpleNamespace(name="model", format="none", entry_points=[entry]), SampleOptions(**options)
    )
