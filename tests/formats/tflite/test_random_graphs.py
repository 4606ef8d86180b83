"""Random graphs under random options: the result loads on LiteRT, and agrees with the interpreter there."""

import numpy as np
import pytest

import quantizer
from support import litert
from support.builder import Builder
from tflite_schema.enums import Activation, Op
from tflite_schema.reader import read_model

WIDTH, SIDE = 32, 4
SHAPE, ROWS = (1, SIDE, SIDE, WIDTH), (SIDE * SIDE, WIDTH)


class Growth:
    """Adds operators that each take and give tensors of one shape, so that any can follow any."""

    def __init__(self, seed):
        self.b = Builder(seed)
        self.rng = self.b.rng
        self.values = [self.b.input(SHAPE)]
        self.stored = {}

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def weights(self, shape, fan_in):
        """New or shared, and stored as float32, as float16 or transposed."""
        b, earlier = self.b, self.stored.setdefault(shape, [])
        if earlier and self.rng.random() < 0.4:
            return self.pick(earlier)
        values = self.rng.standard_normal(shape) * fan_in**-0.5
        match self.pick(["float32", "float32", "float16", "transposed"]):
            case "float16":
                tensor = b.op(Op.DEQUANTIZE, [b.constant(values.astype(np.float16))], shape, version=3)
            case "transposed":
                tensor = b.op(Op.TRANSPOSE, [b.constant(values.T, np.float32), list(range(len(shape)))[::-1]], shape)
            case _:
                tensor = b.constant(values, np.float32)
        earlier.append(tensor)
        return tensor

    def reshaped(self, x, shape):
        return self.b.op(Op.RESHAPE, [x, list(shape)], shape)

    def grow(self, kind):
        b, x, other = self.b, self.values[-1], self.pick(self.values)
        fused = {"fused_activation_function": self.pick([Activation.NONE, Activation.RELU, Activation.RELU6])}
        size = self.pick([1, 3])
        match kind:
            case "conv" | "grouped conv":
                depth = WIDTH // (1 if kind == "conv" else 2)
                y = b.conv(x, self.weights((WIDTH, size, size, depth), size * size * depth), **fused)
            case "depthwise":
                y = b.depthwise(x, self.weights((1, 3, 3, WIDTH), 9), **fused)
            case "dense":
                bias = self.pick([True, None])
                y = self.reshaped(b.dense(x, self.weights((WIDTH, WIDTH), WIDTH), bias=bias, **fused), SHAPE)
            case "matmul":
                inputs = [self.reshaped(x, ROWS), self.weights((WIDTH, WIDTH), WIDTH)]
                y = self.reshaped(b.op(Op.BATCH_MATMUL, inputs, ROWS, "BatchMatMul", adj_y=size == 1), SHAPE)
            case "gather":
                ids = self.rng.integers(0, WIDTH, SHAPE[:3], np.int32)
                rows = b.op(Op.GATHER, [self.weights((WIDTH, WIDTH), WIDTH), ids], SHAPE, "Gather")
                y = b.op(Op.ADD, [x, rows], SHAPE, "Add")
            case "add":
                y = b.op(Op.ADD, [x, other], SHAPE, "Add", **fused)
            case "gate":
                y = b.op(Op.MUL, [x, b.op(Op.LOGISTIC, [other], SHAPE)], SHAPE, "Mul")
            case "pool":
                window = {"stride_w": 1, "stride_h": 1, "filter_width": 2, "filter_height": 2}
                y = b.op(self.pick([Op.MAX_POOL_2D, Op.AVERAGE_POOL_2D]), [x], SHAPE, "Pool2D", **window)
            case _:
                y = b.op(self.pick([Op.TANH, Op.HARD_SWISH, Op.ABS, Op.ELU]), [x], SHAPE)
        self.values.append(y)


KINDS = ["conv", "grouped conv", "depthwise", "dense", "matmul", "gather", "add", "gate", "pool", "curve"]
FULL_INTEGER = ("int8", "int16x8")
#: Floors in dB for a graph of one step, by scheme or by bits: a little under the least of 1,000 seeds.
ONE_STEP_SNR = {4: 16, "int8": 32, "int16x8": 35, "hybrid": 37, "weight-only": 38, "float16": 62}
OVERSHOOTING = 3371  # about one full-integer graph in 500 meets such a sample
REASONS_TO_LEAVE = {
    "left alone by the recipe",
    "already float16",
    "shares a weight with a layer that cannot take it",
    "would make the file larger",
}
FOR_INTEGERS = {
    "bits": [8, 4],
    "granularity": ["channel", "tensor"],
    "rounding": ["auto", "nearest", "balanced"],
    "runtime_version": ["2.14", "2.19"],
}


