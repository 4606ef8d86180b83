from pathlib import Path

import numpy as np
import pytest

import quantizer
from support import litert
from support.builder import Builder, quantization
from tflite_schema.enums import Op
from tflite_schema.graph import Tensor
from tflite_schema.reader import read_model
from tflite_schema.writer import to_bytes

FOLDER = Path(__file__).parents[2] / "sample_models"
CNN = FOLDER / "fashion_cnn.tflite"
DATA = {name: values[:24] for name, values in np.load(FOLDER / "fashion_samples.npz").items()}


@pytest.fixture(scope="module")
def int8():
    return quantizer.quantize(CNN, min_elements=0).to_bytes()


def edited(content, edit):
    model = read_model(np.frombuffer(content, np.uint8))
    edit(model)
    return to_bytes(model.link())


def weighted(model):
    return [o for o in model.operators() if o.code in (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED)]


@pytest.mark.parametrize("engine", ["reference", "litert"])
def test_the_figures_are_litert_s(engine):
    small = quantizer.quantize(CNN, scheme="weight-only", bits=4).to_bytes()
    report = quantizer.compare(CNN, small, data=DATA, engine=engine)
    loaded = litert.load(CNN), litert.load(small)
    expected, actual = (np.concatenate([litert.invoke(m, [x[None]])[0] for x in DATA["image"]]) for m in loaded)
    (output,) = report.outputs
    assert report.snr_db == pytest.approx(litert.snr(expected, actual), abs=0.05)
    assert output.max_error == pytest.approx(np.abs(expected - actual).max(), rel=0.01)
    assert output.top1_accuracy == np.mean(actual.argmax(1) == DATA["labels"])
    assert output.top1_agreement == np.mean(actual.argmax(1) == expected.argmax(1))
    assert (report.quantized_model.latency_ms is not None) == (engine == "litert")
    assert report.quantized_model.bytes == len(small)
    saved = CNN.stat().st_size - len(small)
    assert sum(layer.bytes_saved for layer in report.layers) == pytest.approx(saved, rel=0.03)


@pytest.mark.parametrize("position", range(7))
def test_a_damaged_layer_comes_first(int8, position):
    def damage(model):
        weights = weighted(model)[position].inputs[1]
        weights = weights.producer.inputs[0] if weights.producer else weights
        weights.data = np.where(np.arange(weights.size) % 7, weights.data, 0).astype(np.uint8)

    report = quantizer.compare(CNN, edited(int8, damage), data={"image": DATA["image"][:6]})
    first = report.layers[0]
    assert (first.position, first.is_estimated) == (position, False)
    assert first.error_share > 0.9
    assert first.weight_snr_db < 15 < min(layer.weight_snr_db for layer in report.layers[1:])


def test_a_model_against_itself_is_exact():
    report = quantizer.compare(CNN, CNN)
    assert {report.snr_db} == {layer.local_snr_db for layer in report.layers} == {200}
    assert report.samples.is_random


def test_nan_is_reported_and_blamed_on_its_layer(int8):
    def damage(model):
        weighted(model)[6].inputs[2].data = np.full(10, np.nan, np.float32).view(np.uint8)

    report = quantizer.compare(CNN, edited(int8, damage), min_snr=0)
    assert (report.snr_db, report.passed, report.outputs[0].broken_samples) == (-200, False, report.samples.count)
    assert (report.layers[0].position, report.layers[0].error_share) == (6, 1)
    assert quantizer.Report.from_json(report.to_json()) == report
    assert "NaN, infinity" in report.to_html()


def branches(order="abc", width=48):
    """Three look-alike layers on one input, like attention's projections."""
    b = Builder()
    x = b.input((1, 32), name="x")
    weights = {name: b.random((width, 32), name=f"w{name}") for name in "abc"}
    made = {name: b.dense(x, weights[name], name=name, bias=False) for name in order}
    product = b.op(Op.MUL, [made["a"], made["b"]], (1, width), "Mul", name="product")
    total = b.op(Op.SUB, [product, made["c"]], (1, width), "Sub", name="total")
    return b.build(b.dense(total, 40, name="y"))


def figures(report):
    return [(layer.name, layer.weight_snr_db, layer.local_snr_db, layer.cumulative_snr_db) for layer in report.layers]


