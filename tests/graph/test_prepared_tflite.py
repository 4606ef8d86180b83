"""Preparing a .tflite model keeps its outputs on LiteRT, and lets its weights be quantized."""

import numpy as np
import pytest

import quantizer
from quantizer.formats.opening import open_model
from quantizer.pipeline import preparing
from quantizer.recipe.rules import Recipe, Settings
from support import litert
from support.builder import Builder
from tflite_schema.enums import Activation, Op, Padding, TensorType
from tflite_schema.reader import read_model
from tflite_schema.tables import Record

SIZE = 64


def kinds(model):
    return [operator.kind for operator in read_model(model).operators()]


def prepared(model, scheme="int8"):
    """Its bytes, which give the same outputs."""
    written = preparing.prepare(open_model(model), Recipe(Settings(scheme))).model.to_bytes()
    for seed in range(4):  # so that both branches of an IF are taken
        assert litert.agreement(model, written, litert.random_inputs(model, seed)) > 100
    return written


def assert_shrinks(model, **options):
    prepared(model)
    result = quantizer.quantize(model, check=False, **options)
    assert result.bytes_before == len(model) and not result.warnings
    assert result.bytes_after < 0.4 * len(model)
    for seed in range(4):
        assert litert.agreement(model, result.to_bytes(), litert.random_inputs(model, seed)) > 30
    return result


def arithmetic(b, code, first, second, name=None, **options):
    shape = np.broadcast_shapes(first.shape, second.shape)
    return b.op(code, [first, second], shape, code.name.title(), name=name, **options)


def transposed_convolution(b):
    inputs = [[1, 8, 8, 8], b.random((8, 3, 3, 4)), b.input((1, 4, 4, 4))]
    return b.op(Op.TRANSPOSE_CONV, inputs, (1, 8, 8, 8), "TransposeConv", padding=Padding.SAME, stride_w=2, stride_h=2)


