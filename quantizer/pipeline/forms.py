"""How each weight of a plan is to be stored and rounded."""

from dataclasses import replace

from quantizer.algorithms.rotation import asked_group, worthwhile_group
from quantizer.core.encoding import FLOAT16, UNCHANGED, Encoding
from quantizer.core.layers import Layer, Weight
from quantizer.numerics.encoded import Method
from quantizer.pipeline.encoding.streaming import Form
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices

Readers = list[tuple[Layer, Encoding]]


def weight_forms(job: Job, choices: Choices) -> dict[Weight, Form]:
    """A shared weight is rounded as its first layer asks."""
    readers: dict[Weight, Readers] = {}
    for layer, choice in choices.items():
        for weight in layer.weights if choice.encoding != UNCHANGED else ():
            readers.setdefault(weight, []).append((layer, choice.encoding))
    forms = {weight: _form(job, weight, own) for weight, own in readers.items()}
    for weight, own in readers.items():
        for layer, encoding in own:
            for use in (use for use in layer.uses if use.weight is weight):
                if axes := job.target.paired_axes(layer, use, encoding):
                    forms[weight] = replace(forms[weight], paired_axes=axes)
            if job.target.truncates_scales(layer, encoding):
                forms[weight] = replace(forms[weight], has_bfloat16_scales=True)
    return forms


def _form(job: Job, weight: Weight, readers: Readers) -> Form:
    request, encoding = job.requests[readers[0][0]], readers[-1][1]
    if encoding == FLOAT16:
        return Form(16)
    is_coarse, method, calibrator = encoding.codec.is_coarse, request.rounding, job.calibrator_of(weight)
    if method in ("auto", "calibrated"):
        # At 8 bits, balancing gains nothing on dense layers and tables, which are most of a large model.
        without_data: Method = "balanced" if weight.kernel_axes or is_coarse else "nearest"
        method = "calibrated" if calibrator and job.fits_to(calibrator) else without_data
    form = Form(encoding.bits, encoding.granularity, encoding.block_size, method)
    if not _may_change_basis(weight, readers):
        return form
    operands = [layer.operand for layer, _ in readers if layer.operand]
    rotates = all(operand.rotates_input for operand in operands)
    if job.target.has_float16 and request.rotation == "auto":  # only samples can show that its sums stay in range
        rotates = rotates and all(operand.label in job.reaches for operand in operands)
    if calibrator and request.rounding in ("auto", "calibrated") and len(operands) == len(readers):
        # Smoothing lowers the activations' noise, which does not count beside that of narrow weights. A dense layer's
        # can be scaled for their own sake, but only by the covariance that calibrated rounding has.
        form = replace(form, may_scale=not is_coarse or (method == "calibrated" and not weight.kernel_axes))
    if rotates and request.rotation == "hadamard" and (group := asked_group(weight, job.elements)):
        return replace(form, group=group, must_rotate=True, may_scale=form.may_scale and method == "calibrated")
    # Without data only the weights' outliers are known, and blocks already confine those. On SmolLM2 and MiniLM,
    # rotating blocks then measured no better, except in a table.
    is_promising = is_coarse and method != "nearest" and (not form.block_size or len(operands) < len(readers))
    if rotates and request.rotation == "auto" and (method == "calibrated" or is_promising):
        return replace(form, group=worthwhile_group(weight, job.elements))
    return form


def _may_change_basis(weight: Weight, readers: Readers) -> bool:
    """Whether everything that reads the weight can be given the basis."""
    return (
        weight.is_folded
        and len(readers) == len(weight.uses)
        and all(
            (layer.looks_up_rows and not encoding.is_full_integer)
            or (encoding.scheme == "hybrid" and layer.operand and layer.operand.rescales_input)
            for layer, encoding in readers
        )
    )
