"""Time in the summary and in a budget search. Where a test depends on times, the clock is replaced by known ones."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import quantizer
from quantize_model.main import cli
from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.core.progress import silent
from quantizer.core.timing import Phase, Work
from quantizer.evaluation.timing import time_in_turns
from quantizer.formats.opening import open_model
from quantizer.pipeline.job import open_job
from quantizer.recipe.rules import Recipe
from quantizer.runtimes.engines import Runtime, real_runtime
from quantizer.search.stopwatch import Stopwatch
from quantizer.targets.registry import TARGETS
from support import networks, onnx_graphs
from support.builder import Builder
from support.decoders import TinyDecoder
from support.networks import FASHION_MODEL, FASHION_SAMPLES
from support.onnx_graphs import node, normal
from tflite_schema.enums import Op

MODEL, DATA = networks.perceptron(), networks.vectors(32)
#: What each layer adds to the float model's time as int4. As int8 it saves 0.1.
INT4_TIMES = {"first": 0.9, "second": 0.3, "third": -0.1}


@pytest.fixture
def known_times(monkeypatch):
    """Layers timed alone read half as slow as they are in the model, so only timing the whole can tell."""

    def added(layer, encoding):
        return 0 if encoding.scheme != "hybrid" else INT4_TIMES[layer.name] if encoding.bits == 4 else -0.1

    def layer_times(self, plans):
        return {(x, c.encoding): added(x, c.encoding) / 2 for plan in plans for x, c in plan.items()}

    monkeypatch.setattr(Stopwatch, "layer_times", layer_times)
    monkeypatch.setattr(Stopwatch, "ratio", lambda self, model: 1 + sum(added(x, x.encoding) for x in model.layers))


def narrow(result):
    return {layer.name for layer in result.plan if layer.encoding.bits == 4}


@pytest.mark.parametrize(
    ("limit", "names"), [(3, {"first", "second", "third"}), (1.3, {"second", "third"}), (1, {"third"})]
)
def test_the_smallest_model_within_both_budgets_is_found(limit, names, known_times):
    result = quantizer.quantize(MODEL, data=DATA, min_snr=10, max_latency=limit)
    assert narrow(result) == names and result.snr_db >= 10
    assert result.latency.measured and result.latency.ratio <= limit
    assert result.to_dict()["curve"]["chosen"]["latency"] == pytest.approx(result.latency.ratio)


def test_a_limit_on_time_combines_with_one_on_size(known_times):
    size = quantizer.quantize(MODEL).bytes_after - 1000
    result = quantizer.quantize(MODEL, data=DATA, max_size=size, max_latency=0.9)
    assert narrow(result) == {"third"} and result.bytes_after <= size
    assert "Time over float" in result.to_html()


def test_a_limit_on_time_alone_gives_up_no_accuracy(known_times):
    assert quantizer.quantize(MODEL, max_latency=5).to_bytes() == quantizer.quantize(MODEL).to_bytes()
    assert narrow(quantizer.quantize(MODEL, bits=4, max_latency=1)) == {"third"}


def test_a_time_that_cannot_be_met_says_what_can(known_times):
    with pytest.raises(quantizer.BudgetError, match=r"0\.70 times the float model's time") as missed:
        quantizer.quantize(MODEL, data=DATA, min_snr=10, max_latency=0.5)
    assert missed.value.best.latency.ratio == pytest.approx(0.7)


@pytest.mark.parametrize("kind", ["tflite", "onnx"])
def test_models_and_their_layers_are_timed_on_the_real_runtime(kind):
    """No time is asserted, but the JSON's `measured` must mean that a model ran: one for other inputs has to fail."""

    def dense(depth, width=256):
        if kind == "onnx":
            nodes = [node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(depth)]
            weights = {f"w{n}": normal(width, width, seed=n) / 16 for n in range(depth)}
            return open_model(onnx_graphs.model(nodes, {"x0": normal(64, width)}, [f"x{depth}"], **weights))
        b = Builder()
        x = b.input((64, width), name="x0")
        for _ in range(depth):
            x = b.dense(x, width)
        return open_model(b.build(x))

    model = dense(3)
    with open_job(model, Recipe(), Runtime(), [Phase()], 0, silent) as job, Stopwatch(job) as stopwatch:
        assert 0 < stopwatch.ratio(dense(1)) < np.inf
        with pytest.raises(quantizer.ModelError):
            stopwatch.ratio(dense(1, width=100))
        shares = stopwatch.layer_times([job.default_choices])
    assert {layer for layer, _ in shares} == set(job.requests) and np.isfinite(list(shares.values())).all()