LAYERS = {
    "CONV_2D": lambda b: b.conv(b.input((1, 8, 8, 4)), 8),
    "DEPTHWISE_CONV_2D": lambda b: b.depthwise(b.input((1, 8, 8, 8))),
    "FULLY_CONNECTED": lambda b: b.dense(b.input((8, 16)), 8, bias=False),
    "TRANSPOSE_CONV": transposed_convolution,
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("seed", range(4))
def test_any_run_of_per_channel_arithmetic_is_folded(kind, seed):
    b = Builder(seed)
    x = LAYERS[kind](b)
    for code in map(Op, b.rng.choice([Op.ADD, Op.SUB, Op.MUL, Op.DIV], 3)):
        constant = b.random([(8,), (1, 8), (1,)][b.rng.integers(3)])
        x = arithmetic(b, code, *((constant, x) if code != Op.DIV and b.rng.integers(2) else (x, constant)))
    assert kinds(prepared(b.build(x))) == [kind]


def normalized(**options):
    b = Builder()
    x = b.conv(b.input((1, 6, 6, 16)), 32, name="conv", **options)
    x = arithmetic(b, Op.MUL, x, b.constant(np.geomspace(0.1, 10, 32), np.float32), "gain")
    return b.build(arithmetic(b, Op.ADD, x, b.random((32,)), "y", fused_activation_function=Activation.RELU6))


def test_an_activation_moves_into_the_layer_and_one_already_there_stops_the_fold():
    assert kinds(prepared(normalized())) == ["CONV_2D"]
    assert len(kinds(prepared(normalized(fused_activation_function=Activation.RELU)))) == 3


@pytest.mark.parametrize("obstacle", ["along rows", "an output", "a second reader", "shared weights", "a divisor"])
def test_what_cannot_be_folded_stays(obstacle):
    b = Builder()
    x, weights = b.input((8, 16)), b.random((8, 16))
    y, constant = b.dense(x, weights), b.random((8, 1) if obstacle == "along rows" else (8,))
    outputs = [arithmetic(b, Op.DIV if obstacle == "a divisor" else Op.MUL, constant, y)]
    extra = {"an output": lambda: y, "a second reader": lambda: b.op(Op.TANH, [y], (8, 8))}
    extra["shared weights"] = lambda: b.dense(x, weights)
    model = b.build(*outputs, *([extra[obstacle]()] if obstacle in extra else []))
    assert prepared(model) == model


def test_a_folded_layer_keeps_its_name_in_plans_rules_and_reports(tmp_path):
    model = normalized()
    result = assert_shrinks(model)
    assert [layer.name for layer in result.plan] == ["conv"]
    assert result.to_dict()["passes"][0] == {"name": "fold affine", "layers": ["gain", "y"]}
    assert [layer["name"] for layer in quantizer.inspect(model)["layers"]] == ["conv"]
    for report in (result.report, quantizer.compare(model, result.to_bytes())):
        (layer,) = report.layers
        assert layer.name == "conv" and layer.weight_snr_db > 40 and report.float_model.bytes == len(model)
    assert quantizer.quantize(model, skip="co*").to_bytes() == model


@pytest.mark.parametrize("options", [{}, {"skip": "op:ADD"}, {"granularity": "tensor"}, {"scheme": "int8"}])
def test_a_saved_recipe_folds_the_same_layers(options, tmp_path):
    model, data = normalized(), np.random.default_rng(0).standard_normal((8, 6, 6, 16), np.float32)
    result = quantizer.quantize(model, data=data, **options)
    assert ("ADD" in kinds(result.to_bytes())) == ("skip" in options or "granularity" in options)
    result.save_recipe(tmp_path / "recipe.toml")
    assert quantizer.quantize(model, data=data, recipe=tmp_path / "recipe.toml").to_bytes() == result.to_bytes()
    assert quantizer.compare(model, result.to_bytes()).layers[0].weight_snr_db > 25


def normalized_weights(b, v):
    squares = b.op(Op.SUM, [b.op(Op.SQUARE, [v], v.shape), [1]], (SIZE, 1), "Reducer", keep_dims=True)
    return arithmetic(b, Op.MUL, v, b.op(Op.RSQRT, [squares], (SIZE, 1)))


def test_computed_weights_are_stored():
    b = Builder()
    x = b.dense(b.input((1, SIZE)), normalized_weights(b, b.random((SIZE, SIZE))))
    halves = [b.tensor((SIZE, SIZE)) for _ in range(2)]
    b.op(Op.SPLIT, [0, b.random((2 * SIZE, SIZE))], halves, "Split", num_splits=2)
    model = b.build(b.dense(b.dense(x, halves[0]), halves[1]))
    assert kinds(assert_shrinks(model).to_bytes()) == ["FULLY_CONNECTED"] * 3
    assert [layer["elements"] for layer in quantizer.inspect(model)["layers"]] == [SIZE * SIZE] * 3


def test_weights_that_would_grow_stay_computed():
    b = Builder()
    model = b.build(b.dense(b.input((1, SIZE)), b.op(Op.TILE, [b.random((16, SIZE)), [8, 1]], (128, SIZE), "Tile")))
    assert prepared(model) == model


def test_large_folded_weights_wait_in_a_file(monkeypatch):
    monkeypatch.setattr(preparing, "MEMORY_BYTES", 1000)
    model = preparing.prepare(open_model(normalized()), Recipe()).model
    assert not model.layers[0].weights[0].load().flags.writeable
    assert litert.agreement(normalized(), model.to_bytes()) > 100


def with_variable(is_written):
    b = Builder()
    start = b.subgraph()

    def handle(builder):
        return builder.op(Op.VAR_HANDLE, [], (), "VarHandle", dtype=TensorType.RESOURCE, shared_name="w", container="")

    start.op(Op.ASSIGN_VARIABLE, [handle(start), start.random((SIZE, SIZE))], [], "AssignVariable")
    b.op(Op.CALL_ONCE, [], [], "CallOnce", init_subgraph_index=start.index)
    weights = b.op(Op.READ_VARIABLE, [variable := handle(b)], (SIZE, SIZE), "ReadVariable")
    y = b.dense(b.input((1, SIZE)), weights)
    if is_written:
        b.op(Op.ASSIGN_VARIABLE, [variable, b.op(Op.TANH, [weights], weights.shape)], [], "AssignVariable")
    return b.build(y)


def test_a_variable_becomes_a_weight_unless_it_is_written():
    assert "READ_VARIABLE" not in kinds(assert_shrinks(with_variable(False)).to_bytes())
    assert prepared(with_variable(True)) == with_variable(True)


def product(b, position=0, count=1, inside=lambda b, weights: weights):
    """A subgraph that multiplies its first argument by one of the others."""
    inner = b.subgraph()
    x, *matrices = inner.input((1, SIZE)), *(inner.input((SIZE, SIZE)) for _ in range(count))
    inner.finish(inner.dense(x, inside(inner, matrices[position]), bias=False))
    return inner.index


def composite(b, index, *arguments):
    result = b.op(Op.STABLEHLO_COMPOSITE, arguments, (1, SIZE))
    b.graph.operators[-1].options = Record(
        "StableHLOCompositeOptions", name="dense", decomposition_subgraph_index=index
    )
    b.graph.operators[-1].options["composite_attributes"] = np.zeros(3, np.uint8)
    return result


def matrix(b):
    return b.random((SIZE, SIZE), SIZE**-0.5)


def branching(b, x):
    condition = b.op(Op.GREATER, [b.op(Op.SLICE, [x, [0, 0], [1, 1]], (1, 1)), [0.0]], (1, 1), dtype=bool)
    branches = {"then_subgraph_index": product(b, 0, 2), "else_subgraph_index": product(b, 1, 2)}
    return b.op(Op.IF, [condition, x, matrix(b), matrix(b)], (1, SIZE), "If", **branches)


def looping(b, x, changes=False):
    condition, body, carried = b.subgraph(), b.subgraph(), [((1,), np.int32), ((SIZE, SIZE),), ((1, SIZE),)]
    count, _, _ = (condition.input(*each) for each in carried)
    condition.finish(condition.op(Op.LESS, [count, [3]], (1,), dtype=bool))
    count, weights, y = (body.input(*each) for each in carried)
    passed = body.op(Op.TANH, [weights], weights.shape) if changes else weights
    body.finish(body.op(Op.ADD, [count, [1]], (1,), "Add", dtype=np.int32), passed, body.dense(y, weights))
    results = [b.tensor(*each) for each in carried]
    indices = {"cond_subgraph_index": condition.index, "body_subgraph_index": body.index}
    b.op(Op.WHILE, [[0], matrix(b), x], results, "While", **indices)
    return b.dense(results[2], results[1])


def nested(b, x):
    outer = b.subgraph()
    outer.finish(composite(outer, product(b), outer.input((1, SIZE)), outer.input((SIZE, SIZE))))
    return composite(b, outer.index, x, matrix(b))


def shared(b, x):
    index = product(b)
    return composite(b, index, composite(b, index, x, matrix(b)), matrix(b))


CALLS = {
    "if": branching,
    "while": looping,
    "nested": nested,
    "one subgraph for two": shared,
    "computed outside": lambda b, x: composite(b, product(b), x, normalized_weights(b, matrix(b))),
    "computed inside": lambda b, x: composite(b, product(b, inside=normalized_weights), x, matrix(b)),
    "transposed": lambda b, x: composite(b, product(b), x, b.op(Op.TRANSPOSE, [matrix(b), [1, 0]], (SIZE, SIZE))),
}


@pytest.mark.parametrize("call", CALLS)
def test_weights_passed_to_a_subgraph_are_quantized(call, tmp_path):
    b = Builder()
    model = b.build(CALLS[call](b, b.input((1, SIZE))))
    result = assert_shrinks(model)
    result.save_recipe(tmp_path / "recipe.toml")
    assert quantizer.quantize(model, recipe=tmp_path / "recipe.toml", check=False).to_bytes() == result.to_bytes()
    assert all(layer.weight_snr_db > 40 for layer in quantizer.compare(model, result.to_bytes()).layers)


def test_a_matrix_that_a_loop_changes_is_not_moved():
    b = Builder()
    model = b.build(looping(b, b.input((1, SIZE)), changes=True))
    assert prepared(model) == model


MOVERS = {
    "BATCH_TO_SPACE_ND": lambda b, x: b.op(Op.BATCH_TO_SPACE_ND, [x, [2, 2], [[0, 0], [0, 0]]], (1, 8, 8, 8)),
    "RESHAPE": lambda b, x: b.op(Op.RESHAPE, [x, [64, 8]], (64, 8)),
    "DEPTH_TO_SPACE": lambda b, x: b.op(Op.DEPTH_TO_SPACE, [x], (4, 8, 8, 2), "DepthToSpace", block_size=2),
    "SLICE": lambda b, x: b.op(Op.SLICE, [x, [0, 1, 1, 0], [4, 2, 2, 8]], (4, 2, 2, 8)),
    "TILE": lambda b, x: b.op(Op.TILE, [x, [1, 2, 1, 1]], (4, 8, 4, 8)),
    "GATHER": lambda b, x: b.op(Op.GATHER, [x, [2, 0]], (4, 2, 4, 8), "Gather", axis=1),
    "REVERSE_V2": lambda b, x: b.op(Op.REVERSE_V2, [x, [1]], x.shape),
    "RESIZE": lambda b, x: b.op(Op.RESIZE_NEAREST_NEIGHBOR, [x, [8, 8]], (4, 8, 8, 8), "ResizeNearestNeighbor"),
    "there and back": lambda b, x: b.op(
        Op.TRANSPOSE, [b.op(Op.TRANSPOSE, [x, [0, 3, 1, 2]], (4, 8, 4, 4)), [3, 0, 2, 1]], x.shape
    ),
}
#: After each of these, the last axis is no longer the channels in their order.
SHUFFLERS = {
    "TRANSPOSE": lambda b, x: b.op(Op.TRANSPOSE, [x, [0, 1, 3, 2]], (4, 4, 8, 4)),
    "RESHAPE": lambda b, x: b.op(Op.RESHAPE, [x, [4, 32, 4]], (4, 32, 4)),
    "GATHER": lambda b, x: b.op(Op.GATHER, [x, list(range(8))[::-1]], x.shape, "Gather", axis=3),
    "REVERSE_V2": lambda b, x: b.op(Op.REVERSE_V2, [x, [3]], x.shape),
    "SLICE": lambda b, x: b.op(Op.SLICE, [x, [0, 0, 0, 2], [4, 4, 4, 4]], (4, 4, 4, 4)),
}


def moved_and_scaled(mover, is_scalar=False, **options):
    b = Builder()
    y = mover(b, arithmetic(b, Op.MUL, b.conv(b.input((4, 4, 4, 3)), 8, **options), b.random((8,))))
    shape = (1,) if is_scalar else y.shape[-1:]
    y = arithmetic(b, Op.MUL, y, b.random(shape))
    return b.build(arithmetic(b, Op.ADD, y, b.random(shape), fused_activation_function=Activation.RELU))


@pytest.mark.parametrize("mover", MOVERS)
def test_folding_passes_what_only_moves_values(mover):
    assert not {"MUL", "ADD"} & set(kinds(prepared(moved_and_scaled(MOVERS[mover]))))


@pytest.mark.parametrize("mover", SHUFFLERS)
def test_only_scalars_pass_what_moves_the_channels(mover):
    assert kinds(prepared(moved_and_scaled(SHUFFLERS[mover])))[-2:] == ["MUL", "ADD"]
    assert not {"MUL", "ADD"} & set(kinds(prepared(moved_and_scaled(SHUFFLERS[mover], is_scalar=True))))


def test_nothing_passes_a_mover_after_an_activation():
    b = Builder()
    y = MOVERS["RESHAPE"](b, b.conv(b.input((4, 4, 4, 3)), 8, fused_activation_function=Activation.RELU))
    assert "MUL" in kinds(prepared(b.build(arithmetic(b, Op.MUL, y, b.random((8,))))))


def test_diff_finds_a_layer_that_was_folded_through_a_mover():
    model, data = moved_and_scaled(MOVERS["BATCH_TO_SPACE_ND"]), np.random.default_rng(0).normal(size=(16, 4, 4, 4, 3))
    report = quantizer.compare(model, quantizer.quantize(model, scheme="int8", data=data).to_bytes(), data=data)
    assert not report.warnings and min(each.local_snr_db for each in report.layers) > 30
