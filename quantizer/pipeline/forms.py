"""How each weight of a plan is to be stored and rounded."""

from dataclasses import replace

from quantizer.core.encoding import FLOAT16, UNCHANGED, Encoding
from quantizer.core.layers import Layer, Weight
from quantizer.numerics.encoded import Method
from quantizer.numerics.rotation import group_for
from quantizer.pipeline.encoding.streaming import Form
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices

_SMALLEST_GROUP = 32  # fewer columns spread an outlier too little to repay the operators reliably
#: A rotation multiplies in float, so a layer needs this many channels for each column of a group to hide that time.
_CHANNELS_PER_COLUMN = 4
#: The model needs this many weights for each element of the Hadamard matrix, which then adds 1% to it at 4 bits.
_WEIGHTS_PER_ELEMENT = 800
_FEWEST_PER_ELEMENT = 16  # even where a rotation is asked for, it should not take back most of what was saved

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
    is_coarse, method = encoding.codec.is_coarse, request.rounding
    if method in ("auto", "calibrated"):
        # At 8 bits, balancing gains nothing on dense layers and tables, which are most of a large model.
        without_data: Method = "balanced" if weight.kernel_axes or is_coarse else "nearest"
        method = "calibrated" if job.calibrator and weight in job.calibrator.operands else without_data
    form = Form(encoding.bits, encoding.granularity, encoding.block_size, method)
    if (method == "nearest" and request.rotation != "hadamard") or not _may_change_basis(weight, readers):
        return form
    operands = [layer.operand for layer, _ in readers if layer.operand]
    rotates = all(operand.rotates_input for operand in operands)
    # Smoothing a convolution lowers its activations' noise, which does not count beside that of narrower weights.
    may_scale = method == "calibrated" and len(operands) == len(readers) and not (is_coarse and weight.kernel_axes)
    form = replace(form, may_scale=may_scale)
    if (
        rotates
        and request.rotation == "hadamard"
        and (group := _group_within(weight, job.elements // _FEWEST_PER_ELEMENT)) > 1
    ):
        return replace(form, group=group, must_rotate=True)
    # Without data only the weights' outliers are known, and blocks already confine those. On SmolLM2 and MiniLM,
    # rotating blocks then measured no better, except in a table.
    is_promising = is_coarse and (not form.block_size or len(operands) < len(readers))
    if rotates and request.rotation == "auto" and (method == "calibrated" or is_promising):
        group = _group_within(
            weight, min(job.elements // _WEIGHTS_PER_ELEMENT, (weight.channels // _CHANNELS_PER_COLUMN) ** 2)
        )
        return replace(form, group=group) if group >= _SMALLEST_GROUP else form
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


def _group_within(weight: Weight, elements: int) -> int:
    """The largest rotation of its rows whose matrix has no more than that many elements."""
    group = group_for(weight.columns)
    while group * group > elements:
        group //= 2
    return group
