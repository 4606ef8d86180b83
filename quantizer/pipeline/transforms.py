"""Which layers apply a fixed transform rather than trained weights, and how each stays precise."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer, Weight
from quantizer.numerics import transforms
from tflite_schema.pages import DeferredRelease, release

_BATCH = 1024  # probes, so that their spectra take little memory


def precise_choices(wanted: Mapping[Layer, Encoding]) -> dict[Layer, Choice]:
    """What the layers with a fixed transform get in place of integer weights.

    Full-integer layers are passed over: a float matrix cannot save a spectrum that is then squared in 8 bits.
    """
    layers = [
        layer
        for layer, encoding in wanted.items()
        if encoding.has_integer_weights and not encoding.is_full_integer and not layer.fixed and len(layer.weights) == 1
    ]
    kinds = _recognized(list(dict.fromkeys(layer.weights[0] for layer in layers)))
    return {layer: _precise(layer, wanted[layer], kind) for layer in layers if (kind := kinds.get(layer.weights[0]))}


def _precise(layer: Layer, wanted: Encoding, kind: str) -> Choice:
    if transforms.has_one_magnitude(layer.weights[0].load()):
        return Choice(
            replace(wanted, scheme="weight-only"), f"a fixed transform ({kind}), which the codes hold exactly"
        )
    return Choice(UNCHANGED, f"a fixed transform ({kind}), not trained weights")


def _recognized(weights: list[Weight]) -> dict[Weight, str | None]:
    kinds, pages = {}, DeferredRelease()
    for start in range(0, len(weights), _BATCH):
        batch, probes = weights[start : start + _BATCH], []
        for weight in batch:
            values = weight.load()
            probes.append(transforms.probe(values))
            pages.add(values)
        for weight, is_suspect in zip(batch, transforms.may_be_fixed(np.array(probes)), strict=True):
            if is_suspect:
                values = weight.load()
                kinds[weight] = transforms.recognize(values)
                release(values)
    return kinds