def random_options(growth):
    scheme = growth.pick(["hybrid", "hybrid", "weight-only", "int8", "int16x8", "float16", "blocks"])
    if scheme in ("float16", "blocks"):
        return {"scheme": scheme} if scheme == "float16" else {"bits": 4, "granularity": "block"}
    return {"scheme": scheme} | {
        key: growth.pick(values) for key, values in FOR_INTEGERS.items() if growth.pick([0, 1])
    }


def random_job(seed):
    """A model, the options to quantize it with, and samples that those do not hold."""
    growth = Growth(seed)
    for _ in range(depth_of(seed)):
        growth.grow(growth.pick(KINDS))
    options, with_data = random_options(growth), growth.pick([False, True])
    rule_schemes = [
        growth.pick(["hybrid", "weight-only", "float16", "unchanged"]) for _ in range(growth.pick([0, 1, 2]))
    ]
    model = growth.b.build(*dict.fromkeys([growth.values[-1], growth.pick(growth.values[1:])]))
    names = [layer["name"] for layer in quantizer.inspect(model)["layers"]]
    rules = [{"match": growth.pick(names), "scheme": scheme} for scheme in rule_schemes if names]
    first, *samples = growth.rng.standard_normal((25, *SHAPE)).astype(np.float32)
    unseen = [first, *growth.rng.standard_normal((24, *SHAPE)).astype(np.float32)]
    if with_data or options.get("scheme") in FULL_INTEGER:
        options |= {"data": np.stack(samples), "eval_data": np.stack(unseen[-1:])}
    if growth.pick([False, False, True]):
        options["rotation"] = "hadamard"
    return model, options | {"recipe": {"min_elements": 0, "rules": rules}}, unseen


def depth_of(seed):
    return 1 + seed % 6


def least_snr(seed, options):
    """Each step adds noise of its own, so the floor falls by 3 dB when the depth doubles."""
    scheme = options.get("scheme")
    if scheme == "float16" and options["recipe"]["rules"]:
        scheme = "hybrid"
    return ONE_STEP_SNR[4 if options.get("bits") == 4 else scheme] - 10 * np.log10(depth_of(seed))


def overshoot(model, data):
    """A function of a sample: how far the float model's activations pass their ranges on `data`, as a ratio."""
    interpreter = litert.load(model, "builtin", experimental_preserve_all_tensors=True)
    names = {tensor.name for tensor in read_model(model).tensors() if tensor.shape in (SHAPE, ROWS)}
    indices = [detail["index"] for detail in interpreter.get_tensor_details() if detail["name"] in names]

    def ends(sample):
        litert.invoke(interpreter, [sample])
        return np.maximum([[-x.min(), x.max()] for x in map(interpreter.get_tensor, indices)], 1e-9)

    seen = np.max([ends(sample) for sample in data], axis=0)
    return lambda sample: (ends(sample) / seen).max()


def test_an_activation_beyond_the_calibrated_range_is_what_costs_full_integer_its_accuracy():
    """One value a third past any that calibration saw saturates, and that alone outweighs all the rounding."""
    model, options, unseen = random_job(OVERSHOOTING)
    assert overshoot(model, options["data"])(unseen[0]) > 1.3
    assert 15 < litert.agreement(model, quantizer.quantize(model, check=False, **options).to_bytes(), unseen[:1]) < 20
    wider = options | {"data": np.stack([*options["data"], unseen[0]])}
    assert litert.agreement(model, quantizer.quantize(model, check=False, **wider).to_bytes(), unseen[:1]) > 30


@pytest.mark.parametrize("seed", [*range(200), OVERSHOOTING])
def test_the_result_loads_and_agrees_with_the_interpreter(seed):
    model, options, unseen = random_job(seed)
    quantized = quantizer.quantize(model, check=False, **options)
    left = {layer.reason for layer in quantized.plan if layer.elements and layer.encoding.scheme == "unchanged"}
    assert left <= REASONS_TO_LEAVE
    if options.get("scheme") in FULL_INTEGER:
        # Saturation has no floor, so the floor is for a sample that stays within the calibrated ranges.
        ratio = overshoot(model, options["data"])
        unseen = (sample for sample in unseen if ratio(sample) <= 1)
    result, inputs = quantized.to_bytes(), [next(iter(unseen))]
    assert litert.agreement(model, result, inputs) > least_snr(seed, options)
    # An activation on the edge of a step may round either way, so the two agree to about 8-bit rounding.
    for expected, actual in zip(
        litert.run(result, inputs), quantizer.Interpreter(result).run(inputs).values(), strict=True
    ):
        assert litert.snr(expected, actual) > 28