def test_a_decoders_prefill_and_decode_are_estimated_apart():
    latency = quantizer.quantize(TinyDecoder(prefills=(16,)).tflite(), bits=4, check=False).latency
    assert list(latency.phases) == ["prefill", "decode"] and latency.phases["decode"] < latency.phases["prefill"]


def test_a_piece_that_needs_more_than_it_is_given_is_not_timed():
    model = open_model(MODEL)
    with real_runtime(model).load(model) as executor:
        assert executor["main"].piece_latency("third", {"first": DATA[0]}, 1e-4) > 0
        assert executor["main"].piece_latency("first", {"second": DATA[0]}, 1e-4) is None


def test_a_busy_spell_does_not_change_the_ratio():
    slowdowns = iter([1] * 5 + [7] * 8 + [1] * 1000)

    class Clock:
        def __init__(self, seconds):
            self.latency, self.piece_latency = lambda feeds, duration: seconds * next(slowdowns), lambda: None

    assert time_in_turns(Clock(0.002), {}, Clock(0.001), {}) == pytest.approx((0.002, 0.001))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_latency": 0}, "a ratio to the float model's time"),
        ({"max_latency": 1, "target": "micro", "data": DATA}, "says nothing of that --target"),
        ({"max_arena": "20kB"}, "--target micro"),
    ],
)
def test_a_limit_that_cannot_apply_is_refused(options, message):
    with pytest.raises(quantizer.OptionError, match=message):
        quantizer.quantize(MODEL, **options)


def test_work_is_counted_alike_in_both_formats():
    b = Builder()
    x = b.depthwise(b.conv(b.input((1, 8, 8, 4)), 6, stride=2))
    tflite = b.build(b.dense(b.op(Op.RESHAPE, [x, [16, 6]], (16, 6)), 5))
    nodes = [
        node("Conv", ["x", "a"], ["p"], pads=[1] * 4, strides=[2, 2]),
        node("Conv", ["p", "b"], ["q"], pads=[1] * 4, group=6),
        node("Reshape", ["q", "shape"], ["r"]),
        node("MatMul", ["r", "c"], ["y"]),
    ]
    weights = {"a": normal(6, 4, 3, 3), "b": normal(6, 1, 3, 3), "c": normal(6, 5), "shape": np.int64([16, 6])}
    expected = [Work(16 * 216, 256 + 96, 216), Work(16 * 54, 192, 54, True), Work(), Work(16 * 30, 96 + 80, 30)]
    for model in map(open_model, (tflite, onnx_graphs.model(nodes, {"x": normal(1, 4, 8, 8)}, **weights))):
        assert list(model.work(Phase()).values()) == expected


@pytest.mark.parametrize("kind", dict.fromkeys(kind for kinds in TARGETS.values() for kind in kinds))
def test_every_target_has_a_time_for_every_encoding(kind):
    dense = onnx_graphs.model([node("MatMul", ["x", "w"], ["y"])], {"x": normal(1, 64)}, w=normal(64, 64))
    model, target = open_model(MODEL if kind.format == "tflite" else dense), kind()
    layer = model.layers[0]
    schemes = ["hybrid", "weight-only", "float16", "int8", *["int16x8"] * (kind.format == "tflite")]
    for encoding in (UNCHANGED, *map(Encoding, schemes)):
        assert 0 < target.time(layer, encoding, model.work(Phase())[layer]) < np.inf


def test_the_summary_gives_the_time_and_names_what_leaves_xnnpack(tmp_path):
    words = [str(FASHION_MODEL), "-o", str(tmp_path / "small.tflite"), "--json", str(tmp_path / "plan.json")]
    np.save(tmp_path / "few.npy", np.load(FASHION_SAMPLES)["image"][:4])
    result = CliRunner().invoke(cli, [*words, "--scheme", "int16x8", "--data", str(tmp_path / "few.npy")])
    latency = json.loads((tmp_path / "plan.json").read_text())["latency"]
    assert latency["ratio"] > 5 and not latency["measured"] and "fashion/re_lu_1/Relu" in latency["off_accelerator"]
    assert "the float model's time, by estimate. Off XNNPACK: " in result.stdout
    assert quantizer.quantize(FASHION_MODEL, scheme="weight-only").latency.ratio == 1
