"""The stage before planning: float passes that need no data, and that give more layers weights to quantize."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from quantizer.core.encoding import UNCHANGED
from quantizer.core.graph import Factors, Preparing
from quantizer.core.model import Model, Prepared
from quantizer.core.plan import AFFINE, UNFUSING
from quantizer.graph.preparing import prepare_model
from quantizer.numerics import Array
from quantizer.pipeline.encoding.store import MEMORY_BYTES, Store
from quantizer.recipe.matching import match_rules
from quantizer.recipe.rules import Recipe
from quantizer.runtimes.engines import Runtime

#: With fewer weights, quantizing a product's input took as long as the integer kernel saved, and cost 2 dB.
_FEWEST_UNFUSED = 1 << 18


def prepare(model: Model, recipe: Recipe, has_gelu: bool = True) -> Prepared:
    preparing = Preparing(
        kept_layers(model, recipe), _factors(recipe), _evaluate, _set_aside, _fewest_unfused(recipe), not has_gelu
    )
    return prepare_model(model, preparing)


def prepared_like(model: Model, quantized: Model) -> Model:
    """The float model with the layers folded that the quantized one lacks, and rescaled as that was, so that
    their weights can be compared."""
    from quantizer.evaluation.matching import surviving_layers
    from quantizer.graph.rescaling.edits import rescaled_like

    lacks_gelu = all(layer.operator != "GELU" for layer in quantized.layers)
    preparing = Preparing((), "any", _evaluate, _set_aside, lacks_gelu=lacks_gelu)
    prepared = prepare_model(model, preparing)
    if prepared.model is not model:
        added = {layer.name for layer in quantized.layers} - {layer.name for layer in model.layers}
        kept = surviving_layers(model, quantized) | added
        if any(not kept.isdisjoint(each.layers) for each in prepared.passes if each.name in (AFFINE, UNFUSING)):
            prepared = prepare_model(model, replace(preparing, kept=kept))
    return rescaled_like(prepared.model, quantized)


def kept_layers(model: Model, recipe: Recipe) -> set[str]:
    """Those that the user asked to leave alone, or whose input the recipe gives a range."""
    # Some names exist only once the model is prepared, so a rule that matches nothing is reported later.
    rules = match_rules([replace(rule, may_miss=True) for rule in recipe.rules if rule.regex is None], model.layers)
    kept = {layer.name for layer, rule in rules.items() if rule.settings.over(recipe.settings).encoding() == UNCHANGED}
    return kept | {layer.name for layer in model.layers if not recipe.ranges.keys().isdisjoint(layer.inputs)}


def _factors(recipe: Recipe) -> Factors:
    """Where activations stay float, one factor for all channels gains nothing, and unequal ones would spoil weights
    that share one scale."""
    encoding = recipe.settings.encoding()
    return "any" if encoding.is_full_integer else "none" if encoding.granularity == "tensor" else "varying"


def _fewest_unfused(recipe: Recipe) -> float:
    """Narrow weights need calibration, and full-integer layers their standard form. Hybrid ones only want speed."""
    encoding = recipe.settings.encoding()
    if not encoding.has_integer_weights:
        return math.inf
    return 0 if encoding.is_full_integer or encoding.bits < 8 or recipe.settings.scheme == "hybrid" else _FEWEST_UNFUSED


def _evaluate(model: Model) -> list[Array]:
    with Runtime().load(model) as executor:
        return list(executor[None].run({}).values())


def _set_aside(arrays: Iterable[Array]) -> list[Array]:
    done, waiting, size = list[Array](), list[Array](), 0
    for array in arrays:
        waiting.append(np.asarray(array, order="C"))
        size += array.nbytes
        if size > MEMORY_BYTES:
            store = Store([each.nbytes for each in waiting], spill=True)
            for index, each in enumerate(waiting):
                store.writer(index)(each.reshape(-1).view(np.uint8))
            done += [data.view(x.dtype).reshape(x.shape) for data, x in zip(store.finish(), waiting, strict=True)]
            waiting, size = [], 0
    return done + waiting
