"""Recognizing decoders, and running them to the logits that plain NumPy gives with no cache."""

from dataclasses import replace

import numpy as np
import pytest

from quantizer import ModelError
from quantizer.data.export import Export
from quantizer.formats.opening import open_model
from quantizer.runtimes.engines import Runtime
from quantizer.workloads.decoder.driving import open_decoder, predict, verify
from quantizer.workloads.decoder.signatures import find_decoder
from support import bundles, onnx_graphs
from support.decoders import TinyDecoder
from tflite_schema.enums import Op
from tflite_schema.writer import to_bytes

TINY = TinyDecoder()
TOKENS = TINY.write(44)


def with_embedder_apart():
    main, embedder = TINY.graph(embedder=True), TINY.graph(embedder=True)
    main.signatures.pop()
    main.subgraphs.pop()
    embedder = replace(embedder, subgraphs=embedder.subgraphs[-1:], signatures=embedder.signatures[-1:])
    return bundles.litertlm({"embedder": to_bytes(embedder), "prefill_decode": to_bytes(main)})


FORMS = {
    "tflite": TINY.tflite,
    "its own mask": lambda: TINY.tflite(mask=False),
    "decode alone": replace(TINY, prefills=()).tflite,
    "embedder apart": with_embedder_apart,
    "onnx": TINY.onnx,
    "onnx without positions": lambda: TINY.onnx(positions=False),
    "onnx merged": lambda: TINY.onnx(branch=True),
    "onnx without cache": lambda: TINY.onnx(cache=False),
}


@pytest.mark.parametrize(
    ("form", "engine"), [*((form, "reference") for form in FORMS), ("tflite", "litert"), ("embedder apart", "litert")]
)
def test_prefill_and_decode_give_the_true_logits(form, engine):
    model = open_model(FORMS[form]())
    decoder = open_decoder(model, Export())
    assert decoder.vocabulary == TINY.vocabulary
    with Runtime(engine).load(model) as executor:
        verify(decoder, executor, model.name)
        for prompt in {0, min(5, decoder.prompt), min(32, decoder.prompt)}:
            found = predict(decoder, executor, TOKENS, prompt)
            np.testing.assert_allclose(found, TINY.logits(TOKENS)[prompt:], atol=2e-3)


def test_the_prefill_nearest_128_that_leaves_room_is_chosen():
    decoder = find_decoder(
        open_model(replace(TINY, depth=1, cache=512, prefills=(8, 64, 128, 256, 512)).tflite()), Export()
    )
    assert (decoder.prefill.signature, decoder.prompt, decoder.context) == ("prefill_128", 128, 512)
    assert find_decoder(open_model(replace(TINY, depth=1, prefills=(8, 64)).tflite()), Export()).prompt == 8


def test_other_models_are_not_decoders():
    assert open_decoder(open_model(onnx_graphs.dense()[0]), Export()) is None
    assert open_decoder(open_model(TINY.onnx(cache=False, causal=False)), Export()) is None  # as BERT fills in blanks


def renamed(old, new, end="inputs"):
    graph = TINY.graph()
    for signature in graph.signatures:
        setattr(signature, end, [(new if name == old else name, tensor) for name, tensor in getattr(signature, end)])
    return graph


def without_embedder():
    graph = TINY.graph(embedder=True)
    graph.signatures.pop()
    return graph


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (lambda: renamed("mask", "param_tensor"), "nothing says what input 'param_tensor' takes"),
        (lambda: renamed("kv_cache_k_1", "slice", "outputs"), "no output is named like the cache 'kv_cache_k_1'"),
        (without_embedder, "no embedder came with it"),
    ],
)
def test_a_decoder_that_cannot_be_fed_is_refused_by_name(graph, cause):
    with pytest.raises(ModelError, match=f"looks like a language model.*{cause}"):
        find_decoder(open_model(to_bytes(graph())), Export())


def with_caches_swapped():
    graph = TINY.graph()
    swap = {"kv_cache_k_0": "kv_cache_k_1", "kv_cache_k_1": "kv_cache_k_0"}
    for signature in graph.signatures[:-1]:
        signature.outputs = [(swap.get(name, name), tensor) for name, tensor in signature.outputs]
    return graph


def with_mask_subtracted():
    graph = TINY.graph()
    for operator in graph.operators():
        if operator.code == Op.ADD and operator.inputs[1].name.endswith("mask"):
            operator.code, operator.options = Op.SUB, None
    return graph


@pytest.mark.parametrize(("graph", "cause"), [(with_caches_swapped, "disagree"), (with_mask_subtracted, "NaN")])
def test_a_decoder_with_other_conventions_is_not_measured(graph, cause):
    model = open_model(to_bytes(graph()))
    with Runtime().load(model) as executor, pytest.raises(ModelError, match=cause):
        verify(find_decoder(model, Export()), executor, model.name)
