"""The GPU target's rules, held to LiteRT's accelerator. Each test runs many models, since starting the GPU is slow."""

import re
from typing import NamedTuple

import numpy as np

import quantizer
from quantizer.targets.gpu import Gpu
from quantizer.targets.tflite import gpu_faults
from support import gpu, integer
from support.builder import Builder
from support.gpu_cases import MODELS, gpu_model, random_network
from support.integer_cases import CASES
from support.layers import layer_model
from tflite_schema.enums import Op
from tflite_schema.reader import read_model

ENCODINGS = {
    "hybrid": {},
    "per tensor": {"granularity": "tensor"},
    "weight-only": {"scheme": "weight-only"},
    "float16": {"scheme": "float16"},
    "int4": {"bits": 4},
    "int4 in blocks": {"bits": 4, "granularity": "block"},
    "int2": {"bits": 2},
    "rotated": {"rotation": "hadamard"},
    "int8 with int2 weights": {"scheme": "int8", "bits": 2},
    "int8": {"scheme": "int8"},
    "int8 with int4 weights": {"scheme": "int8", "bits": 4},
    "int16x8": {"scheme": "int16x8"},
}
#: The float models that the GPU does not take whole.
PARTLY_ON_CPU = ("conv 3d", "conv 3d transpose", "gather", "positions", "weight that is also transposed")


class Trial(NamedTuple):
    name: str
    encoding: str
    source: bytes
    samples: list
    result: quantizer.Result


def trial(name, source, encoding, **options):
    samples, options = integer.samples(source, 1), {**ENCODINGS[encoding], **options}
    if options.get("scheme") in ("int8", "int16x8"):
        options |= {"data": samples, "eval_data": samples, "rounding": "nearest"}
    return Trial(name, encoding, source, samples, quantizer.quantize(source, min_elements=0, check=False, **options))


def on_gpu(trials):
    """Each trial that wrote a different file, with its outcome and how many decibels the GPU loses against the CPU."""
    distinct = {each.result.to_bytes(): each for each in trials}
    outcomes = gpu.run([(model, each.samples) for model, each in distinct.items()])
    for each, outcome in zip(distinct.values(), outcomes, strict=True):
        # Beyond 60 dB, the two differ by the order of their sums.
        on_cpu = min(60, integer.worst_snr(each.source, each.result, each.samples))
        yield each, outcome, on_cpu - gpu.snr(each.source, each.samples, outcome)


def left(model):
    return {operator.kind for operator in Gpu().off_fast_path(read_model(model))}


def has_gpu_note(result):
    return any("--target gpu" in note for note in result.notes)


def test_each_operator_in_each_encoding_is_right_and_stays_on_the_gpu():
    trials = [trial(name, gpu_model(name), encoding, target="gpu") for name in MODELS for encoding in ENCODINGS]
    assert [each[:2] for each in trials if any("get wrong" in text for text in each.result.warnings)] == []
    found = list(on_gpu(trials))
    assert [each[:2] for each, _, loss in found if loss > 3] == []
    assert [each[:2] for each, outcome, _ in found if not outcome.is_whole and each.name not in PARTLY_ON_CPU] == []
    assert [each[:2] for each, outcome, _ in found if outcome.is_whole == bool(left(each.result.to_bytes()))] == []


def test_random_networks_are_right_and_stay_on_the_gpu():
    encodings = ("hybrid", "int4", "int8")
    trials = [trial(seed, random_network(seed), encodings[seed % 3], target="gpu") for seed in range(9)]
    assert [each[:2] for each, outcome, loss in on_gpu(trials) if loss > 3 or not outcome.is_whole] == []


def test_the_default_target_is_right_on_the_gpu_unless_a_note_says_otherwise():
    trials = [trial(name, gpu_model(name), "hybrid") for name in MODELS if name != "positions"]  # wrong in float
    assert [each.name for each in trials if has_gpu_note(each.result)] == [
        "depthwise with multiplier",
        "grouped pointwise",
        "weight that is also transposed",
    ]
    others = "conv", "transpose conv", "strided pointwise", "strided conv", "dense that merges rows"
    trials += [
        trial(name, gpu_model(name), encoding) for name in others for encoding in ("weight-only", "int4", "int8")
    ]
    assert [each[:2] for each, _, loss in on_gpu(x for x in trials if not has_gpu_note(x.result)) if loss > 3] == []


