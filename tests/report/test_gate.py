"""`diff` as a gate, and the names and the order of the layers that it lists."""

import fnmatch

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import quantizer
from quantize_model.main import cli
from quantizer.report.layer_names import LayerNames
from quantizer.report.text import render_text
from support.builder import Builder
from support.networks import FASHION_MODEL, FASHION_SAMPLES
from support.onnx_graphs import model, node, normal
from tflite_schema.enums import Op

IMAGES = np.load(FASHION_SAMPLES)["image"][:24]


@pytest.fixture(scope="module")
def result():
    return quantizer.quantize(FASHION_MODEL, bits=4, check=False)


def test_without_layers_the_outputs_and_the_verdict_are_the_same(result):
    whole, quick = (quantizer.compare(FASHION_MODEL, result.to_bytes(), data=IMAGES, layers=x) for x in (True, False))
    assert whole.layers and not quick.layers and not quick.warnings
    assert (quick.outputs, quick.verdict) == (whole.outputs, whole.verdict)
    assert "Costliest" not in render_text(quick) and 'id="layers"' not in quick.to_html()


@pytest.mark.parametrize(("least", "status"), [("15", 0), ("40", 1)])
def test_the_gate_gives_its_exit_status(result, tmp_path, least, status):
    result.save(path := tmp_path / "small.tflite")
    words = ["diff", FASHION_MODEL, path, "--data", FASHION_SAMPLES, "--no-layers", "--min-snr", least]
    assert CliRunner().invoke(cli, list(map(str, words))).exit_code == status


def test_a_result_stands_for_one_model_or_for_both(result):
    expected = quantizer.compare(FASHION_MODEL, result.to_bytes(), data=IMAGES, no_layers=True).snr_db
    for models in ((result,), (FASHION_MODEL, result)):
        assert quantizer.compare(*models, data=IMAGES, no_layers=True).snr_db == expected
    with pytest.raises(quantizer.OptionError, match="or the Result"):
        quantizer.compare(FASHION_MODEL, data=IMAGES)


def long_name(block, part):
    return f"/model/vision_tower/encoder/layers.{block}/self_attention/projections/{part}_proj/linear/MatMul"


def test_a_shortened_name_keeps_its_block_and_can_be_skipped():
    names = [long_name(block, part) for block in (1, 2, 11, 12) for part in "qk"]
    nodes = [node("MatMul", [f"h{at}", f"w{at}"], [f"h{at + 1}"], name) for at, name in enumerate(names)]
    weights = {f"w{at}": normal(32, 32, seed=at) / 6 for at in range(len(names))}
    source = model(nodes, {"h0": normal(4, 32)}, [f"h{len(names)}"], **weights)
    report = quantizer.compare(quantizer.quantize(source, check=False), data=normal(4, 4, 32))
    rows = render_text(report, 80).partition("Costliest layers")[2].splitlines()[1:6]
    for row, layer in zip(rows, report.layers, strict=False):
        plan = quantizer.quantize(source, check=False, skip=row.split()[0]).plan
        assert [each.name for each in plan if "--skip" in each.reason] == [layer.name]


@given(
    st.sets(st.tuples(st.integers(0, 30), st.sampled_from(["q", "k", "out", "qk"])), min_size=1), st.integers(24, 60)
)
def test_shortened_names_fit_and_differ(layers, width):
    shorten = LayerNames(names := [long_name(*each) for each in layers])
    shown = {shorten(name, width) for name in names}
    assert len(shown) == len(names) and max(map(len, shown)) <= width


def test_a_subgraphs_layers_are_placed_where_it_is_called():
    b = Builder()
    inner = b.subgraph()
    inner.finish(inner.dense(inner.input((1, 64)), 64, "inside"))
    first = b.dense(b.input((1, 64)), 64, "first")
    called = b.op(Op.IF, [np.array([True]), first], (1, 64), "If", then_subgraph_index=1, else_subgraph_index=1)
    source = b.build(b.dense(called, 64, "last"))
    layers = quantizer.compare(quantizer.quantize(source, check=False), data=normal(2, 1, 64)).layers
    assert [each.name for each in sorted(layers, key=lambda each: each.position)] == ["first", "inside", "last"]


def test_names_that_join_several_scopes_are_shortened_to_patterns_for_one_layer():
    """litert-torch names a fused operator after the whole scope of each of its parts."""

    def scope(block, part):
        return f"__main__.W/{'transformers.models.whisper.modeling_whisper.Encoder/' * 2}Layer_{block}/torch.nn.{part}"

    names = [";;".join(scope(n, x) for x in ("norm", f"{p}_proj[0]", "attention")) for n in range(4) for p in "qkv"]
    for name in names:
        pattern = LayerNames(names)(name, 50)
        assert len(pattern) <= 50 and fnmatch.filter(names, pattern) == [name]
