"""Weights that two signatures share are judged in both, or left at the default."""

import numpy as np
import pytest

import quantizer
from support import litert
from support.builder import Builder
from support.networks import WIDTH, vectors
from tflite_schema.enums import Op
from tflite_schema.graph import Tensor

FIRST = vectors(96)
SECOND, FRESH = np.random.default_rng(7).standard_normal((2, 96, 1, WIDTH)).astype(np.float32)


def two_signatures():
    """`shared` is a faint branch of `first`, and all of `second`."""
    b = Builder()
    x, weights = b.input((1, WIDTH), name="x"), b.random((WIDTH, WIDTH), WIDTH**-0.5)
    faint = b.op(Op.MUL, [b.dense(x, weights, name="shared"), [0.01]], (1, WIDTH), "Mul")
    b.finish(b.op(Op.ADD, [b.dense(x, WIDTH, name="own"), faint], (1, WIDTH), "Add", name="y"), signature="first")
    other = b.subgraph()
    again = other.graph.add(Tensor("again", weights.shape, data=weights.data))
    return other.build(other.dense(other.input((1, WIDTH), name="u"), again, name="v"), signature="second")


MODEL = two_signatures()


def second_snr(result):
    runners = (litert.load(each).get_signature_runner("second") for each in (MODEL, result.to_bytes()))
    return litert.snr(*(np.stack([runner(u=x)["v"] for x in FRESH]) for runner in runners))


def test_what_no_sample_reaches_stays_as_good_as_the_default():
    result = quantizer.quantize(MODEL, data=FIRST, signature="first", min_snr=20)
    assert {layer.name: layer.encoding.bits for layer in result.plan} == {"shared": 8, "own": 4, "v": 8}
    assert second_snr(result) >= second_snr(quantizer.quantize(MODEL)) - 0.3
    assert any("do not reach 1 layer" in each for each in result.warnings)
    assert result.verdict.unjudged == ("second",)


@pytest.mark.parametrize(("least", "bits"), [(12, 4), (30, 8)])
def test_each_signature_is_held_to_the_budget(least, bits):
    result = quantizer.quantize(MODEL, data={"first": FIRST, "second": SECOND}, min_snr=least, strict=True)
    assert [(each.signature, each.name) for each in result.outputs] == [("first", "y"), ("second", "v")]
    assert result.plan[-1].encoding.bits == bits and second_snr(result) >= least
    assert result.outputs[1].snr_db == pytest.approx(second_snr(result), abs=1)


def test_diff_measures_the_layers_of_each_signature():
    result = quantizer.quantize(MODEL, bits=4)
    report = quantizer.compare(MODEL, result.to_bytes(), data={"first": FIRST, "second": FRESH})
    assert report.outputs[1].snr_db == pytest.approx(second_snr(result), abs=0.1)
    assert all(layer.output_snr_db is not None for layer in report.layers) and "second: v" in str(report)
