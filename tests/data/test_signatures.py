from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from quantizer.core.errors import DataError, OptionError
from quantizer.data.splitting import calibration_and_evaluation
from support.builder import Builder
from support.samples import load, stacked
from tflite_schema.enums import Op

A, B = (np.random.default_rng(0).random(shape, np.float32) for shape in ((40, 1, 8), (8, 1, 6)))


def two_signatures():
    first = Builder()
    second = first.subgraph()
    first.finish(first.dense(first.input((1, 8), name="x"), 2), signature="encode")
    return second.build(second.dense(second.input((1, 6), name="x"), 2), signature="decode")


def recurrent():
    builder = Builder()
    x, state = builder.input((1, 8), name="x"), builder.input((1, 8), name="h")
    following = builder.op(Op.ADD, [x, state], (1, 8), "Add", name="next_h")
    whole = builder.op(Op.CAST, [following], (1, 8), name="whole", dtype=np.int32)
    return builder.build(builder.dense(following, 2, name="y"), following, whole)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in {"a": A, "b": B, "lr=0.1": A, "a1": A[:5], "a2": A[5:]}.items():
        np.save(f"{name}.npy", array)


PAIRS = [("encode", {"x": x}) for x in A[:9]] + [("decode", {"x": x}) for x in B] + [{"x": x} for x in A[9:]]


@pytest.mark.parametrize(
    "data",
    [
        ("encode=a.npy", "decode=b.npy"),
        ["lr=0.1.npy", "decode=b.npy"],
        ["encode=lr=0.1.npy", "decode=b.npy"],
        [Path("a1.npy"), "decode=b.npy", "encode=a2.npy"],
        {"encode": A, "decode": "b.npy"},
        {"encode": ["a1.npy", "a2.npy"], "decode": {"x": B}},
        {"encode": lambda: iter(A), "decode": B},
        lambda: PAIRS,
    ],
)
def test_every_form_gives_each_signature_its_samples(data):
    samples = load(data, two_signatures())
    parts = samples.by_signature()
    np.testing.assert_array_equal(stacked(parts["encode"]), A)
    np.testing.assert_array_equal(stacked(parts["decode"]), B)
    assert {sample.calls[0].signature for sample in parts["decode"]} == {"decode"}
    assert len({sample.name for sample in samples}) == 48


def counts(samples):
    return {signature: len(part) for signature, part in samples.by_signature().items()}


def test_splitting_and_spreading_are_fair_to_each_signature():
    samples = load(PAIRS, two_signatures())
    assert counts(replace(samples, read=None)) == {"encode": 40, "decode": 8}
    assert counts(samples.split()[1]) == {"encode": 10, "decode": 2}
    assert counts(samples.spread(8)) == {"encode": 4, "decode": 4}
    assert counts(samples.spread(20)) == {"encode": 12, "decode": 8}


def test_a_signature_without_evaluation_samples_has_some_held_out():
    data, eval_data = (load(each, two_signatures()) for each in ({"encode": A[:30], "decode": B}, A[30:]))
    calibration, evaluation = calibration_and_evaluation(data, eval_data)
    assert (counts(calibration), counts(evaluation)) == ({"encode": 30, "decode": 6}, {"encode": 10, "decode": 2})


@pytest.mark.parametrize("data", [PAIRS[:17], ["encode=a.npy", "decode=b.npy"], "b.npy"])
def test_a_signature_can_be_picked(data):
    assert counts(load(data, two_signatures(), signature="decode")) == {"decode": 8}


@pytest.mark.parametrize("data", ["decod=b.npy", {"decod": "b.npy"}, [("decod", {"x": B[0]})]])
def test_an_unknown_signature_is_named(data):
    with pytest.raises(OptionError, match="no signature 'decod'; it has: encode, decode"):
        load(data, two_signatures())


def test_a_missing_file_is_named():
    with pytest.raises(DataError, match=r"cannot read absent\.npy"):
        load("decode=absent.npy", two_signatures())


@pytest.mark.parametrize("state", ["h=next_h", ["h = next_h"], {"h": "next_h"}])
@pytest.mark.parametrize("data", ["a.npy", {"x": A}, list(A)])
def test_state_starts_at_zero_and_makes_a_stream(state, data):
    samples = load(data, recurrent(), state=state)
    assert (samples.workload.state, samples.workload.is_serial) == ({"h": "next_h"}, True)
    np.testing.assert_array_equal(stacked(samples), A)
    np.testing.assert_array_equal(stacked(samples, "h"), np.zeros_like(A), strict=True)


def test_state_may_be_given():
    np.testing.assert_array_equal(stacked(load({"x": A, "h": -A}, recurrent(), state="h=next_h"), "h"), -A)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("h", "as IN=OUT, not 'h'"),
        ("next_h=h", "no input is named 'next_h'; there are: x, h"),
        ("h=g", "no output is named 'g'"),
        ("h=y", r"float32 \(1, 2\), into input 'h', float32 \(1, 8\)"),
        ("h=whole", "int32"),
        (["h=y", "h=next_h"], "from both"),
    ],
)
def test_state_is_checked_against_the_model(state, message):
    with pytest.raises(OptionError, match=message):
        load(A, recurrent(), state=state)
