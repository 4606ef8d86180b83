"""`--target ethos-u`, held to the real Vela."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantizer
from quantizer.runtimes import vela
from quantizer.targets.tflite import npu
from quantizer.targets.tflite.npu_memory import sram_bytes
from support.builder import Builder
from support.corpus import corpus_file, needs_corpus
from support.integer import graph_of, only, quantize, samples, worst_snr
from support.integer_cases import CASES, lstm, stored
from support.kernels import Case, normal
from support.networks import perceptron, vectors
from support.npu_cases import EDGES
from support.random_networks import random_network
from support.vela import compiled
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Subgraph
from tflite_schema.reader import read_model
from tflite_schema.writer import to_bytes

SCHEMES = ("int8", "int16x8")
IS_INSTALLED = vela.is_installed


@pytest.fixture(autouse=True)
def without_vela(monkeypatch):
    """Most tests compile for themselves, which is quicker than starting a process."""
    monkeypatch.setattr(vela, "is_installed", lambda: False)


@pytest.fixture
def with_vela(monkeypatch):
    pytest.importorskip("ethosu.vela")
    monkeypatch.setattr(vela, "is_installed", IS_INSTALLED)


def for_npu(model, data=None, **options):
    return quantize(model, data, **{"target": "ethos-u", "rounding": "nearest", **options})


def built(case):
    return case.model([output.shape for output in case.expected()])


def side_by_side(cases, scheme):
    """One model of all those that are not refused, so that Vela runs once."""
    whole = Subgraph()
    for number, case in enumerate(cases):
        try:
            graph = graph_of(for_npu(built(case), [case.feeds], scheme=scheme))
        except quantizer.QuantizerError as error:
            assert "Vela would stop on" in str(error) or "TFLite Micro cannot run" in str(error)
            continue
        for tensor in graph.tensors:
            tensor.name = f"{number} {case} {tensor.name}"
        for part in ("tensors", "inputs", "outputs", "operators"):
            getattr(whole, part).extend(getattr(graph, part))
    return Model([whole]).link()


def assert_placed_as_predicted(model):
    _, on_cpu = compiled(to_bytes(model))
    assert {t.name for operator in model.operators() if not npu.takes(operator) for t in operator.outputs} == on_cpu


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_operator_is_where_vela_puts_it(scheme):
    cases = {case.code: case for case in reversed(CASES) if scheme == "int8" or case.code in npu.WIDTHS}
    model = side_by_side(cases.values(), scheme)
    assert len({operator.code for operator in model.operators() if npu.takes(operator)}) >= 45
    assert_placed_as_predicted(model)


def test_so_is_one_on_either_side_of_each_limit():
    model = side_by_side(EDGES, "int8")
    assert {npu.takes(operator) for operator in model.operators()} == {True, False}
    assert len(list(model.operators())) >= len(EDGES)
    assert_placed_as_predicted(model)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from(SCHEMES))
def test_random_networks_are_wholly_on_the_npu_within_the_estimate(seed, scheme):
    model = random_network(seed)
    result = for_npu(model, samples(model, 1), scheme=scheme)
    figures, on_cpu = compiled(result.to_bytes())
    assert not on_cpu and not result.latency.off_accelerator
    assert figures.sram_bytes <= result.arena_bytes


@needs_corpus
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["anomaly", "resnet8", "vww", "mnist_lstm"])
def test_so_are_real_ones(name, scheme):
    model = corpus_file(f"real/{name}.tflite").read_bytes()
    result = for_npu(model, [[64 * abs(x) if name == "resnet8" else x for x in samples(model, 1)[0]]], scheme=scheme)
    figures, on_cpu = compiled(result.to_bytes())
    assert not on_cpu and figures.sram_bytes <= result.arena_bytes


@pytest.mark.parametrize("sign", [1, -1])
def test_an_int16_bias_fits_40_bits_and_is_still_right(sign):
    b = Builder()
    weights = b.constant(np.float32([1e-9, 1, 1, 1])[:, None, None, None] * normal(4, 1, 1, 8))
    model = b.build(b.conv(b.input((1, 4, 4, 8)), weights, bias=b.constant([3.0 * sign, 0, 0, 0])))
    result = for_npu(model, scheme="int16x8")
    assert np.abs(only(result, Op.CONV_2D).inputs[2].data.view(np.int64)).max() < 2**39
    assert worst_snr(model, result) > 40
    assert not compiled(result.to_bytes())[1]
    # Vela notices only a positive one that is too large.
    wide = quantize(model, scheme="int16x8", input_type="int16", output_type="int16").to_bytes()
    assert bool(compiled(wide)[1]) == (sign > 0) != npu.takes(read_model(wide).subgraphs[0].operators[0])


def test_inputs_and_outputs_are_integer_unless_float_is_asked_for_which_is_named():
    for scheme, kind in zip(SCHEMES, (TensorType.INT8, TensorType.INT16), strict=True):
        graph = graph_of(for_npu(perceptron(), scheme=scheme))
        assert {tensor.type for tensor in (*graph.inputs, *graph.outputs)} == {kind}
    result = for_npu(perceptron(), output_type="float32")
    assert compiled(result.to_bytes())[0].on_cpu == {"DEQUANTIZE": 1}
    assert "Ethos-U55 and U65: DEQUANTIZE on the CPU ('third')" in result.notes
    assert any(note.endswith("<2>: AddDequantize(), AddEthosU()") for note in result.notes)


def test_an_operator_without_an_integer_kernel_is_named():
    b = Builder()
    result = for_npu(b.build(b.dense(b.op(Op.SIN, [b.dense(b.input((1, 8)), 8)], (1, 8), name="wave"), 8)))
    assert compiled(result.to_bytes())[0].on_cpu == {"DEQUANTIZE": 1, "SIN": 1, "QUANTIZE": 1}
    assert "wave" in result.latency.off_accelerator and any("SIN on the CPU" in note for note in result.notes)


STOPPERS = [
    (Case(Op.HARD_SWISH, [normal(1, 8)]), {"skip": "*"}, "HARD_SWISH has to be int8"),
    (lstm(), {"skip": "*"}, "LSTM has to be int8"),
    (Case(Op.LESS, [normal(1, 8), stored(8)], outputs=[np.bool_]), {}, "is a bool input or output"),
    (Case(Op.RESIZE_BILINEAR, [normal(2, 3, 3, 2), [6, 6]], "ResizeBilinear"), {}, "needs a batch of 1"),
    (Case(Op.FULLY_CONNECTED, [normal(1, 16), stored(6, 16)], "FullyConnected"), {"bits": 4}, "only --bits 8"),
]


@pytest.mark.parametrize(("case", "options", "message"), STOPPERS, ids=[repr(case) for case, _, _ in STOPPERS])
def test_what_stops_vela_is_refused(case, options, message):
    assert compiled(quantize(built(case), [case.feeds], target="micro", **options).to_bytes()) is None
    with pytest.raises(quantizer.QuantizerError, match=message):
        for_npu(built(case), [case.feeds], **options)


@pytest.mark.parametrize("options", [{"scheme": "weight-only"}, {"scheme": "hybrid"}, {"allow_float": True}])
def test_options_that_ask_for_float_arithmetic_are_refused(options):
    with pytest.raises(quantizer.QuantizerError, match=r"(?i)ethos-u"):
        for_npu(perceptron(), **options)


def test_a_budget_stays_on_the_npu_and_its_recipe_replays(tmp_path):
    b = Builder()
    x = b.input((4, 16))
    for _ in range(3):
        x = b.op(Op.HARD_SWISH, [b.dense(x, 16)], x.shape)
    model = b.build(b.op(Op.BATCH_MATMUL, [x, b.dense(x, 16)], (4, 4), "BatchMatMul", adj_y=True))
    options = {"data": samples(model, 16), "eval_data": samples(model, 32)[16:]}
    with pytest.raises(quantizer.BudgetError, match="--input-type int16 and --output-type int16") as caught:
        quantizer.quantize(model, target="ethos-u", min_snr=80, **options)
    best = caught.value.best
    assert "--allow-float" not in str(caught.value)
    assert {layer.encoding.scheme for layer in best.plan} == set(SCHEMES)
    assert not compiled(best.to_bytes())[1]
    best.save_recipe(tmp_path / "recipe.toml")
    assert quantizer.quantize(model, recipe=tmp_path / "recipe.toml", **options).to_bytes() == best.to_bytes()


def test_vela_gives_the_figures_and_changes_no_byte(request):
    plain = for_npu(perceptron(), vectors(8))
    assert "by estimate" in plain.notes[-1] and "pip install ethos-u-vela" in plain.notes[-1]
    assert plain.arena_bytes == sram_bytes(read_model(plain.to_bytes()))
    request.getfixturevalue("with_vela")
    result = for_npu(perceptron(), vectors(8))
    figures, _ = compiled(result.to_bytes())
    assert result.to_bytes() == plain.to_bytes()
    assert json.loads(result.to_json())["arena_bytes"] == figures.sram_bytes
    assert f"{figures.sram_bytes:,} bytes of SRAM" in result.notes[-1] and " ms a run" in result.notes[-1]


def test_a_compiler_that_overruns_leaves_the_estimate_and_a_warning(with_vela, monkeypatch):
    monkeypatch.setattr(vela, "SECONDS", 0.001)
    result = for_npu(perceptron(), vectors(8))
    assert "Vela did not compile the model: it took more than 0.001 seconds" in result.warnings
    assert result.arena_bytes == sram_bytes(read_model(result.to_bytes()))
