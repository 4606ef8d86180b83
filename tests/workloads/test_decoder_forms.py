"""Decoders as onnxruntime-genai, transformers.js and LiteRT-LM lay them out give the model's true logits."""

import json

import numpy as np
import pytest
from onnx import helper

import quantizer
from quantizer.data.export import Export
from quantizer.data.options import SampleOptions
from quantizer.formats.opening import open_model
from quantizer.runtimes.engines import Runtime
from quantizer.workloads.registry import load_samples
from support import onnx_graphs
from support.decoders import TinyDecoder
from support.onnx_graphs import constant, info, node, normal

DECODER = TinyDecoder(prefills=(8,))


def assert_driven(source, decoder=DECODER, engine="auto"):
    model, tokens = open_model(source), decoder.write(170)
    samples = load_samples(tokens, model, SampleOptions(export=Export.beside(source)))
    with Runtime(engine).load(model) as executor:
        sample, outputs = next(samples.run(executor))
    expected = decoder.logits(sample.tokens[:-1])[-len(outputs["logits"]) :]
    assert len(expected) == 32 and np.allclose(outputs["logits"], expected, atol=2e-3)
    result = quantizer.quantize(source, data=decoder.write(900), bits=4, engine=engine)
    assert result.verdict.evidence == "measured" and "calibrated" in {layer.rounding for layer in result.plan}


@pytest.mark.parametrize("engine", ["reference", "litert"])
def test_a_mask_with_its_positions_on_the_second_axis(engine):
    assert_driven(DECODER.tflite(mask="attn_mask"), engine=engine)


@pytest.mark.parametrize("engine", ["reference", "litert"])
def test_a_sliding_window_in_a_ring_that_wraps_around(engine):
    decoder = TinyDecoder(prefills=(8,), ring=16)
    assert_driven(decoder.tflite(), decoder, engine)


@pytest.mark.parametrize("shape", [[], [1]])
def test_an_input_for_the_number_of_logits_to_keep(shape):
    model = DECODER.onnx()
    model.graph.input.append(info("num_logits_to_keep", shape, "i8"))
    model.graph.node[-1].output[0] = "all"
    model.graph.node.extend(
        [
            *(constant(name, np.int64([value])) for name, value in (("end", 1 << 62), ("axis", 1))),
            node("Neg", ["num_logits_to_keep"], ["negative"]),
            node("Reshape", ["negative", "axis"], ["start"]),
            node("Slice", ["all", "start", "end", "axis"], ["logits"]),
        ]
    )
    assert_driven(model)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("genai_config.json", {"model": {"decoder": {"head_size": 32}}}),
        ("config.json", {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2}),
    ],
)
def test_a_symbolic_head_size_comes_from_the_settings(tmp_path, name, settings):
    model = DECODER.onnx()
    for port in (*model.graph.input[3:], *model.graph.output[1:]):
        port.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(quantizer.ModelError, match=r"head size of 'past_key_values\.0\.key'; put genai_config\.json"):
        quantizer.quantize(tmp_path, data=DECODER.write(200))
    (tmp_path / name).write_text(json.dumps(settings))
    assert_driven(tmp_path)


def test_a_symbolic_head_size_shows_in_grouped_query_attention():
    caches = [f"{side}.0.{part}" for side in ("past_key_values", "present") for part in ("key", "value")]
    nodes = [
        *(constant(name, np.int64(value)) for name, value in (("one", 1), ("ones", [1]))),
        node("Gather", ["table", "input_ids"], ["x"]),
        *(node("MatMul", ["x", f"w{name}"], [name]) for name in "qkv"),
        node("ReduceSum", ["attention_mask", "ones"], ["filled"], keepdims=0),
        node("Sub", ["filled", "one"], ["last"]),
        node("Shape", ["attention_mask"], ["shape"]),
        node("Gather", ["shape", "one"], ["total"]),
        *(node("Cast", [name], [f"{name}32"], to=6) for name in ("last", "total")),
        node(
            "GroupQueryAttention", [*"qkv", *caches[:2], "last32", "total32"], ["mixed", *caches[2:]],
            domain="com.microsoft", num_heads=4, kv_num_heads=2,
        ),
        node("MatMul", ["mixed", "head"], ["logits"]),
    ]  # fmt: skip
    ports = [info(name, ["batch", 2, name, "kv_cache_dim"]) for name in caches]
    inputs = [info("input_ids", ["batch", "new"], "i8"), info("attention_mask", ["batch", "all"], "i8"), *ports[:2]]
    weights = {
        f"w{name}": normal(64, size, seed=size + ord(name)) / 8 for name, size in zip("qkv", (64, 32, 32), strict=True)
    }
    outputs = [info("logits", ["batch", "new", 100]), *ports[2:]]
    body = onnx_graphs.graph(nodes, inputs, outputs, table=normal(100, 64), head=normal(64, 100) / 4, **weights)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    result = quantizer.quantize(helper.make_model(body, opset_imports=opsets, ir_version=10))
    assert result.verdict.evidence == "estimated" and 0 < result.check.kl < 0.01
