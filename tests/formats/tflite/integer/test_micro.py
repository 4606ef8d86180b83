"""`--target micro`, on the real TFLite Micro."""

import shutil
import subprocess

import pytest

import quantizer
from quantizer.formats.tflite.c_array import write_c_array
from support.builder import Builder
from support.integer import graph_of, quantize, samples, worst_snr
from support.integer_cases import lstm
from tflite_schema.enums import Op, TensorType

INTEGER_ENDS = {"target": "micro", "input_type": "int8", "output_type": "int8"}


def residual():
    b = Builder()
    x = b.conv(b.input((1, 16, 16, 3)), 24, fused_activation_function=1)
    y = b.op(Op.ADD, [x, b.conv(b.depthwise(x), 24, size=1)], x.shape, "Add")
    y = b.dense(b.op(Op.MEAN, [y, [1, 2]], (1, 24), "Reducer"), 10)
    return b.build(b.op(Op.SOFTMAX, [y], (1, 10), "Softmax", beta=1.0))


def deep():
    b = Builder()
    x = b.input((1, 16))
    for _ in range(6):
        x = b.dense(x, 16)
    return b.build(x)


def recurrent():
    case = lstm()
    return case.model([output.shape for output in case.expected()])


@pytest.mark.parametrize("make", [residual, deep, recurrent])
def test_no_float_tensor_is_left(make):
    model = make()
    result = quantize(model, **INTEGER_ENDS)
    graph = graph_of(result)
    assert not [tensor.name for tensor in graph.tensors if tensor.type == TensorType.FLOAT32]
    assert worst_snr(model, result, kernel_sets=["micro"]) > 25


def test_the_target_alone_means_int8_and_lists_the_operators():
    model = residual()
    result = quantizer.quantize(model, target="micro", data=samples(model))
    assert result.notes[0].endswith(
        "<8>: AddAdd(), AddConv2D(), AddDepthwiseConv2D(), AddDequantize(), AddFullyConnected(), AddMean(), "
        "AddQuantize(), AddSoftmax()"
    )


def test_every_operator_in_the_way_is_named():
    b = Builder()
    y = b.op(Op.SIGN, [b.dense(b.input((1, 8)), 8)], (1, 8), name="curve")
    y = b.op(Op.TILE, [b.op(Op.SIN, [y], (1, 8)), [2, 1]], (2, 8), name="twice")
    with pytest.raises(quantizer.QuantizerError) as caught:
        quantize(b.build(y), target="micro")
    assert "SIGN has no kernel ('curve'); TILE has no kernel ('twice')" in str(caught.value)
    assert "SIN " not in str(caught.value)


@pytest.mark.parametrize("scheme", ["hybrid", "float16"])
def test_schemes_that_it_cannot_run_are_refused(scheme):
    with pytest.raises(quantizer.QuantizerError, match="TFLite Micro"):
        quantizer.quantize(deep(), target="micro", scheme=scheme)


def test_weight_only_layers_get_one_scale_since_it_ignores_the_others():
    model = residual()
    result = quantizer.quantize(model, target="micro", scheme="weight-only", min_elements=0)
    assert any(layer.encoding.scheme == "weight-only" for layer in result.plan)
    assert worst_snr(model, result, kernel_sets=["micro"]) > 35


def test_a_budget_raises_layers_only_to_what_it_runs():
    model = deep()
    data = samples(model, 32)
    result = quantizer.quantize(model, target="micro", data=data, eval_data=data, min_snr=42, allow_float=True)
    assert any(layer.encoding.scheme != "int8" for layer in result.plan)
    assert worst_snr(model, result, data, ["micro"]) > 41.5


@pytest.mark.parametrize(("compiler", "language"), [("cc", "c"), ("c++", "c++")])
@pytest.mark.parametrize("file", ["2 my-model.c", "2 my-model.h"])
def test_the_c_array_compiles_aligned_to_the_same_bytes(tmp_path, file, compiler, language):
    if not shutil.which(compiler):
        pytest.skip(f"no {compiler}")
    data = bytes(range(256)) + b"odd"
    write_c_array(data, tmp_path / file)
    (tmp_path / "main.src").write_text(
        f'#include <stdint.h>\n#include <stdio.h>\n#include "{file}"\n'
        "int main(void) { fwrite(model_2_my_model_data, 1, model_2_my_model_size, stdout);\n"
        "return (int)((uintptr_t)model_2_my_model_data % 16); }\n"
    )
    subprocess.run([compiler, "-Wall", "-Werror", "-x", language, "main.src", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout == data


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize(("scheme", "least_db"), [("int8", 30), ("int16x8", 38)])
def test_gelu_is_written_in_operators_that_it_has(scheme, least_db, approximate):
    b = Builder()
    hidden = b.dense(b.input((16, 32)), b.random((64, 32), 0.5))
    model = b.build(b.dense(b.op(Op.GELU, [hidden], hidden.shape, "Gelu", approximate=approximate), 32))
    result = quantize(model, target="micro", scheme=scheme)
    assert all(layer.encoding.is_full_integer for layer in result.plan)
    assert worst_snr(model, result, kernel_sets=["micro"]) > least_db
    assert not quantizer.compare(model, result.to_bytes(), data=samples(model, 2)).warnings
