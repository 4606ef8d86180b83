"""Which way of doing without samples suits a model."""

from quantizer.api.without_data import WithoutData
from quantizer.core.model import EntryPoint, Model
from quantizer.core.progress import Progress
from quantizer.data.options import SampleOptions
from quantizer.formats.opening import members_of


def without_data(model: Model, entry: EntryPoint, options: SampleOptions, progress: Progress) -> WithoutData:
    if not members_of(model):
        return WithoutData(model, entry, options, progress)
    from quantizer.api.bundles import BundleWithoutData

    return BundleWithoutData(model, entry, options, progress)
