"""One layer that gives unlike things, such as a pressure, a temperature and a probability."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantizer
from support import litert, onnx_graphs
from support.builder import Builder
from support.integer import run_real
from support.onnx_graphs import node, normal
from tflite_schema.enums import Op

WEATHER = [(1013, 8), (20, 5), (0.5, 0.2)]
ROWS, FRESH = normal(96, 1, 32), normal(64, 1, 32, seed=1)


def head(columns):
    """Weights and a bias that give each column its mean and its spread."""
    means, spreads = np.array(columns, np.float32).T
    return normal(len(columns), 64) / 8 * spreads[:, None], means


def station(columns, softmax=False):
    b, (weights, bias) = Builder(), head(columns)
    y = b.dense(b.dense(b.input((1, 32)), 64), b.constant(weights), "y", b.constant(bias))
    return b.build(b.op(Op.SOFTMAX, [y], y.shape, "Softmax", beta=1.0) if softmax else y)


def column_snrs(model, result, kernels):
    exact, actual = (
        np.array([run_real(each, [row], on)[0][0] for row in FRESH])
        for each, on in ((model, "builtin"), (result.to_bytes(), kernels))
    )
    return [litert.snr(*pair) for pair in zip(exact.T, actual.T, strict=True)]


@settings(max_examples=10)
@given(st.permutations([*WEATHER, (0, 300)]), st.sampled_from([15, 25, 40]))
def test_a_budget_holds_for_every_column_or_is_missed(columns, least):
    model = station(columns)
    try:
        result = quantizer.quantize(model, data=ROWS, target="micro", min_snr=least)
    except quantizer.BudgetError as miss:
        result = miss.best
        assert min(column_snrs(model, result, "micro")) < least + 4
    else:
        assert min(column_snrs(model, result, "micro")) > least - 3


def test_a_flattened_column_is_the_figure_and_a_warning():
    result = quantizer.quantize(station(WEATHER), data=ROWS, target="micro")
    assert [(part.start, part.stop) for part in result.outputs[0].parts] == [(0, 1), (1, 2), (2, 3)]
    assert result.snr_db < 5 and any("poor" in warning for warning in result.warnings)


def test_where_the_last_layer_can_be_float_no_column_is_flattened():
    result = quantizer.quantize(model := station(WEATHER), data=ROWS, scheme="int8")
    assert min(column_snrs(model, result, "builtin")) > 35


def test_a_run_of_small_columns_in_a_long_row_is_a_part():
    result = quantizer.quantize(station([(300, 100)] * 4 + [(0.5, 0.2)] * 80), data=ROWS, target="micro")
    assert [(part.start, part.stop) for part in result.outputs[0].parts] == [(0, 4), (4, 84)]


def test_onnx_channels_before_the_positions_are_parts():
    weights, bias = head(WEATHER)
    data = normal(32, 1, 64, 6, 6)
    model = onnx_graphs.model(
        [node("Conv", ["x", "w", "b"], ["y"])], {"x": data[0]}, w=weights[..., None, None], b=bias
    )
    (output,) = quantizer.quantize(model, data=data, scheme="int8").outputs
    assert [(part.axis, part.start) for part in output.parts] == [(1, 0), (1, 1), (1, 2)] and output.snr_db > 30


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(station([(0, 1)] * 10), id="logits"),
        pytest.param(station([(0, 1)] * 9 + [(-12, 1)], softmax=True), id="a rare class"),
        pytest.param(station([(0, 1)] * 50 + [(0, 1e-6)] + [(0, 1)] * 50), id="an embedding with a dead column"),
    ],
)
def test_like_columns_stay_whole(model):
    assert not quantizer.quantize(model, data=ROWS).outputs[0].parts
