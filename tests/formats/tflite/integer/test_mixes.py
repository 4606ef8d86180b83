"""Any graph, with any mix of integer and float layers and any types at its ends."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import litert
from support.builder import Builder
from support.integer import assert_no_redundant_conversions, graph_of, kinds, quantize, samples, worst_snr
from tflite_schema.enums import Op

SHAPE = (6, 16)
SETTINGS = [{"scheme": name} for name in ("int8", "int8", "int8", "int16x8", "weight-only", "unchanged")]
PORTS = st.sampled_from(["float32", "float32", "int8", "uint8", "int16"])


def _joined(b, x, y, name):
    both = b.op(Op.CONCATENATION, [x, y], (6, 32), "Concatenation", axis=1, name=f"{name}_both")
    return b.op(Op.SLICE, [both, [0, 8], SHAPE], SHAPE, name=name)


#: These keep the magnitude of their inputs, whatever it is.
SCALE_FREE_STEPS = [
    lambda b, x, y, name: b.dense(x, 16, name=name),
    lambda b, x, y, name: b.dense(x, b.shared, name=name, bias=None),
    lambda b, x, y, name: b.op(Op.ADD, [x, y], SHAPE, "Add", name=name),
    lambda b, x, y, name: b.op(Op.MAXIMUM, [x, y], SHAPE, name=name),
    lambda b, x, y, name: b.op(Op.RESHAPE, [x, list(SHAPE)], SHAPE, name=name),
    lambda b, x, y, name: b.op(Op.RELU, [x], SHAPE, name=name),
    _joined,
]
STEPS = [
    *SCALE_FREE_STEPS,
    lambda b, x, y, name: b.dense(x, b.shared, name=name),
    lambda b, x, y, name: b.op(Op.MUL, [x, b.op(Op.LOGISTIC, [y], SHAPE)], SHAPE, "Mul", name=name),
    lambda b, x, y, name: b.op(Op.TANH, [x], SHAPE, name=name),
    lambda b, x, y, name: b.op(Op.SIN, [x], SHAPE, name=name),
]


@st.composite
def mixed_models(draw, steps=STEPS):
    b = Builder(draw(st.integers(0, 99)))
    b.shared = b.random((16, 16), 0.25)
    tensors, rules = [b.input(SHAPE)], []
    for index in range(draw(st.integers(1, 6))):
        x, y = (tensors[-draw(st.integers(1, len(tensors)))] for _ in range(2))
        tensors.append(draw(st.sampled_from(steps))(b, x, y, f"layer{index}"))
        rules.append({"match": f"layer{index}", **draw(st.sampled_from(SETTINGS))})
    b.model.link()
    outputs = [tensor for tensor in tensors[1:] if not tensor.consumers or draw(st.integers(0, 5)) == 5]
    return b.build(*outputs, signature=draw(st.sampled_from([None, "main"]))), rules


@settings(max_examples=60, deadline=None, derandomize=True)
@given(mixed_models(), PORTS, PORTS, st.sampled_from(["litert", "micro"]))
def test_any_mix_is_right_and_converts_nothing_twice(drawn, input_type, output_type, target):
    model, rules = drawn
    options = {"input_type": input_type, "output_type": output_type, "target": target, "min_elements": 0}
    result = quantize(model, samples(model, 4), recipe={"version": 1, "rules": rules}, rounding="nearest", **options)
    assert_no_redundant_conversions(result)
    before, after = litert.load(model), litert.load(result.to_bytes())
    for ends, wanted in (("get_input_details", input_type), ("get_output_details", output_type)):
        expected = [(detail["name"], np.dtype(wanted)) for detail in getattr(before, ends)()]
        assert [(detail["name"], detail["dtype"]) for detail in getattr(after, ends)()] == expected
    assert after.get_signature_list() == before.get_signature_list()
    assert worst_snr(model, result, kernel_sets=["micro"] if target == "micro" else litert.REQUIRED) > 24


def scaled_samples(model, power):
    return [[x * np.float32(10.0**power)] for (x,) in samples(model, 3)]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(mixed_models(SCALE_FREE_STEPS), st.integers(-12, 8))
def test_the_magnitude_of_the_inputs_costs_no_accuracy(drawn, power):
    model, rules = drawn
    data = scaled_samples(model, power)
    result = quantize(model, data, recipe={"version": 1, "rules": rules}, rounding="nearest")
    assert worst_snr(model, result, data) > 30


@pytest.mark.parametrize("power", range(-12, 5, 2))
@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("code", [Op.TANH, Op.LOGISTIC], ids=lambda code: code.name)
def test_a_curve_is_within_a_few_of_its_fixed_steps_at_any_magnitude(code, scheme, power):
    b = Builder()
    model = b.build(b.op(code, [b.input(SHAPE)], SHAPE))
    data = scaled_samples(model, power)
    result = quantize(model, data, scheme=scheme)
    assert result.plan[0].encoding.scheme == scheme
    for kernels in litert.REQUIRED:
        (expected,), (actual,) = (litert.run(each, data[0], kernels) for each in (model, result.to_bytes()))
        assert np.abs(expected - actual).max() < (2 / 128 if scheme == "int8" else 8 / 32768)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(mixed_models(), st.integers(-12, 8))
def test_any_mix_loads_and_stays_bounded_at_any_magnitude(drawn, power):
    """No more can be asked where curves and other layers mix: the sine of a large rounded value is arbitrary."""
    model, rules = drawn
    data = scaled_samples(model, power)
    result = quantize(model, data, recipe={"version": 1, "rules": rules}, rounding="nearest")
    for kernels in litert.REQUIRED:
        for expected, actual in zip(
            *(litert.run(m, data[0], kernels) for m in (model, result.to_bytes())), strict=True
        ):
            # A curve resolves nothing finer than a fixed step, and can be off by its whole span on large inputs.
            assert np.abs(expected - actual).mean() < 0.1 * np.abs(expected).max() + (2 if power > 0 else 0.02)


def test_an_operator_with_no_integer_form_stays_float_and_is_reported():
    b = Builder()
    waves = b.op(Op.COS, [b.op(Op.RESHAPE, [b.op(Op.SIN, [b.dense(b.input(SHAPE), 16)], SHAPE), [96]], (96,))], (96,))
    result = quantize(b.build(b.dense(waves, 4)))
    dense = ["QUANTIZE", "FULLY_CONNECTED", "DEQUANTIZE"]
    assert kinds(result) == [*dense, "SIN", "RESHAPE", "COS", *dense]
    assert result.plan[1].reason == "no integer kernel"


def test_activations_keep_their_names():
    b = Builder()
    result = quantize(b.build(b.dense(b.dense(b.input(SHAPE), 8, name="hidden"), 4)))
    assert graph_of(result).operators[1].outputs[0].name == "hidden"
