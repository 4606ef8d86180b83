"""A built model's plan as a recipe that gives the same model again."""

from collections import defaultdict
from dataclasses import replace

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.core.plan import UNFUSING
from quantizer.pipeline.job import Job
from quantizer.pipeline.preparing import kept_layers
from quantizer.pipeline.rewriting import Built
from quantizer.recipe.rules import Recipe, Rule, Settings


def exact_recipe(job: Job, built: Built) -> Recipe:
    """One rule for each encoding, naming its layers."""
    names = defaultdict(list)
    for layer, choice in built.planned.items():
        # Naming a trained layer as unchanged would keep its codes from being stored.
        is_stored = choice.encoding == UNCHANGED and layer.name in job.prepared.qat_layers
        encoding, request = Encoding("weight-only") if is_stored else choice.encoding, job.requests[layer]
        names[encoding, request.rounding, request.rotation].append(layer.name)
    rules = []
    for (encoding, rounding, rotation), layers in names.items():
        settings = Settings(encoding.scheme)
        if encoding.has_integer_weights:
            settings = Settings(encoding.scheme, encoding.bits, encoding.granularity, encoding.block_size or None)
        if encoding != UNCHANGED or rounding != "auto":
            settings = replace(settings, rounding=rounding)
        rules.append(Rule(settings if rotation == "auto" else replace(settings, rotation=rotation), tuple(layers)))
    # These decide what is folded as the model is prepared.
    if kept := kept_layers(job.original, job.recipe) - {layer.name for layer in built.planned}:
        rules.append(Rule(Settings("unchanged"), tuple(sorted(kept))))
    granularity = job.recipe.settings.granularity if job.recipe.settings.granularity == "tensor" else None
    is_unfused = any(each.name == UNFUSING for each in built.passes)
    bits = job.recipe.settings.bits if is_unfused and job.recipe.settings.bits != 8 else None
    defaults = Settings(job.recipe.settings.scheme, bits, granularity=granularity, min_elements=0)
    statistics = "sequential" if built.is_sequential else "float"
    recipe = replace(job.recipe, equalize=job.is_equalized)
    return replace(recipe, settings=defaults, rules=tuple(rules), statistics=statistics)
