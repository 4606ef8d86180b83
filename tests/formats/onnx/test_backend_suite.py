"""A quick part of tests/sweeps/onnx_suite.py: operators with weights, and those whose form changed between opsets."""

import functools

import numpy as np
import pytest

from support import onnx_sweep as sweep
from support.onnx_graphs import constant, graph, info, model, node, normal, run

X = {"x": normal(1, 4, 6, 6)}
SCALES, INDICES = np.float32([1, 1, 2, 1.5]), np.zeros((1, 4, 6, 1), np.int64)


def upsampled(result):
    return graph([node("Upsample", ["x", "s"], [result], mode="linear")], [], [info(result, [None] * 4)])


#: In opset 9, with the constants that they need.
OLD_FORMS = {
    "Upsample by a Constant": ([constant("s", SCALES), node("Upsample", ["x", "s"], ["y"])], {}),
    "Upsample by computed scales": ([node("Abs", ["s"], ["t"]), node("Upsample", ["x", "t"], ["y"])], {"s": SCALES}),
    "Upsample in a branch": (
        [node("If", ["go"], ["y"], then_branch=upsampled("a"), else_branch=upsampled("b"))],
        {"s": SCALES, "go": np.array(True)},
    ),
    "Upsample between layers": (
        [node("Conv", ["x", "w"], ["c"]), node("Upsample", ["c", "s"], ["u"]), node("Conv", ["u", "w"], ["y"])],
        {"s": SCALES, "w": normal(4, 4, 3, 3)},
    ),
    "Softmax between layers": (
        [node("Conv", ["x", "w"], ["c"]), node("Softmax", ["c"], ["u"]), node("Conv", ["u", "w"], ["y"])],
        {"w": np.abs(normal(4, 4, 1, 1)) / 8},
    ),
    "Clip between layers": (
        [
            node("Conv", ["x", "w"], ["c"]),
            node("Clip", ["c"], ["u"], min=0.0, max=6.0),
            node("Conv", ["u", "w"], ["y"]),
        ],
        {"w": normal(4, 4, 3, 3) / 3},
    ),
    "Scatter": ([node("Scatter", ["x", "i", "u"], ["y"], axis=3)], {"i": INDICES, "u": np.float32(INDICES)}),
    "TopK": ([node("TopK", ["x"], ["y", "i"], k=2)], {}),
    "Split": ([node("Split", ["x"], ["y", "z"], axis=1, split=[1, 3])], {}),
    "Unsqueeze": ([node("Unsqueeze", ["x"], ["y"], axes=[0, 3])], {}),
    "MeanVarianceNormalization": ([node("MeanVarianceNormalization", ["x"], ["y"])], {}),
    "Dropout with a mask": ([node("Dropout", ["x"], ["y", "mask"], ratio=0.3)], {}),
}


@pytest.mark.parametrize("form", OLD_FORMS)
def test_an_old_form_is_right_in_every_scheme(form):
    nodes, stored = OLD_FORMS[form]
    built, feeds = sweep.with_layers(model(nodes, X, opset=9, **stored), X, as_weights=False)
    expected = run(built, feeds)
    assert [sweep.refusal(built, feeds, expected, scheme) for scheme in sweep.SCHEMES] == [None] * len(sweep.SCHEMES)


@pytest.mark.parametrize("opset", [27, 28])
def test_the_newest_opsets_are_right_in_every_scheme(opset):
    feeds, parameters = {"x": normal(4, 64)}, dict(zip("gsmv", np.abs(normal(4, 64)) + 1, strict=True))
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("BatchNormalization", ["h", *parameters], ["y"])]
    built = model(nodes, feeds, opset=opset, w=normal(64, 64), **parameters)
    assert not any(sweep.refusal(built, feeds, run(built, feeds), scheme) for scheme in sweep.SCHEMES)


@functools.cache
def cases(operator):
    """The suite's first test of an operator that runs, in its own opset and in the oldest that is supported."""
    found = sweep.operator_cases(operator.lower().replace("normalization", "_normalization"))
    own = ((built, feeds) for _, built, feeds in found if [each.op_type for each in built.graph.node] == [operator])
    built, feeds = next(case for case in own if sweep.outputs_if_valid(*case) is not None)
    older = sweep.in_opset(built, sweep.OLD_OPSETS[0])
    return [(each, feeds) for each in (built, older) if sweep.outputs_if_valid(each, feeds) is not None]


@pytest.mark.parametrize(
    "operator", ["BatchNormalization", "Conv", "ConvTranspose", "Gather", "Gemm", "GRU", "LSTM", "MatMul", "RNN"]
)
def test_the_suites_operators_with_weights_are_right_in_every_scheme(operator):
    for case in cases(operator):
        built, feeds = sweep.with_layers(*case, as_weights=True)
        assert not any(sweep.refusal(built, feeds, run(built, feeds), scheme) for scheme in sweep.SCHEMES)


@pytest.mark.parametrize("operator", ["Concat", "Div", "Gemm", "Pow", "Split", "Transpose", "Unsqueeze"])
def test_a_folded_constant_is_what_the_runtime_computes(operator):
    assert all(sweep.folds_alike(*case) for case in cases(operator))
