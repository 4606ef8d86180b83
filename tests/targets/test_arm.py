"""A model of each operator and encoding gives on emulated Arm what it gives here, in both runtimes."""

import functools

import numpy as np
import pytest

import quantizer
from quantizer.targets.tflite.operators import facts_for
from support import arm, litert, onnx_forms, onnx_graphs
from support.integer_cases import CASES, thinned
from support.layers import LAYERS, layer_model

WEIGHTS = [
    *({"scheme": scheme} for scheme in ("float16", "weight-only", "hybrid")),
    *({"bits": bits, "granularity": each} for bits in (4, 2) for each in ("channel", "block")),
    {"granularity": "tensor"},
]
INTEGERS = [{"scheme": "int8", "input_type": "int8"}, {"scheme": "int8", "bits": 4}, {"scheme": "int16x8"}]
#: Processors round the same activations to neighbouring codes, which is less than the error of any 8-bit layer.
LEAST_DB = 33


@functools.cache
def tflite_cases():
    layers = {name: layer_model(name) for name in LAYERS}
    given = {name: (model, litert.random_inputs(model)) for name, model in layers.items()}
    operators = {
        repr(case): (case.model([output.shape for output in case.expected()]), case.feeds)
        for case in thinned(CASES, 1)
        if facts_for(case.code).integer and case.feeds
    }
    jobs = [(name, *each, options) for options in WEIGHTS for name, each in given.items()]
    jobs += [(name, *each, x | {"data": [each[1]]}) for x in INTEGERS for name, each in (given | operators).items()]
    found = {}
    for name, model, inputs, options in jobs:
        if any(each.dtype != np.float32 for each in inputs):
            options = {key: value for key, value in options.items() if key != "input_type"}
        written = quantizer.quantize(model, check=False, rounding="nearest", **options).to_bytes()
        found.setdefault(written, (f"{name}, {options | {'data': None}}", coded(written, inputs)))
    return found


def coded(model, inputs):
    ports = zip(litert.load(model).get_input_details(), inputs, strict=True)
    return [
        np.rint(x / port["quantization"][0] + port["quantization"][1]).clip(-128, 127).astype(np.int8)
        if port["dtype"] == np.int8 != x.dtype
        else x
        for port, x in ports
    ]


@functools.cache
def onnx_cases():
    found = {}
    for form in onnx_forms.FORMS:
        source, feeds = onnx_forms.built(form)
        for name, (options, _) in (onnx_forms.OPTIONS | {"2 bits": ({"bits": 2}, 0)}).items():
            data = {"data": [feeds], "rounding": "nearest"} if name == "int8" else {}
            written = quantizer.quantize(source, check=False, **options, **data).to_bytes()
            found.setdefault(written, (f"{form}, {name}", list(feeds.values())))
    return found


@pytest.mark.parametrize("cases", [tflite_cases, onnx_cases])
def test_every_processor_gives_what_this_one_does(cases):
    arm.run([], "Cortex-A53")  # which skips the test before any model is made
    wrong, models = [], [(model, inputs) for model, (_, inputs) in cases().items()]
    expected = [arm.outputs(*each) for each in models]
    for processor in arm.PROCESSORS:
        for (name, _), ours, theirs in zip(cases().values(), expected, arm.run(models, processor), strict=True):
            if not (worst := min(map(litert.snr, ours, theirs))) > LEAST_DB:
                wrong.append(f"{processor}: {name}: {worst:.1f} dB")
    assert len(models) > 250 and not wrong, "\n".join(wrong)


def outlying_layer():
    gains = np.where(np.arange(256) == 7, 300, 1).astype(np.float32)
    x, weights = onnx_graphs.normal(8, 16, 256) * gains, onnx_graphs.normal(256, 64) / gains[:, None]
    source = onnx_graphs.model([onnx_graphs.node("MatMul", ["x", "w"], ["y"])], {"x": x[0]}, w=weights)
    recipe = {"rules": [{"match": "op:MatMul", "bits": 4, "granularity": "block"}]}
    result = quantizer.quantize(source, recipe=recipe, rounding="nearest", eval_data=x)
    return result, x, np.array([onnx_graphs.run(source, {"x": each})[0] for each in x])


def test_the_measured_figure_counts_what_arm_loses_on_an_outlying_input():
    result, x, expected = outlying_layer()
    here = litert.snr(expected, [arm.outputs(result.to_bytes(), [each])[0] for each in x])
    assert result.snr_db < here + 0.1
    for processor in ("Cortex-A76", "Cortex-A710"):
        there = litert.snr(
            expected, [each[0] for each in arm.run([(result.to_bytes(), [each]) for each in x], processor)]
        )
        assert there < here - 2 and there - 2 < result.snr_db < there  # the figure counts the rounding of both