def test_what_the_note_names_is_wrong_on_the_gpu():
    """Int4 blocks, which abort it, are left out: they corrupt the process for the models that follow."""
    faulty = [
        ("grouped pointwise", "hybrid"),
        ("grouped conv", "weight-only"),
        ("depthwise with multiplier", "hybrid"),
        ("embedding", "per tensor"),
        ("broadcast between ranks", "int8"),
        ("batch matmul", "weight-only"),
        ("dense", "weight-only"),
    ]
    trials = [trial(name, gpu_model(name), encoding) for name, encoding in faulty]
    assert [each[:2] for each, _, loss in on_gpu(trials) if loss < 15 or not has_gpu_note(each.result)] == []


def test_what_the_warning_names_is_wrong_in_float():
    b, c = Builder(), Builder()
    flattening = b.build(b.dense(b.input((1, 4, 4, 8)), b.random((10, 128))))
    offset = c.build(c.op(Op.ADD, [c.input((6, 8)), c.random((6, 8))], (6, 8), "Add"))
    cases = [(model, integer.samples(model, 1)) for model in (flattening, offset)]
    for (model, samples), outcome in zip(cases, gpu.run(cases), strict=True):
        assert gpu_faults.listed(read_model(model), gpu_faults.float_fault)
        assert gpu.snr(model, samples, outcome) < 10


def test_the_operators_named_as_off_the_gpu_are_those_that_it_names():
    def is_plain(case):
        has_state = any(getattr(x, "role", "") == "variable" for x in case.inputs)
        is_real = [x.dtype for x in case.feeds][:1] == [np.float32] and case.outputs[0][0] is np.float32
        return is_real and not has_state and not re.search("SEGMENT|RANGE", case.code.name)  # no static shape

    cases = [
        (case.model([output.shape for output in case.expected()]), [case.feeds])
        for case in {case.code: case for case in reversed(CASES) if is_plain(case)}.values()
    ]
    wide = trial("conv", layer_model("conv"), "int16x8")
    cases.append((wide.result.to_bytes(), wide.samples))
    named = [set(re.findall(r"^([A-Z0-9_]{3,}): ", x.log, re.M)) - {"INFO", "WARNING", "ERROR"} for x in gpu.run(cases)]
    assert [left(model) for model, _ in cases] == named
    assert sum(map(bool, named)) > 15 < sum(not each for each in named)


def test_a_computed_scalar_is_taken_only_beside_a_constant():
    def model(code, table, operands):
        b = Builder()
        x = b.input((6, 64))
        known = {"x": x, "s": b.op(Op.SUM, [x, [0, 1]], (), "Reducer"), "c": np.float32(2)}
        return b.build(b.op(code, [known[each] for each in operands], x.shape if "x" in operands else (), table))

    models = [model(*x, operands) for x in ((Op.DIV, "Div"), (Op.MAXIMUM, None)) for operands in ("xs", "sx", "sc")]
    outcomes = gpu.run([(each, integer.samples(each, 1)) for each in models])
    assert [each.is_whole for each in outcomes] == [not left(each) for each in models] == [False, False, True] * 2


def test_float16_layers_do_not_cut_the_part_that_the_gpu_gets():
    b = Builder()
    x = b.input((6, 64))
    for _ in range(4):
        x = b.dense(b.op(Op.TANH, [x], x.shape), 64)
    source = b.build(b.op(Op.ZEROS_LIKE, [x], x.shape))  # which the GPU leaves
    (outcome,) = gpu.run([(trial("", source, "float16", target="gpu").result.to_bytes(), integer.samples(source, 1))])
    assert "8 operations will run on the GPU" in outcome.log
