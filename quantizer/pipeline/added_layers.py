"""The layers that equalization adds. No recipe or budget knows of them: each goes with the layer that it serves."""

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.graph.rescaling import UNSCALED
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices

_BESIDE_WEIGHTS = Choice(UNCHANGED, "equalizes a tensor that one scale cannot hold")


def with_added_layers(job: Job, choices: Choices) -> Choices:
    if not job.added:
        return choices
    layers, found, served = job.model.layers, dict(choices), dict[str, Choice]()
    for layer in reversed(layers):
        if layer not in job.added:
            choice = _BESIDE_WEIGHTS if layer.weights else choices.get(layer, Choice(UNCHANGED))
        else:
            choice = _BESIDE_WEIGHTS if layer.name.endswith(UNSCALED) else served[layer.outputs[0]]
            is_integer = choice.encoding.is_full_integer
            wanted = Encoding(choice.encoding.scheme)
            found[layer] = (
                job.model.choose(layer, wanted, job.target) if is_integer else Choice(UNCHANGED, choice.reason)
            )
        served |= dict.fromkeys(layer.inputs, choice)
    return {layer: found[layer] for layer in layers if layer in found}
