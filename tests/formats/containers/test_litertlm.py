import struct
import zlib

import numpy as np
import pytest

import quantizer
from quantizer.formats.metadata import read_tokenizer
from quantizer.formats.opening import open_model
from quantizer.runtimes.engines import Runtime
from support import bundles, litert
from support.networks import perceptron, vectors
from tflite_schema.reader import read_model
from tflite_schema.writer import to_bytes

MODELS = {"embedder": perceptron(("first", "second")), "prefill_decode": perceptron()}
TOKENIZER = b'{"model": "of no use"}'
BUNDLE = bundles.litertlm(MODELS, tokenizer=TOKENIZER)


def plain(model, **options):
    return quantizer.quantize(model, check=False, **options).to_bytes()


@pytest.mark.parametrize("options", [{}, {"bits": 4, "granularity": "block"}, {"scheme": "float16"}])
def test_each_model_comes_out_as_it_would_alone_and_all_else_is_kept(options):
    result = quantizer.quantize(BUNDLE, check=False, **options)
    written = result.to_bytes()
    assert (result.bytes_before, result.bytes_after) == (len(BUNDLE), len(written))
    assert bundles.models_in(written) == {role: plain(model, **options) for role, model in MODELS.items()}
    for before, after in zip(bundles.sections(BUNDLE), bundles.sections(written), strict=True):
        assert before[:2] == after[:2]
        assert before == after or before[0] == bundles.TFLITE
    assert written[:32] == BUNDLE[:32]
    assert bundles.system_metadata(written) == bundles.system_metadata(BUNDLE)


def test_layers_and_signatures_say_which_model_they_are_in_and_the_decoder_leads():
    found = quantizer.inspect(BUNDLE)
    assert [each["name"] for each in found["signatures"]] == ["prefill_decode/main", "embedder/main"]
    assert [layer["name"] for layer in found["layers"]] == [
        *("prefill_decode/first", "prefill_decode/second", "prefill_decode/third", "embedder/first", "embedder/second")
    ]


@pytest.mark.parametrize("engine", ["reference", "litert"])
def test_one_executor_runs_one_member_on_the_result_of_another(engine):
    x, seen = vectors(1)[0], {}
    with Runtime(engine, 1).load(open_model(BUNDLE)) as executor:
        embedded = executor["embedder"].run({"x": x}, ["embedder/first", "prefill_decode/first"], seen.__setitem__)
        got = executor["prefill_decode/main"].run({"x": embedded["second"]})["third"]
    (expected,) = litert.run(MODELS["prefill_decode"], litert.run(MODELS["embedder"], [x]))
    np.testing.assert_allclose(got, expected, atol=1e-5)
    assert list(seen) == ["embedder/first"]


def test_a_bare_signature_is_enough_where_one_model_has_it():
    single = bundles.litertlm({"prefill_decode": perceptron()})
    assert quantizer.quantize(single, data=vectors(8), signature="main").snr_db > 30
    with pytest.raises(quantizer.OptionError, match=r"more than one signature 'main'.*embedder/main"):
        quantizer.quantize(BUNDLE, data=vectors(8), signature="main")


@pytest.mark.parametrize(
    ("given", "kind", "start"),
    [
        ({"tokenizer": TOKENIZER}, "huggingface", None),
        ({"tokenizer": TOKENIZER, "start_token": {"token_str": "<bos>"}}, "huggingface", "<bos>"),
        ({"sentencepiece": TOKENIZER, "start_token": {"token_ids": {"ids": [0, 300]}}}, "sentencepiece", (0, 300)),
    ],
)
def test_the_tokenizer_is_read_with_its_start_token(given, kind, start):
    found = read_tokenizer(open_model(bundles.litertlm(MODELS, **given)))
    assert (found.kind, found.content, found.start_token) == (kind, TOKENIZER, start)


def test_a_model_without_a_tokenizer_has_none():
    assert read_tokenizer(open_model(bundles.litertlm(MODELS))) is None
    assert read_tokenizer(open_model(perceptron())) is None


@pytest.mark.parametrize(("length", "message"), [(1 << 40, "expands past 256 MiB"), (5, "does not expand to the 5")])
def test_a_tokenizer_is_never_expanded_past_its_stated_length(length, message):
    packed = zlib.compress(TOKENIZER)
    damaged = BUNDLE.replace(struct.pack("<Q", len(TOKENIZER)) + packed, struct.pack("<Q", length) + packed)
    with pytest.raises(quantizer.ModelError, match=message):
        read_tokenizer(open_model(damaged))


def moved(old, new):
    return BUNDLE[:4096].replace(struct.pack("<Q", old), struct.pack("<Q", new)) + BUNDLE[4096:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BUNDLE[:20], "it has only 20 bytes"),
        (BUNDLE[:100], "claims a header of"),
        (BUNDLE[:-1], "it is truncated.*its sections need"),
        (BUNDLE[:8] + b"\2" + BUNDLE[9:], "version 2"),
        (BUNDLE[:32] + b"\xff" * 4 + BUNDLE[36:], "its header is damaged"),
        (moved(32768, 16384), "sections overlap"),
        (moved(16384, 40), "sections overlap"),
        (bundles.litertlm({}, tokenizer=TOKENIZER), r"holds no \.tflite model"),
        (bundles.litertlm({**MODELS, "aux": perceptron()[:999]}), "'aux' in the model: it is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(content, message):
    with pytest.raises(quantizer.ModelError, match=message):
        quantizer.inspect(content)


def test_a_model_too_new_to_read_is_kept_and_named():
    newer = read_model(perceptron())
    newer.rest["version"] = 4
    result = quantizer.quantize(bundles.litertlm({**MODELS, "aux": to_bytes(newer)}), check=False)
    assert bundles.models_in(result.to_bytes())["aux"] == to_bytes(newer)
    assert any("'aux' cannot be read" in warning for warning in result.warnings)


def test_a_section_of_weights_is_quantized_into_its_model_unless_that_is_left_alone():
    split = {role: bundles.with_external_weights(model) for role, model in MODELS.items()}
    source = bundles.litertlm(*({role: each[part] for role, each in split.items()} for part in (0, 1)))
    written = plain(source, skip="embedder/*")
    assert bundles.models_in(written) == {"prefill_decode": plain(perceptron()), "embedder": split["embedder"][0]}
    assert [data for kind, _, data in bundles.sections(written) if kind == bundles.WEIGHTS] == [split["embedder"][1]]
    with pytest.raises(quantizer.ModelError, match="did not come with it"):
        quantizer.inspect(bundles.litertlm({"embedder": split["embedder"][0]}))


def test_a_section_of_weights_that_its_model_does_not_refer_to_is_kept():
    written = plain(bundles.litertlm(MODELS, {"embedder": b"for another use"}))
    assert [data for kind, _, data in bundles.sections(written) if kind == bundles.WEIGHTS] == [b"for another use"]
