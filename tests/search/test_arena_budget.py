"""`--max-arena`, held to TFLite Micro itself."""

import numpy as np
import pytest

import quantizer
from support.builder import Builder
from support.networks import snr_on
from tflite_schema.enums import Activation

micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")

DATA = np.random.default_rng(0).standard_normal((24, 1, 24, 24, 4)).astype(np.float32)


def funnel():
    """The first layers have the large activations, and the last ones most of the weights."""
    b = Builder()
    x = b.input((1, 24, 24, 4), name="x")
    for name, channels, stride in (("wide", 24, 1), ("a", 16, 4), ("b", 32, 1), ("c", 32, 1), ("d", 32, 1)):
        x = b.conv(x, channels, stride=stride, name=name, fused_activation_function=Activation.RELU)
    return b.build(x)


MODEL = funnel()


def quantize(**options):
    return quantizer.quantize(MODEL, data=DATA, target="micro", **options)


def test_accuracy_is_bought_in_the_layers_that_leave_the_arena_alone():
    plain = quantize()
    limit = plain.arena_bytes + 2000
    roomy = quantize(max_size="1MB")
    result = quantize(max_size="1MB", max_arena=limit)
    assert result.arena_bytes <= limit < roomy.arena_bytes
    assert plain.snr_db + 1 < result.snr_db < roomy.snr_db
    assert {layer.name for layer in result.plan if layer.encoding.scheme == "int8"} == {"wide", "a"}
    micro.Interpreter.from_bytes(result.to_bytes(), arena_size=limit).invoke()


def test_an_arena_that_rules_out_the_accuracy_is_named():
    def snr(model):
        return snr_on(MODEL, model, DATA[:4])

    least = snr(quantize(max_size="1MB").to_bytes()) - 0.1
    with pytest.raises(quantizer.BudgetError, match=r"meets the rest of it has an arena of [\d,]+ bytes"):
        quantize(metric=snr, min_metric=least, max_arena=quantize().arena_bytes + 2000)


def test_an_arena_alone_is_a_check_on_the_default():
    plain = quantize()
    assert quantize(max_arena=plain.arena_bytes).to_bytes() == plain.to_bytes()
    with pytest.raises(quantizer.BudgetError, match=f"an arena of {plain.arena_bytes:,} bytes"):
        quantize(max_arena="1kB")
