"""Writes a convolution as a FULLY_CONNECTED on its input's patches, since only that has fast int4 kernels.

The weights keep their bytes: a filter's rows, columns and channels are already one row of the matrix. No slice names
a height, a width or a batch, so the model can still be resized.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from quantizer.core.plan import Plan, Step
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.targets.litert import LiteRT
from quantizer.targets.tflite import versions
from quantizer.targets.tflite.convolutions import Patches, SpatialAxis
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Tensor
from tflite_schema.tables import Record

NAME = "convolution to dense"
_HEIGHT, _WIDTH, _DEPTH = 1, 2, 3


def find(plan: Plan) -> Iterator[Step]:
    assert isinstance(plan.target, LiteRT)
    for layer, encoding in plan.changed():
        if patches := plan.target.patches(layer, encoding):
            yield Step(NAME, layer, (patches, encoding))


def apply(draft: Draft, place: Place, step: Step) -> None:
    operator, (patches, encoding) = draft.twin(place.operator), step.value
    image, filters = operator.inputs[:2]
    assert image is not None and filters is not None
    matrix = replace(
        filters, shape=(filters.shape[0], filters.size // filters.shape[0]), shape_signature=None, label=""
    )
    operator.inputs[:2] = _Cutter(draft, place).patches(image, patches), draft.twin(place.graph).add(matrix)
    operator.code, operator.options = (
        Op.FULLY_CONNECTED,
        Record(
            "FullyConnectedOptions",
            fused_activation_function=operator.option("fused_activation_function"),
            keep_num_dims=True,
            asymmetric_quantize_inputs=not encoding.is_full_integer,
        ),
    )
    if encoding.is_full_integer:
        operator.version = versions.integer_version(operator, 8, encoding.bits)
    else:
        operator.version = versions.hybrid_version(operator, encoding)


class _Cutter:
    """Adds operators before a layer. They only move values, so each result has its source's type and scale."""

    def __init__(self, draft: Draft, place: Place) -> None:
        self._draft, self._place = draft, place

    def patches(self, image: Tensor, patches: Patches) -> Tensor:
        """Return the image's patches. Joining rows and then stacking them takes fewer slices than one for each tap."""
        stride, rows, columns, depth = patches.stride, patches.rows, patches.columns, image.shape[_DEPTH]
        blocks = self._blocks(self._padded(image, rows, columns), stride)
        if patches.are_blocks:
            return blocks

        def lines(row: int) -> Tensor:
            """Return the patch rows that start at this row of a block."""
            pieces = []
            for index, shift in enumerate(columns.shifts):
                start, taps = row * stride * depth, min(stride, columns.taps - index * stride)
                pieces.append(self._slice(blocks, _WIDTH, shift, columns.spare, slice(start, start + taps * depth)))
            return self._join(pieces)

        phases = [lines(row) for row in range(min(stride, rows.taps))]
        shifted = [(phases[tap % stride], rows.shifts[tap // stride]) for tap in range(rows.taps)]
        return self._join([self._slice(each, _HEIGHT, shift, rows.spare, slice(None)) for each, shift in shifted])

    def _padded(self, image: Tensor, rows: SpatialAxis, columns: SpatialAxis) -> Tensor:
        padding = ((0, 0), rows.padding, columns.padding, (0, 0))
        shape = [size + sum(sides) for size, sides in zip(image.shape, padding, strict=True)]
        return self._add(Op.PAD, [image, self._indices(padding)], shape, None) if any(map(any, padding)) else image

    def _blocks(self, image: Tensor, stride: int) -> Tensor:
        batch, height, width, depth = image.shape
        shape = batch, height // stride, width // stride, depth * stride**2
        options = Record("SpaceToDepthOptions", block_size=stride)
        return self._add(Op.SPACE_TO_DEPTH, [image], shape, options) if stride > 1 else image

    def _slice(self, source: Tensor, axis: int, shift: int, spare: int, channels: slice) -> Tensor:
        """Cut with a STRIDED_SLICE, which XNNPACK takes if its strides are 1, and which can count from the end."""
        begin, end, shape = [0] * 4, [0] * 4, list(source.shape)
        first, last, _ = channels.indices(shape[_DEPTH])
        begin[axis], end[axis], shape[axis] = shift, shift - spare, shape[axis] - spare
        begin[_DEPTH], end[_DEPTH], shape[_DEPTH] = first, last - shape[_DEPTH], last - first
        if tuple(shape) == source.shape:
            return source
        options = Record("StridedSliceOptions", end_mask=sum(1 << each for each in range(4) if not end[each]))
        return self._add(Op.STRIDED_SLICE, [source, *map(self._indices, (begin, end, [1] * 4))], shape, options)

    def _join(self, pieces: list[Tensor]) -> Tensor:
        shape = *pieces[0].shape[:_DEPTH], sum(piece.shape[_DEPTH] for piece in pieces)
        options = Record("ConcatenationOptions", axis=_DEPTH)
        return self._add(Op.CONCATENATION, pieces, shape, options) if len(pieces) > 1 else pieces[0]

    def _indices(self, values: Sequence[object]) -> Tensor:
        return self._draft.shared_constant(self._place.graph, "at", np.array(values, np.int32))

    def _add(self, code: int, inputs: list[Tensor], shape: Sequence[int], options: Record | None) -> Tensor:
        source, result = inputs[0], self._draft.like(self._place.graph, inputs[0], "cut")
        result.shape, result.type, result.quantization = tuple(shape), source.type, source.quantization
        result.shape_signature = source.shape_signature and (source.shape_signature[0], *shape[1:])
        operator = Operator(code, list(inputs), [result], options)
        operator.version = versions.integer_version(operator, 8) if source.type == TensorType.INT8 else 1
        self._draft.put_before(self._draft.twin(self._place.operator), operator)
        return result
