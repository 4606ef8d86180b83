"""A built model's plan as a recipe that gives the same model again."""

from collections import defaultdict
from dataclasses import replace

from quantizer.core.encoding import UNCHANGED
from quantizer.pipeline.job import Job
from quantizer.pipeline.rewriting import Built
from quantizer.recipe.rules import Recipe, Rule, Settings


def exact_recipe(job: Job, built: Built) -> Recipe:
    """One rule for each encoding, naming its layers."""
    names = defaultdict(list)
    for layer, choice in built.planned.items():
        names[choice.encoding, job.requests[layer].rounding].append(layer.name)
    rules = []
    for (encoding, rounding), layers in names.items():
        settings = Settings(encoding.scheme)
        if encoding.has_integer_weights:
            settings = Settings(encoding.scheme, encoding.bits, encoding.granularity, encoding.block_size or None)
        if encoding != UNCHANGED or rounding != "auto":
            settings = replace(settings, rounding=rounding)
        rules.append(Rule(settings, tuple(layers)))
    defaults = Settings(job.recipe.settings.scheme, min_elements=0)
    statistics = "sequential" if built.is_sequential else "float"
    return replace(job.recipe, settings=defaults, rules=tuple(rules), statistics=statistics)