@pytest.mark.parametrize("names", ["none", "numbered", "shifted"])
def test_renamed_and_reordered_layers_are_found_by_structure(names):
    def rename(model):
        tensors = list(model.tensors())
        shifted = {"product": "total", "total": "y", "y": "a", "a": "product"}
        for n, tensor in enumerate(tensors):
            tensor.name = {"none": "", "numbered": f"t{n}", "shifted": shifted.get(tensor.name, tensor.name)}[names]

    plain = quantizer.compare(branches(), quantizer.quantize(branches()).to_bytes())
    other = quantizer.compare(branches(), edited(quantizer.quantize(branches("cba")).to_bytes(), rename))
    assert figures(other) == figures(plain)
    assert min(layer.local_snr_db for layer in other.layers) > 30


def test_a_full_integer_model_lists_layers_without_weights():
    def model(dtype):
        b = Builder()
        qparams = {"quantization": quantization(0.02)} if dtype == np.int8 else {}
        x = b.input((1, 64), dtype, name="x", **qparams)
        return b.build(b.op(Op.ADD, [x, x], b.tensor((1, 64), dtype, "sum", **qparams), "Add"))

    x = np.random.default_rng(0).uniform(-1, 1, (4, 64))
    report = quantizer.compare(model(np.float32), model(np.int8), data=x)
    (layer,) = report.layers
    assert (layer.name, layer.encoding, layer.weight_snr_db) == ("sum", "int8", None)
    assert report.snr_db == pytest.approx(litert.snr(2 * x, 0.04 * np.rint(x / 0.02)), abs=0.01)
    assert layer.local_snr_db == pytest.approx(report.snr_db)


@pytest.mark.parametrize(("reader", "is_harmless"), [(Op.RELU, True), (Op.ABS, False)])
def test_clipping_counts_only_if_the_reader_sees_it(reader, is_harmless):
    def model(dtype):
        b = Builder()
        signed, positive = (quantization(0.01), quantization(0.01, -128)) if dtype == np.int8 else (None, None)
        x = b.input((1, 64), dtype, name="x", quantization=signed)
        total = b.op(Op.ADD, [x, x], b.tensor((1, 64), dtype, "sum", quantization=positive), "Add")
        return b.build(b.op(reader, [total], b.tensor((1, 64), dtype, "y", quantization=positive)))

    report = quantizer.compare(model(np.float32), model(np.int8), data=np.linspace(-1, 1, 64)[None])
    layer = next(layer for layer in report.layers if layer.name == "sum")
    for figure in (layer.local_snr_db, layer.cumulative_snr_db, layer.output_snr_db):
        assert figure > 40 if is_harmless else figure == pytest.approx(3, abs=0.1)


def test_transposed_weights_are_compared_the_right_way_round():
    weights = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
    first, second = Builder(), Builder()
    product = first.op(Op.BATCH_MATMUL, [first.input((1, 64)), weights], (1, 64), "BatchMatMul", name="y")
    dense = second.dense(second.input((1, 64)), second.graph.add(Tensor.constant("w", weights.T)), "y", bias=False)
    (layer,) = quantizer.compare(first.build(product), quantizer.quantize(second.build(dense)).to_bytes()).layers
    assert min(layer.weight_snr_db, layer.local_snr_db) > 35


def test_the_histogram_counts_every_weight_on_its_level():
    result = quantizer.quantize(branches(), bits=4, rounding="nearest")
    layer = next(layer for layer in quantizer.compare(branches(), result.to_bytes()).layers if layer.name == "a")
    stored = weighted(read_model(np.frombuffer(result.to_bytes(), np.uint8)).link())[0].inputs[1]
    codes = np.concatenate([stored.data.view(np.int8) >> 4, (stored.data << 4).view(np.int8) >> 4])
    assert (layer.histogram.first_level, list(layer.histogram.level_counts)) == (-7, np.bincount(codes + 7).tolist())
    assert sum(layer.histogram.counts) == 48 * 32


@pytest.mark.parametrize(
    ("other", "message"), [(CNN, r"the inputs of one are x \(1, 32\), and of"), (branches(width=8), "only 0 of")]
)
def test_different_models_are_refused(other, message):
    with pytest.raises(quantizer.ModelError, match=f"are not the same model: {message}"):
        quantizer.compare(branches(), other)


def test_swapped_arguments_are_noticed(int8):
    assert "the float model goes first" in quantizer.compare(int8, CNN).warnings[0]


def test_only_the_named_outputs_are_judged():
    b = Builder()
    x = b.input((1, 64))
    model = b.build(b.dense(x, 2, name="small"), b.dense(x, 64, name="large"), signature="main")
    small = quantizer.quantize(model).to_bytes()
    assert quantizer.compare(model, small).snr_db < 60
    assert quantizer.compare(model, small, output_name="small", signature="main").snr_db == 200
    with pytest.raises(quantizer.OptionError, match="there are: small, large"):
        quantizer.compare(model, small, output_name=["tiny"])
