"""Calibrating each block on what the quantized blocks before it really give, so that it makes up for their error.

It costs about twice the time of calibrating on the float model. Only one block is ever rewritten or loaded.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from quantizer.core.layers import Weight
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.scaling import Unencodable
from quantizer.pipeline.encoding.store import Store
from quantizer.pipeline.encoding.streaming import Form
from quantizer.pipeline.forms import weight_forms
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.rewriting import Built, preview
from quantizer.pipeline.stages import build

if TYPE_CHECKING:
    from quantizer.calibration.calibrator import Calibrator


def applies(job: Job, choices: Choices) -> bool:
    """By default it does where it measures better: for convolutions and decoders under 8 bits."""
    return bool(_sequential_calibrators(job, choices))


def build_sequentially(job: Job, choices: Choices) -> Built:
    """Layers that no block holds, such as those inside loops, get the float model's statistics."""
    forms = weight_forms(job, choices)
    job.encode(task for task in forms.items() if task[1].method != "calibrated")
    places = {weight: place for place, weight in enumerate(forms)}
    store = Store([form.length(weight) * (form.method == "calibrated") for weight, form in forms.items()], spill=False)
    ready: dict[Weight, Encoded] = {}
    for calibrator in _sequential_calibrators(job, choices):
        for weight, encoded in _by_block(job, calibrator, choices, forms):
            store.writer(places[weight])(encoded.data[:])
            ready[weight] = replace(encoded, data=np.zeros(0, np.uint8))
    stored = store.finish()
    return build(job, choices, {weight: replace(x, data=stored[places[weight]]) for weight, x in ready.items()})


def _sequential_calibrators(job: Job, choices: Choices) -> list[Calibrator]:
    asked, fitting = job.recipe.statistics, list(filter(job.fits_to, job.calibrators))
    if asked == "float" or not fitting:
        return []
    if _is_integer(choices):
        return [each for each in fitting if asked and not each.samples.workload.logits and each.blocks]
    narrow = [w for w, form in weight_forms(job, choices).items() if form.bits < 8 and form.method == "calibrated"]
    return [
        each
        for each in fitting
        if any(asked or each.samples.workload.logits or w.kernel_axes for w in narrow if w in each.operands)
        and each.blocks
    ]


def _is_integer(choices: Choices) -> bool:
    return any(choice.encoding.is_full_integer for choice in choices.values())


def _by_block(
    job: Job, calibrator: Calibrator, choices: Choices, forms: Mapping[Weight, Form]
) -> Iterator[tuple[Weight, Encoded]]:
    """A tied table is encoded last, for the head, so the blocks are calibrated on its float rows."""
    from quantizer.calibration.sweep import Track
    from quantizer.pipeline.encoding.calibrated import SharedInput

    assert calibrator.blocks
    statistics, is_integer = calibrator.block_statistics(calibrator.blocks), _is_integer(choices)
    plain = (task for task in forms.items() if task[1].method != "calibrated" and task not in job.encoder.refused)
    waiting = {task[0]: job.encoder.encoded[task] for task in plain}
    with calibrator.sweeping(calibrator.blocks) as sweep:
        sweep.tracks.append(noisy := Track(sweep.exact.before))
        for block in sweep.blocks(job.progress, "Calibrating block by block"):
            for group in statistics.groups(block):
                weights = [w for x in group for w in x.weights if w in forms and forms[w].method == "calibrated"]
                shared = SharedInput(statistics.of(group, sweep.exact.before, noisy.before)) if weights else None
                for weight in weights:
                    assert shared
                    with suppress(Unencodable):  # `build` meets it again, and reports it
                        waiting[weight] = shared.encode(weight, forms[weight])
                        yield weight, waiting[weight]
                del shared  # its Hessian and factor must not wait beside the next
            part = sweep.part(block)
            if is_integer:  # a tensor's scale depends on its neighbours, so the block is cut from the whole
                quantized = sweep.part(block, build(job, choices, waiting).model)
            else:
                quantized = part and preview(part, job.target, choices, waiting, block.layers)
            sweep.exact.after = sweep.through(part, block, sweep.exact.before)
            noisy.after = sweep.through(quantized, block, noisy.before)
            for layer in statistics.layers.intersection(() if is_integer else block.layers):
                waiting.pop(layer.weights[0], None)
