"""The three ways in which a file says what a scale covers."""

import numpy as np
import pytest

import quantizer
from support.builder import Builder
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Blocks, FormatError
from tflite_schema.reader import read_model
from tflite_schema.tables import Record
from tflite_schema.values import real_values


def blockwise(*shape):
    return Record("BlockwiseQuantization", block_shape=shape or None)


def by_axes(*axes):
    return Record("MultiAxisQuantization", quantized_dimensions=axes)


def weights(b, shape, size, details, grid, has_zero_points=False):
    codes = b.rng.integers(-7, 8, shape)
    scales, zeros = 2.0 ** -b.rng.integers(0, 5, grid), b.rng.integers(-3, 3, grid) * has_zero_points
    tensor = b.constant(codes, TensorType.INT4)
    zero_points = b.constant(zeros) if has_zero_points else None
    tensor.blocks = Blocks(b.constant(scales.astype(np.float16)), zero_points, size, details)
    return tensor, codes, scales, zeros


@pytest.mark.parametrize(
    ("shape", "size", "details", "grid", "block_of"),
    [
        ((4, 64), 32, blockwise(), (4, 2), lambda row, column: (row, column // 32)),
        ((4, 64), 32, blockwise(2, 16), (2, 4), lambda row, column: (row // 2, column // 16)),
        ((5, 40), 0, blockwise(4, 32), (2, 2), lambda row, column: (row // 4, column // 32)),
        ((2, 4, 3), 0, by_axes(0, 2), (2, 3), lambda first, _, last: (first, last)),
        ((2, 3, 8), 4, by_axes(0, 1), (2, 3, 2), lambda first, second, last: (first, second, last // 4)),
        ((2, 8, 3), 4, by_axes(0, 2), (2, 2, 3), lambda first, second, last: (first, second // 4, last)),
    ],
)
def test_each_element_takes_the_scale_and_zero_point_of_its_block(shape, size, details, grid, block_of):
    b = Builder()
    tensor, codes, scales, zeros = weights(b, shape, size, details, grid, has_zero_points=True)
    (found,) = read_model(b.build(tensor)).subgraphs[0].outputs
    places = block_of(*np.indices(shape))
    np.testing.assert_array_equal(real_values(found), (codes - zeros[places]) * scales[places])


@pytest.mark.parametrize("details", [blockwise(), blockwise(0, 32), blockwise(1, 1, 32), blockwise(3, 32), by_axes(7)])
def test_scales_that_do_not_fit_are_refused(details):
    with pytest.raises(FormatError, match="do not fit"):
        real_values(weights(Builder(), (4, 64), 0, details, (4, 2))[0])


@pytest.mark.parametrize(
    ("details", "grid", "spread", "described"),
    [(blockwise(2, 32), (4, 2), (2, 32), "int4 hybrid, blocks of 64"), (by_axes(0), (8, 1), (1, 64), "int4 hybrid")],
)
def test_such_a_table_is_described_and_looked_up(details, grid, spread, described):
    b, ids = Builder(), np.int32([7, 0, 3])
    table, codes, scales, _ = weights(b, (8, 64), 0, details, grid)
    model = b.build(b.op(Op.EMBEDDING_LOOKUP, [b.input((3,), np.int32), table], (3, 64), name="rows"))
    assert quantizer.inspect(model)["layers"][0]["stored_as"] == described
    np.testing.assert_array_equal(
        quantizer.Interpreter(model).run(ids)["rows"], (codes * np.kron(scales, np.ones(spread)))[ids]
    )
