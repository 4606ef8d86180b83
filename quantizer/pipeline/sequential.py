"""Calibrating each stage on what the quantized stages before it really give, so that it makes up for their error.

It costs about twice the time of calibrating on the float model. Only one stage is ever rewritten or loaded.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from quantizer.calibration.routes import Route
from quantizer.calibration.walk import CannotWalk, advance, excerpt_for
from quantizer.core.layers import Weight
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.scaling import Unencodable
from quantizer.pipeline.encoding.calibrated import SharedInput
from quantizer.pipeline.encoding.store import Store
from quantizer.pipeline.encoding.streaming import Form
from quantizer.pipeline.forms import weight_forms
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.rewriting import Built, preview
from quantizer.pipeline.stages import build


def applies(job: Job, choices: Choices) -> bool:
    """By default where it measures better: for convolutions and decoders under 8 bits."""
    calibrator = job.calibrator
    if not calibrator or job.recipe.statistics == "float":
        return False
    if _is_integer(choices):
        return bool(job.recipe.statistics) and not calibrator.samples.decoder and calibrator.route is not None
    is_for_all = job.recipe.statistics or calibrator.samples.decoder
    narrow = (w for w, form in weight_forms(job, choices).items() if form.bits < 8 and form.method == "calibrated")
    return any(is_for_all or weight.kernel_axes for weight in narrow) and calibrator.route is not None


def build_best(job: Job, choices: Choices) -> Built:
    return build_sequentially(job, choices) if applies(job, choices) else build(job, choices)


def _is_integer(choices: Choices) -> bool:
    return any(choice.encoding.is_full_integer for choice in choices.values())


def build_sequentially(job: Job, choices: Choices) -> Built:
    """Layers that a walk does not reach, such as those inside loops, get the float model's statistics."""
    assert job.calibrator and job.calibrator.route
    forms = weight_forms(job, choices)
    job.encoder.encode(task for task in forms.items() if task[1].method != "calibrated")
    places = {weight: place for place, weight in enumerate(forms)}
    store = Store([form.length(weight) * (form.method == "calibrated") for weight, form in forms.items()], spill=False)
    ready: dict[Weight, Encoded] = {}
    with suppress(CannotWalk):
        for weight, encoded in _walked(job, job.calibrator.route, choices, forms):
            store.writer(places[weight])(encoded.data[:])
            ready[weight] = replace(encoded, data=np.zeros(0, np.uint8))
    stored = store.finish()
    return build(job, choices, {weight: replace(x, data=stored[places[weight]]) for weight, x in ready.items()})


def _walked(job: Job, route: Route, choices: Choices, forms: Mapping[Weight, Form]) -> Iterator[tuple[Weight, Encoded]]:
    """A tied table is encoded last, for the head, so the blocks are calibrated on its float rows."""
    assert job.calibrator
    statistics = job.calibrator.stage_statistics(route)
    is_integer = _is_integer(choices)
    exact = noisy = route.start(job.reference)
    plain = (task for task in forms.items() if task[1].method != "calibrated" and task not in job.encoder.refused)
    waiting = {task[0]: job.encoder.encoded[task] for task in plain}
    with job.calibrator.walking() as runtime:
        for done, stage in enumerate(route.stages):
            job.progress("Calibrating block by block", done, len(route.stages))
            exact, noisy = stage.entered(exact), stage.entered(noisy)
            for group in statistics.groups(stage):
                weights = [
                    w for layer in group for w in layer.weights if w in forms and forms[w].method == "calibrated"
                ]
                shared = SharedInput(statistics.of(group, exact, noisy)) if weights else None
                for weight in weights:
                    assert shared
                    with suppress(Unencodable):  # `build` meets it again, and reports it
                        waiting[weight] = shared.encode(weight, forms[weight])
                        yield weight, waiting[weight]
                del shared  # its Hessian and factor must not wait beside the next
            part = excerpt_for(job.model, stage, exact[0])
            if is_integer:  # a tensor's scale depends on its neighbours, so the stage is cut from the whole
                quantized = excerpt_for(build(job, choices, waiting).model, stage, noisy[0])
            else:
                quantized = part and preview(part, job.target, choices, waiting, stage.layers)
            exact, noisy = advance(runtime, part, stage, exact), advance(runtime, quantized, stage, noisy)
            for layer in statistics.layers.intersection(() if is_integer else stage.layers):
                waiting.pop(layer.weights[0], None)
