"""Preparing an ONNX model keeps its outputs on ONNX Runtime, and lets its weights be quantized."""

import numpy as np
import onnx
import pytest

import quantizer
from quantizer.formats.opening import open_model
from quantizer.pipeline.preparing import prepare
from quantizer.recipe.rules import Recipe, Settings
from support.onnx_graphs import (
    constant,
    graph,
    info,
    large_floats,
    model,
    node,
    normal,
    operators,
    quantized,
    worst_snr,
)


def prepared(source, feeds):
    written = onnx.load_from_string(prepare(open_model(source), Recipe(Settings("int8"))).model.to_bytes())
    onnx.checker.check_model(written, full_check=True)
    assert worst_snr(source, written, feeds) > 100
    read = {name for each in written.graph.node for name in each.input}
    assert all(tensor.name in read for tensor in written.graph.initializer)
    return written


def normalization(source, result, channels, name="norm"):
    gain, shift, mean, spread = normal(4, channels)
    parameters = {f"{name}_{key}": x for key, x in zip("gsmv", (gain, shift, mean, spread**2), strict=True)}
    return node("BatchNormalization", [source, *parameters], [result], name, epsilon=0.01), parameters


#: The operator, its attributes, and the shapes of its input, weights and bias. Each has 8 channels.
LAYERS = {
    "Conv": ("Conv", {"group": 2}, (2, 4, 8, 8), (8, 2, 1, 1), (8,)),
    "Conv 1-D": ("Conv", {}, (2, 4, 10), (8, 4, 3), None),
    "ConvTranspose": ("ConvTranspose", {}, (2, 4, 6, 6), (4, 8, 3, 3), None),
    "grouped ConvTranspose": ("ConvTranspose", {"group": 2}, (2, 4, 6, 6), (4, 4, 3, 3), (8,)),
    "depthwise ConvTranspose": ("ConvTranspose", {"group": 8}, (2, 8, 6, 6), (8, 1, 3, 3), (8,)),
    "Gemm": ("Gemm", {"alpha": 0.5, "beta": 3.0, "transB": 1}, (8, 6), (8, 6), (8, 1)),
    "MatMul": ("MatMul", {}, (8, 6), (6, 8), None),
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("seed", range(3))
def test_normalization_and_any_run_of_per_channel_arithmetic_are_folded(kind, seed):
    operator, attributes, shape, weights, bias = LAYERS[kind]
    rng, feeds = np.random.default_rng(seed), {"x": normal(*shape)}
    stored = {"w": normal(*weights), **({"b": normal(*bias)} if bias else {})}
    nodes = [node(operator, ["x", *stored], ["t0"], **attributes)]
    for at, step in enumerate(rng.permutation(["Add", "Sub", "Mul", "Div", "norm"])[: 5 - seed]):
        if step == "norm":
            follower, parameters = normalization(f"t{at}", f"t{at + 1}", 8)
        else:
            parameters = {f"c{at}": normal(*[(8, *[1] * (len(shape) - 2)), (1,)][rng.integers(2)], seed=at)}
            follower = node(step, [f"t{at}", f"c{at}"][:: 1 if step == "Div" else rng.choice([1, -1])], [f"t{at + 1}"])
        nodes, stored = [*nodes, follower], stored | parameters
    written = prepared(model(nodes, feeds, nodes[-1].output, **stored), feeds)
    assert operators(written) in ([["MatMul", "Add"], ["Gemm"]] if kind == "MatMul" else [[operator]])


@pytest.mark.parametrize("obstacle", ["along the width", "more axes", "an output", "shared weights", "other axis"])
def test_what_cannot_be_folded_stays(obstacle):
    feeds, stored = {"x": normal(1, 8, 8)}, {"w": normal(8, 8, 1)}
    nodes, outputs = [node("Conv", ["x", "w"], ["t"]), node("Mul", ["t", "c"], ["y"])], ["y"]
    stored["c"] = normal(*{"along the width": (8,), "more axes": (1, 1, 8, 1)}.get(obstacle, (8, 1)))
    if obstacle == "an output":
        outputs.append("t")
    elif obstacle == "shared weights":
        nodes, outputs = [*nodes, node("Conv", ["y", "w"], ["z"])], ["z"]
    elif obstacle == "other axis":
        follower, stored = normalization("t", "y", 8)
        nodes, stored = [node("MatMul", ["x", "w"], ["t"]), follower], stored | {"w": normal(8, 8)}
    source = model(nodes, feeds, outputs, **stored)
    assert operators(prepared(source, feeds)) == operators(source)


def unfolded():
    """Its channels differ a thousandfold until they are normalized."""
    spread, feeds = np.geomspace(0.01, 10, 32, dtype=np.float32), {"x": normal(1, 8, 8, 8)}
    follower, stored = normalization("t", "n", 32)
    stored |= {"norm_g": np.ones_like(spread), "norm_m": 0 * spread, "norm_v": 100 * spread**2}
    stored |= {"w": normal(32, 8, 3, 3) * spread[:, None, None, None], "v": normal(32, 32, 1, 1)}
    nodes = [node("Conv", ["x", "w"], ["t"]), follower, node("Conv", ["n", "v"], ["y"], "last")]
    return model(nodes, feeds, **stored), feeds


def test_int8_is_accurate_once_normalization_is_folded_and_skip_keeps_it(tmp_path):
    (source, feeds), data = unfolded(), normal(32, 8, 8, 8)
    result, written = quantized(source, scheme="int8", data=data)
    assert worst_snr(source, written, feeds) > 30 and result.bytes_before == source.ByteSize()
    assert [layer.name for layer in result.plan] == ["t", "last"]
    assert all(layer.weight_snr_db > 35 for layer in quantizer.compare(source, written).layers)
    result.save_recipe(tmp_path / "recipe.toml")
    assert quantized(source, data=data, recipe=tmp_path / "recipe.toml")[1] == written

    _, kept = quantized(source, scheme="int8", data=data, skip="op:BatchNormalization")
    assert "BatchNormalization" in operators(kept) and worst_snr(source, kept, feeds) < 15
    assert {layer.name: layer.weight_snr_db for layer in quantizer.compare(source, kept).layers}["t"] > 35


def test_folding_a_constant_that_a_caller_could_override_is_warned_of():
    source, _ = unfolded()
    source.graph.input.append(info("norm_s", [32]))
    assert "norm_s" in quantized(source)[0].warnings[0]


COMPUTED = {
    "weight normalization": [
        node("Reshape", ["v", "rows"], ["m"]),
        node("ReduceL2", ["m"], ["n"], axes=[0]),
        node("Div", ["m", "n"], ["w"]),
    ],
    "low-rank update": [
        node("Reshape", ["v", "rows"], ["m"]),
        constant("a", normal(64, 2)),
        constant("b", normal(2, 64)),
        node("MatMul", ["a", "b"], ["ab"]),
        node("Add", ["m", "ab"], ["w"]),
    ],
    "split and joined": [
        node("Split", ["v"], ["p", "q"]),
        node("Concat", ["q", "p"], ["j"], axis=0),
        node("Reshape", ["j", "rows"], ["m"]),
        node("Transpose", ["m"], ["w"]),
    ],
}


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("kind", COMPUTED)
def test_computed_weights_are_quantized(kind, opset):
    feeds, nodes = {"x": normal(4, 64)}, [*COMPUTED[kind], node("MatMul", ["x", "w"], ["y"])]
    source = model(nodes, feeds, opset=opset, v=normal(4096), rows=np.array([64, 64]))
    prepared(source, feeds)
    result, written = quantized(source)
    assert not large_floats(written.graph) and not result.warnings and worst_snr(source, written, feeds) > 35
    (name,) = (weight["name"] for weight in quantizer.inspect(source)["layers"][0]["weights"])
    assert quantized(source, skip=name)[1] == source


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("operator", ["Loop", "Scan", "Scan over a stack"])
def test_weights_passed_to_a_loop_are_quantized(operator, is_computed):
    state, matrix, step = info("h", [4, 64]), info("m", [64, 64]), node("MatMul", ["h", "m"], ["next"])
    carried, stored = [info("next", [4, 64]), info("same", [64, 64])], {"v": normal(64, 64) / 8}
    nodes = [step, node("Identity", ["m"], ["same"])]
    if operator == "Loop":
        ends = [info("i", [], np.int64), info("go", [], bool), state, matrix], [info("on", [], bool), *carried]
        body, stored["count"] = graph([*nodes, node("Identity", ["go"], ["on"])], *ends), np.int64(3)
        loop = node("Loop", ["count", "", "x", "w"], ["y", "unread"], body=body)
    elif operator == "Scan":
        body, stored["steps"] = graph(nodes, [state, matrix, info("step", [1])], carried), normal(3, 1)
        loop = node("Scan", ["x", "w", "steps"], ["y", "unread"], body=body, num_scan_inputs=1)
    else:
        body, stored["v"] = graph([step], [state, matrix], carried[:1]), normal(3, 64, 64) / 8
        loop = node("Scan", ["x", "w"], ["y"], body=body, num_scan_inputs=1)
    feeds = {"x": normal(4, 64)}
    source = model([node("Tanh" if is_computed else "Identity", ["v"], ["w"]), loop], feeds, **stored)
    result, written = quantized(source)
    assert not large_floats(written.graph) and not result.warnings and worst_snr(source, written, feeds) > 30


def test_each_part_of_a_split_weight_is_stored_once():
    nodes = [node("Split", ["v"], ["p", "q"]), node("MatMul", ["x", "p"], ["t"]), node("MatMul", ["t", "q"], ["y"])]
    feeds = {"x": normal(4, 64)}
    assert operators(prepared(model(nodes, feeds, v=normal(128, 64)), feeds)) == ["MatMul", "MatMul"]


@pytest.mark.parametrize("repeats", [4, 1 << 30])
def test_weights_that_would_grow_stay_computed_with_a_warning(repeats):
    nodes = [node("Tile", ["v", "repeats"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    source = model(nodes, {"x": normal(4, 64)}, v=normal(64, 32), repeats=np.array([1, 4]))
    source.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.array([1, repeats]), "repeats"))
    result, written = quantized(source)
    assert written == source and "keep float weights that the graph computes" in result.warnings[0]


#: Each mover, with its constant, the shape of a factor for each channel after it, and whether that can be folded.
MOVERS = {
    "Reshape": (node("Reshape", ["c", "k"], ["m"]), [2, 8, 16], (8, 1), True),
    "Reshape across channels": (node("Reshape", ["c", "k"], ["m"]), [2, 16, 8], (8,), False),
    "Transpose": (node("Transpose", ["c"], ["m"], perm=[0, 2, 3, 1]), None, (8,), True),
    "Transpose of sides": (node("Transpose", ["c"], ["m"], perm=[0, 2, 1, 3]), None, (4, 1, 1), False),
    "DepthToSpace": (node("DepthToSpace", ["c"], ["m"], blocksize=2), None, (2, 1, 1), True),
    "PixelShuffle": (node("DepthToSpace", ["c"], ["m"], blocksize=2, mode="CRD"), None, (2, 1, 1), True),
    "Unsqueeze": (node("Unsqueeze", ["c", "k"], ["m"]), [4], (8, 1, 1, 1), True),
    "Resize": (node("Resize", ["c", "", "", "k"], ["m"]), [2, 8, 8, 8], (8, 1, 1), True),
    "Gather of channels": (node("Gather", ["c", "k"], ["m"], axis=1), list(range(8))[::-1], (8, 1, 1), False),
}


@pytest.mark.parametrize("case", MOVERS)
def test_folding_passes_what_only_moves_values(case):
    (mover, given, shape, folds), feeds = MOVERS[case], {"x": normal(2, 3, 4, 4)}
    nodes = [node("Conv", ["x", "w"], ["c"]), mover, node("Mul", ["m", "f"], ["s"]), node("Add", ["s", "o"], ["y"])]
    weights = {"w": normal(8, 3, 1, 1), "f": normal(*shape), "o": normal(*shape, seed=1)}
    source = model(nodes, feeds, **weights, **({"k": np.int64(given)} if given else {}))
    assert operators(prepared(source, feeds)) == ["Conv", mover.op_type, *([] if folds else ["Mul", "Add"])]


def test_a_factor_on_attention_heads_is_folded_into_the_product_and_its_bias():
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["q"]), node("Reshape", ["q", "k"], ["m"])]
    weights = {"w": normal(8, 8), "b": normal(8), "k": np.int64([1, 3, 2, 4]), "f": np.float32(0.3)}
    source = model([*nodes, node("Mul", ["m", "f"], ["y"])], feeds := {"x": normal(1, 3, 8)}, **weights)
    assert operators(prepared(source, feeds)) == ["MatMul", "Add", "Reshape"]
