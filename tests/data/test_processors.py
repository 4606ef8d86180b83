"""Samples are prepared by the settings beside a model, as the `transformers` package prepares them."""

import json
import sys

import numpy as np
import pytest
import transformers
from onnx import helper
from PIL import Image

import quantizer
from quantizer.data.export import Export
from quantizer.data.options import SampleOptions
from quantizer.formats.opening import open_model
from quantizer.workloads.registry import load_samples
from support import onnx_graphs
from support.decoders import TinyDecoder
from support.exports import TinyWriter, clips, features_of
from support.onnx_graphs import info, node, normal

PICTURES = {
    "image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 20},
    "crop_size": {"height": 16, "width": 16},
    "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.5], "resample": 3,
}  # fmt: skip


def seeing(folder, shape=("batch", "channels", "height", "width"), settings=PICTURES):
    """A model that, as a vision transformer does, runs at one size whatever its input declares."""
    nodes = [
        node("Conv", ["pixel_values", "w"], ["patches"], strides=[4, 4]),
        node("Add", ["patches", "places"], ["y"]),
    ]
    body = onnx_graphs.graph(
        nodes, [info("pixel_values", shape)], [info("y", [None] * 4)], w=normal(32, 3, 4, 4), places=normal(32, 4, 4)
    )
    (folder / "onnx").mkdir(parents=True)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    (folder / "onnx/model.onnx").write_bytes(model.SerializeToString())
    if settings:
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, size in enumerate([(30, 50, 3), (64, 24, 3), (3, 40, 3), (20, 20)]):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, size, np.uint8)).save(
            tmp_path / f"photos/{number}.png"
        )
    return tmp_path / "photos"


def read(model, data, **options):
    return load_samples(data, open_model(model), SampleOptions(**options, export=Export.beside(model)))


@pytest.mark.parametrize("inner", ["", "onnx", "onnx/model.onnx"])
def test_pictures_are_resized_cropped_and_normalized_as_the_model_does(tmp_path, photos, inner):
    process = transformers.AutoImageProcessor.from_pretrained(folder := seeing(tmp_path / "model"))
    for sample in read(folder / inner, photos):
        expected = process(Image.open(photos / sample.name).convert("RGB"), return_tensors="np")["pixel_values"]
        assert np.allclose(sample.feeds["pixel_values"], expected, atol=1e-6)


def test_the_image_options_overrule_the_settings(tmp_path, photos):
    for sample in read(seeing(tmp_path / "model"), photos, image_range=(10, 20)):
        values = sample.feeds["pixel_values"]
        assert values.shape == (1, 3, 16, 16) and 10 <= values.min() < values.max() <= 20


def test_generated_pictures_have_the_size_and_range_of_the_settings_without_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = quantizer.quantize(seeing(tmp_path / "model"))
    assert (
        result.verdict.evidence == "estimated" and "from -1.73 to 1.93 (by the model's metadata)" in result.check.inputs
    )


def test_real_pictures_name_the_missing_package(tmp_path, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(quantizer.OptionError, match="pip install transformers, or give --image-range"):
        read(seeing(tmp_path / "model"), photos)


def test_code_that_the_settings_name_is_never_run(tmp_path, photos):
    settings = PICTURES | {"image_processor_type": "Mine", "auto_map": {"AutoImageProcessor": "mine.Mine"}}
    folder = seeing(tmp_path / "model", settings=settings)
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Mine: ...\n")
    with pytest.raises(quantizer.DataError, match="code of their own, which is never run"):
        read(folder, photos)
    assert not (tmp_path / "ran").exists()


def test_damaged_settings_are_named(tmp_path, photos):
    (seeing(tmp_path / "model") / "preprocessor_config.json").write_text('{"size": 224,')
    with pytest.raises(quantizer.DataError, match=r"preprocessor_config\.json is not JSON"):
        read(tmp_path / "model", photos)


def test_another_programs_config_json_is_passed_over(tmp_path):
    (tmp_path / "config.json").write_text("// not even JSON")
    (tmp_path / "model.onnx").write_bytes(onnx_graphs.dense()[0].SerializeToString())
    assert read(tmp_path / "model.onnx", normal(8, 5, 64)).warnings == ()


@pytest.mark.parametrize(
    "shape", ["1,3,16,16", "pixel_values=1x3x16x16", {"pixel_values": [1, 3, 16, 16]}, (1, 3, 16, 16)]
)
def test_input_shape_fixes_the_samples_and_not_the_file(tmp_path, photos, shape):
    model = seeing(tmp_path / "model", settings=None) / "onnx/model.onnx"
    assert quantizer.quantize(model).verdict.evidence == "none"
    assert quantizer.quantize(model, input_shape=shape).verdict.evidence == "estimated"
    result = quantizer.quantize(model, input_shape=shape, data=photos, image_range=(0, 1))
    assert result.verdict.evidence == "measured"
    assert quantizer.inspect(result.to_bytes())["inputs"][0]["shape"] == [-1] * 4


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("1,16,16,3", r"gives \(1, 16, 16, 3\), but input 'pixel_values' takes \(any, 3, any, any\)"),
        ("3,16,16", "but input 'pixel_values' takes"),
        ("image=1,3,16,16", "no input is named 'image'; there are: pixel_values"),
        ("1,3,-1,16", "lengths of 1 or more"),
        (["1,3,8,8", "1,3,16,16"], "two shapes"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(tmp_path, shape, cause):
    with pytest.raises(quantizer.OptionError, match=cause):
        quantizer.quantize(seeing(tmp_path / "model", ("batch", 3, "height", "width")), input_shape=shape)


def test_sound_becomes_the_models_own_features(tmp_path):
    folder, sounds = TinyWriter().export(tmp_path / "model"), clips(tmp_path / "clips", 3)
    for sample in read(folder, sounds):
        assert np.allclose(sample.feeds["input_features"][0], features_of(sounds / sample.name), atol=1e-4)
    with pytest.raises(quantizer.OptionError, match="takes 16,000 Hz"):
        read(folder, sounds, sample_rate=8000)


def test_chats_are_written_in_the_models_template(tmp_path):
    decoder = TinyDecoder(depth=1)
    (tmp_path / "model.onnx").write_bytes(decoder.onnx().SerializeToString())
    (tmp_path / "tokenizer.json").write_text(decoder.tokenizer())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    template = "{% for m in messages %}{{ {'user': 'w2', 'assistant': 'w3'}[m.role] }} {{ m.content }} {% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    turns = [{"from": "human", "value": "w10 w11"}, {"from": "gpt", "value": "w12"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"conversations": turns}) + '\n{"text": "w13"}')
    assert next(iter(read(tmp_path, tmp_path / "chats.jsonl"))).tokens.tolist() == [2, 10, 11, 3, 12, 13]
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__base__.__subclasses__() }}")
    with pytest.raises(quantizer.DataError, match=r"line 1: the chat template .* refuses it"):
        read(tmp_path, tmp_path / "chats.jsonl")
