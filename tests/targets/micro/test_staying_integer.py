"""`--target micro`: what it avoids for CMSIS-NN's sake, and when it leaves float layers."""

import re

import pytest
from click.testing import CliRunner

import quantizer
from quantize_model.quantize import command
from support.builder import Builder
from support.integer import graph_of, kinds, only, quantize, samples, worst_snr
from support.networks import FASHION_MODEL, perceptron, vectors
from tflite_schema.enums import Activation, Op, TensorType


def for_micro(model, **options):
    result = quantize(model, target="micro", **options)
    assert not result.latency.off_accelerator
    assert worst_snr(model, result, kernel_sets=["micro", "builtin"]) > 25
    return result


def test_int16_dense_layers_get_one_scale():
    dense = [o for o in graph_of(for_micro(perceptron(), scheme="int16x8")).operators if o.code == Op.FULLY_CONNECTED]
    assert [(o.outputs[0].type, len(o.inputs[1].quantization.scale)) for o in dense] == [(TensorType.INT16, 1)] * 3


@pytest.mark.parametrize("options", [{"scheme": "int16x8"}, {"bits": 4}])
def test_a_grouped_convolution_is_plain_int8(options):
    b = Builder()
    result = for_micro(b.build(b.conv(b.input((1, 6, 6, 8)), b.random((8, 3, 3, 2)))), **options)
    assert [tensor.type for tensor in only(result, Op.CONV_2D).inputs[:2]] == [TensorType.INT8] * 2
    assert "CMSIS-NN" in result.plan[0].reason


@pytest.mark.parametrize("activation", [Activation.RELU, Activation.RELU6])
@pytest.mark.parametrize(("scheme", "is_joined"), [("int16x8", False), ("int8", True), ("int8", False)])
def test_a_transposed_convolution_leaves_its_activation_to_another_operator(scheme, is_joined, activation):
    """Unless the range of its result applies it. A concatenation shares its range with negative values."""
    b, shape = Builder(), (1, 6, 6, 4)
    x, window = b.input(shape), {"stride_w": 1, "stride_h": 1, "fused_activation_function": activation}
    y = b.op(Op.TRANSPOSE_CONV, [list(shape), b.random((4, 3, 3, 4), 0.5), x], shape, "TransposeConv", **window)
    y = b.op(Op.CONCATENATION, [x, y], (1, 6, 6, 8), "Concatenation", axis=3) if is_joined else y
    result, is_needed = for_micro(b.build(y), scheme=scheme), scheme == "int16x8" or is_joined
    assert (activation.name in kinds(result)) == is_needed
    assert only(result, Op.TRANSPOSE_CONV).option("fused_activation_function") == activation * (not is_needed)


def test_five_axes_are_transposed_in_int16_and_named_where_no_type_helps():
    b = Builder()
    y = b.op(Op.TRANSPOSE, [b.input((2, 3, 4, 2, 2)), [4, 0, 1, 3, 2]], (2, 2, 3, 2, 4))
    result = for_micro(b.build(b.op(Op.MAXIMUM, [y, 0.5], y.shape)))
    assert only(result, Op.TRANSPOSE).outputs[0].type == TensorType.INT16
    assert any(note.startswith("CMSIS-NN stops on MAXIMUM with this many axes") for note in result.notes)


def test_a_layer_without_an_int16_kernel_is_int8_unless_float_is_allowed():
    b = Builder()
    model = b.build(b.op(Op.HARD_SWISH, [b.dense(b.input((1, 32)), 32)], (1, 32)))
    assert only(for_micro(model, scheme="int16x8"), Op.HARD_SWISH).outputs[0].type == TensorType.INT8
    result = quantize(model, target="micro", scheme="int16x8", allow_float=True)
    assert only(result, Op.HARD_SWISH).outputs[0].type == TensorType.FLOAT32


def test_a_budget_leaves_float_layers_only_if_allowed_and_its_recipe_replays(tmp_path):
    model, options = perceptron(), {"data": vectors(32), "eval_data": vectors(32, 1)}
    with pytest.raises(quantizer.BudgetError, match="--allow-float") as caught:
        quantizer.quantize(model, target="micro", min_snr=60, **options)
    assert all(layer.encoding.is_full_integer for layer in caught.value.best.plan)
    result = quantizer.quantize(model, target="micro", min_snr=60, allow_float=True, **options)
    assert result.latency.off_accelerator and any(note.startswith("Float layers remain") for note in result.notes)
    result.save_recipe(tmp_path / "recipe.toml")
    assert "allow_float = true" in (tmp_path / "recipe.toml").read_text()
    assert quantizer.quantize(model, recipe=tmp_path / "recipe.toml", **options).to_bytes() == result.to_bytes()


def test_the_command_takes_the_flag_and_without_it_leaves_the_recipe_its_say(tmp_path):
    first, second = tmp_path / "first.toml", tmp_path / "second.toml"
    common = [str(FASHION_MODEL), "-o", str(tmp_path / "out.tflite"), "--target", "micro", "--scheme", "weight-only"]
    for arguments in (["--allow-float", "--save-recipe", first], ["--recipe", first, "--save-recipe", second]):
        assert CliRunner().invoke(command, [*common, *map(str, arguments)]).exit_code == 0
    assert "allow_float = true" in second.read_text()


def test_what_a_float_layer_costs_is_what_the_model_without_it_saves():
    b = Builder()
    model = b.build(b.conv(b.conv(b.conv(b.input((1, 16, 16, 3)), 16), 16, name="middle"), 4))
    options = {"target": "micro", "input_type": "int8", "output_type": "int8", "data": samples(model, 2)}
    plain, result = quantize(model, **options), quantize(model, skip="middle", **options)
    (note,) = (note for note in result.notes if note.startswith("Float layers remain (1 CONV_2D)"))
    arena, without, times = (float(n.replace(",", "")) for n in re.findall(r"\d[\d,.]*\d", note))
    assert arena == result.arena_bytes > 2.5 * without
    assert without == pytest.approx(plain.arena_bytes, rel=0.02)
    assert times == pytest.approx(result.latency.ratio / plain.latency.ratio, rel=0.05) and times > 1.5
    assert not any("Float" in note for note in plain.notes)


def test_a_runtime_version_changes_nothing_and_a_note_says_so():
    result = quantize(perceptron(), target="micro", runtime_version="2.5")
    assert result.to_bytes() == quantize(perceptron(), target="micro").to_bytes()
    assert any(note.startswith("--runtime-version has no effect") for note in result.notes)
    assert not any("runtime" in warning for warning in result.warnings)
